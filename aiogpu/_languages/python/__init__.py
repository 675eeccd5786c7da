"""Kernels in Python: from a function's syntax to one typed tree, and from that to a target's text.

`capture` runs in the user's process. `translation` and all that it imports run in a build worker.
"""
