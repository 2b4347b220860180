"""The launcher in C++: it builds a call's key, finds its plan, allocates and launches, all without Python."""
