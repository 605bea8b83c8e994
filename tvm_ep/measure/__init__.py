"""What the command line, the tuner and the benchmarks need to measure a model. Not public."""
