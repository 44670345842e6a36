"""The client APIs."""
