"""OpenAI's Responses API, on any engine that can chat."""
