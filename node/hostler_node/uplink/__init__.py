"""The node's connections to its masters."""
