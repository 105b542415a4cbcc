"""Loss files in, findings out: what `ratejax analyze` does."""
