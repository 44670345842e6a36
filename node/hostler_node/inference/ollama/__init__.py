"""Serves Ollama's API on any engine. Only `translator.py` does I/O."""
