"""Kernels that select or scatter by index: gather, scatter_add, masked_select and topk."""
