"""Kernels over sliding windows."""
