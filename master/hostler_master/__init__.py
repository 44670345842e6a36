"""The master: authenticates clients, names models, holds leases and forwards to nodes."""
