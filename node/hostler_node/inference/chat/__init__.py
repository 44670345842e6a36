"""What Anthropic's Messages and OpenAI's Responses share as they are translated to a chat."""
