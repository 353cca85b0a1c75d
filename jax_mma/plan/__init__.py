"""Chooses a kernel and its launch for a problem. Pure Python: no JAX and no I/O."""
