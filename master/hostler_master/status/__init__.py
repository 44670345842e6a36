"""What operators see: model and node listings, metrics, the request log and the history."""
