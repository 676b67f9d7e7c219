# Every target sets up what it needs. PYTHON is the interpreter to build the environment from.
PYTHON ?= python3
BIN := .venv/bin
UV := .tools/bin/uv
READY := .venv/.ready
BENCH_READY := .venv/.bench-ready
EXTRAS := torch pyg onnx probe gcp aws delta iceberg lance bigquery airflow kfp
FOLDERS := pipeline transforms reader storage quantization
export UV_SYSTEM_CERTS := 1

.PHONY: setup demo test test-slow test-bounds lint format constraints

setup: $(READY)

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet --constraint constraints.txt uv

$(BIN)/python: | $(UV)
	$(UV) venv --quiet --seed --python .tools/bin/python .venv

$(READY): pyproject.toml setup.py constraints.txt | $(BIN)/python
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt \
		--editable . --requirements pyproject.toml $(addprefix --extra ,$(EXTRAS)) --group dev
	touch $@

# The peers and data sets that only the benchmarks need.
$(BENCH_READY): $(READY)
	$(UV) pip install --quiet --python .venv --constraint constraints.txt --group bench
	touch $@

demo: $(READY)
	$(BIN)/featpack demo

test: $(READY)
	$(BIN)/pytest -q -n auto --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest -q -n auto --dist loadfile -m slow

# The kernels and parsers once more, with every array index checked.
test-bounds: $(READY)
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -q -n auto --dist loadfile tests/with_boundscheck.py tests/quantization \
		$(addprefix tests/storage/,tfrecord sources table output)

# Static tools cannot follow setup.py's mapping, so they get the folders linked into one package.
build/typing/featpack:
	mkdir -p $@
	touch $@/__init__.py
	for folder in $(FOLDERS); do ln -sfn ../../../$$folder $@/$$folder; done

lint: $(READY) build/typing/featpack
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/typing && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p featpack
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Pins what is missing from constraints.txt and keeps the other pins.
constraints: | $(UV)
	echo 'torch==2.13.0' | $(UV) pip compile --quiet --no-header --no-annotate --python .venv pyproject.toml \
		$(addprefix --extra ,$(EXTRAS)) --group dev --group docs --group bench --constraint - --output-file constraints.txt

include $(wildcard mk/*.mk)
