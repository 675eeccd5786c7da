"""IPython support."""
