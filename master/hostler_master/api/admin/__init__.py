"""The routes by which operators watch and change the cluster."""
