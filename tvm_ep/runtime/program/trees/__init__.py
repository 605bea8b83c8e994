"""Tree ensembles as data: read from a node's attributes, and packed into one weight at load."""
