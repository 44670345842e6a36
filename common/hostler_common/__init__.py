"""What master and node both need: config, credentials, errors and the node route."""

__version__ = "0.2.0"
