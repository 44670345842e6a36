"""What master and node both need: config, model specs, client APIs, errors and the node route."""

__version__ = "0.2.0"
