"""Arrays as input: NumPy's files, SciPy's sparse matrices, the ANN benchmarks' vectors and headerless binary."""
