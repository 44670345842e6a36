"""Fills in the middle of a text, whichever of the three APIs asks and whichever engine serves."""
