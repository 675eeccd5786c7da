"""Sentence embeddings from kernels in Python. Serve them with `python -m examples.embed`."""
