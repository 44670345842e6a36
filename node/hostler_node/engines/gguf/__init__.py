"""What llama.cpp and KoboldCpp share: GGUF weights, and the options of a `.kcpps`."""
