"""Anthropic's Messages API, on any engine that can chat."""
