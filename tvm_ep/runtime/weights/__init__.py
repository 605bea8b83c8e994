"""Packed weights, and how sessions share them."""
