"""Tuning logs, and the knobs that their records set."""
