"""Kernel families: each is a description that passes can rewrite, and a hand schedule."""
