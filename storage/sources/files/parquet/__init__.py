"""Parquet input.

`reader` reads through pyarrow. `long_columns`, `strings` and `snappy` keep long rows from filling memory. The other
files decode float columns straight from their pages, which is faster; see "The Parquet page reader" in
docs/measurements/performance.md.
"""
