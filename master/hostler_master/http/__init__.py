"""What every HTTP request passes through: the listener, access checks, limits and error bodies."""
