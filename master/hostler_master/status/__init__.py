"""What operators see: model and node listings, and metrics."""
