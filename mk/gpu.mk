# Both need a CUDA device, and fail without one.
.PHONY: test-gpu bench-gpu

test-gpu: $(READY)
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("There is no CUDA device, so nothing was tested.")'
	$(BIN)/pytest -q -rs -m 'slow or not slow' tests/reader/fused $(ARGS)

bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu $(ARGS)
