"""The `hostler` command: the one package that knows both master and node."""
