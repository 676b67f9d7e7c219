.PHONY: bench-schemes

bench-schemes: $(READY)
	$(BIN)/python -m benchmarks.schemes $(ARGS)
