"""The parts of `PackedDataset`: which rows it yields, and what a batch holds beside the features."""
