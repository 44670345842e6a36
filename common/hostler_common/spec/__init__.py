"""What a model is, and how a `.model.yaml`, a declaration or a hub name describes one."""
