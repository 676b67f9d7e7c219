.PHONY: bench-forecasts

bench-forecasts: $(READY)
	$(BIN)/python -m benchmarks.forecasts $(ARGS)
