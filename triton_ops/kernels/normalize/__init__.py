"""The kernel behind softmax and the norm layers, and its normalizers."""
