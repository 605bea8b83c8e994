"""Partitions and their programs: claims, the cache and progress. It knows nothing of ORT."""
