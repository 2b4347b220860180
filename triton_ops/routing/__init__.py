"""Our kernels behind calls that do not name them."""
