"""What the targets lack, written in the language itself. Python never calls these functions.

Each is translated for the types that it is called with. A condition on `raw.width` and the like is
known by then, so only one of its branches is.
"""
