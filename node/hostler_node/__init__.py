"""A node: the models of one host, their backends and their tools."""
