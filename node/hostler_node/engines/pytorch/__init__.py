"""What vLLM and SGLang share: weights as a folder of safetensors, and a cache that fills its room."""
