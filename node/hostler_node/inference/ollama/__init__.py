"""Serves Ollama's API on any engine. Only `route.py` does I/O."""
