"""The node route: gRPC between a master and its nodes."""
