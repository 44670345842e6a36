"""Reads model files, toolsets and declarations, and checks them against this node."""
