"""Error, recall and speed beside other quantizers: `make bench-quality`."""
