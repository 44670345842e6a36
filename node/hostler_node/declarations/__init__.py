"""Carries out what masters declare: which version of a model to offer, and which to keep loaded."""
