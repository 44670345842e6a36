"""Keeps what nodes learn from tool calls, and gives it back to them in steps."""
