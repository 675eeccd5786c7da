"""Checks and converts what users pass in. Nothing here has any state to spoil."""
