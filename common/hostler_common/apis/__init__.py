"""The client APIs, one module each. Nothing outside them and their translators names a path."""
