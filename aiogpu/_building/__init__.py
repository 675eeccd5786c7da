"""Turns sources into driver binaries, in worker processes and through the disk cache."""
