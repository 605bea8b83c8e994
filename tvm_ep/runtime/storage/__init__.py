"""What is written to files: archives, their records, and the cache."""
