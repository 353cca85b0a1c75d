"""Sparse and quantized matrices, as pytrees."""
