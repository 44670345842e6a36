"""The node's GPUs: which it may use, how full each is, and how a process is shown only its own."""
