"""Kernels that map each element on its own."""
