"""Speed and memory beside the peers. Every figure is a ratio taken within one run."""
