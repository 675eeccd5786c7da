"""Waiting on asyncio, on trio and on plain threads."""
