"""A model as the node serves it, and what its weights say of it."""
