"""Rewrites of the graph. `pipeline.PASSES` gives their order."""
