"""Fetches `hf:` weights into a cache that several nodes may share."""
