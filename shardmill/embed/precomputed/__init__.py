"""The user's own vectors, in place of a model."""
