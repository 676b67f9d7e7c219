"""Changing packed rows: search the shards for ids, decide what goes, rewrite shards, and revise the runs."""
