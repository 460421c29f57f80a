"""From a model's name or weights to a torch module."""
