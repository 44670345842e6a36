"""Picks the tools that fit a question."""
