"""The connected nodes, and the replicas that they report."""
