"""Takes a request from a public model ID to one replica."""
