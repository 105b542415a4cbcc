"""The tilt of a weighted sample, and the estimates that are readings of it."""
