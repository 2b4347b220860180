"""The reduction kernel, and the reducers that make it one op."""
