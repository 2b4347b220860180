"""What the families of kernels share: indexing, conversion, and the states of scans and reductions."""
