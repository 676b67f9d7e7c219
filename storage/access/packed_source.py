"""A featpack output as input."""
