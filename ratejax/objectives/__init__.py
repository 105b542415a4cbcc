"""Training objectives: from logits to losses, and from losses to one number to minimise."""
