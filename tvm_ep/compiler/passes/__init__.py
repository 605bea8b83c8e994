"""Rewrites of the graph. `pipeline.passes_for` gives their order."""
