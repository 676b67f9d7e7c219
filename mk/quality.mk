.PHONY: bench-quality

# DATA lists folders of Parquet files. ARGS="--help" shows how to choose widths and methods.
DATA ?= $(wildcard ../shared/data/banking77 ../shared/data/housing ../shared/data/magic)

bench-quality: $(READY)
	$(BIN)/python -m benchmarks.quality $(DATA) $(ARGS)
