"""What the master keeps across restarts."""
