"""Reads model files, and works out what identifies each model."""
