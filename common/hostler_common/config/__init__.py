"""The router's YAML, its reloading, and the credentials and certificates that it names."""
