# TensorFlow Transform is one of the peers. It gets an environment of its own, since featpack never needs TensorFlow.
TFT_ENV := .venv-tft

.PHONY: bench

$(TFT_ENV)/.ready: | $(UV)
	$(UV) venv --quiet --allow-existing --python .tools/bin/python $(TFT_ENV)
	$(UV) pip install --quiet --python $(TFT_ENV) --compile-bytecode tensorflow-transform==1.21.0
	touch $@

bench: $(READY) $(TFT_ENV)/.ready
	$(BIN)/python -m benchmarks.speed $(ARGS)
