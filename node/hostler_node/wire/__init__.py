"""Requests and results as they cross the node route."""
