"""Finds the edges in photos, from many tasks at once. `detector.py` is the part to copy."""
