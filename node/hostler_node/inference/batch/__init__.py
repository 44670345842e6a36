"""Requests with several prompts, inputs or choices, which take their turns a part at a time."""
