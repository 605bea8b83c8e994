"""Attention as one kernel, and the softmax."""
