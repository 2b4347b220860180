"""Programs that use triton_ops."""
