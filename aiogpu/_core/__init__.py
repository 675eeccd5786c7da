"""The compiled core. `core.pyi` and `player.pyi` are its whole interface."""
