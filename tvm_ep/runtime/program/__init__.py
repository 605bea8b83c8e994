"""A compiled model as plain data: its code, and the recipes of its weights."""
