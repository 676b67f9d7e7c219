# Jobs are timed in a plain install: the cloud extras double the time that Beam takes to import.
JOB_ENV := .venv-bench
# TensorFlow Transform is one of the peers. It gets an environment of its own, since featpack never needs TensorFlow.
TFT_ENV := .venv-tft

.PHONY: bench

$(JOB_ENV)/.ready: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python .tools/bin/python $(JOB_ENV)
	$(UV) pip install --quiet --python $(JOB_ENV) --compile-bytecode --constraint constraints.txt --editable . faiss-cpu
	touch $@

$(TFT_ENV)/.ready: | $(UV)
	$(UV) venv --quiet --allow-existing --python .tools/bin/python $(TFT_ENV)
	$(UV) pip install --quiet --python $(TFT_ENV) --compile-bytecode tensorflow-transform==1.21.0
	touch $@

bench: $(READY) $(JOB_ENV)/.ready $(TFT_ENV)/.ready
	$(BIN)/python -m compileall -q $(FOLDERS)
	$(BIN)/python -m benchmarks.speed $(ARGS)
