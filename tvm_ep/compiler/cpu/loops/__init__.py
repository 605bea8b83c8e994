"""Plain loop nests: elementwise work, movement and reductions."""
