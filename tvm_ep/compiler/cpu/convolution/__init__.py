"""Convolutions: the algorithms, and what each costs."""
