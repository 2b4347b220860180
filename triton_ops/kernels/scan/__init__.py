"""The scan kernel, and the monoids that make it one op."""
