"""Kernel languages: bytes in, data out. No driver and no event loop."""
