"""What a model's outputs say about it."""
