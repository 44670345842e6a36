"""Child processes, their output, and private files."""
