"""Finds a client API's route by its path."""

from hostler_common.apis.registry import ROUTES


def route_at(path):
    return ROUTES[path][1]
