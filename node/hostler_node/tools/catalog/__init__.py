"""The prompts and resources of the servers that the node hosts."""
