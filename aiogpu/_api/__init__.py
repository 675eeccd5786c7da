"""The public objects. They check what they are given, and leave the rest to the engine."""
