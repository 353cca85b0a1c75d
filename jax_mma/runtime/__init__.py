"""Connects kernels to devices and to XLA."""
