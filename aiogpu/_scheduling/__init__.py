"""The rules of ordering. No driver and no event loop."""
