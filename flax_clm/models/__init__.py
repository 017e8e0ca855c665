"""One decoder, and what maps each transformers model family onto it."""
