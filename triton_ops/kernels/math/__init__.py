"""Scalar functions with eager's accuracy or better, and floats with more range."""
