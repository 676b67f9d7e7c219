"""Categorical columns: reading their values, counting them exactly, and the vocabulary that gives each a code."""
