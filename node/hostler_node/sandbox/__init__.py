"""Keeps engines and tool servers from Hostler's own files, and from one another."""
