"""The CPU backend: targets, dot instructions, and the schedule of each kind of step."""
