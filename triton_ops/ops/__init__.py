"""One file a family: checks, output metadata and derivatives. No launch code."""
