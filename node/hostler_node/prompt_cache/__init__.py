"""Keeps conversations' caches in an engine's slots and on disk, each for its owner alone."""
