"""The built-in schemes. Each module lists its own in `SCHEMES`."""
