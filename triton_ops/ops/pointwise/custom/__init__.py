"""Users' own pointwise ops."""
