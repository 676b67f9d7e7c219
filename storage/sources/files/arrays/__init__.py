"""Arrays as input: NumPy's files, safetensors, SciPy's sparse matrices, ANN benchmark vectors and headerless binary."""
