"""The routes of the inference APIs: relayed requests, and listings of models."""
