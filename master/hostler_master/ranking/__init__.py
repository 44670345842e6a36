"""Gives nodes what their ranking needs of the cluster: its models, and the stored example requests."""
