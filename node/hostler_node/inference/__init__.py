"""Relays inference to a backend."""
