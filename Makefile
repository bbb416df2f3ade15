# Every target but gpu-check creates .venv and installs what it needs.
PYTHON ?= python3
BIN := .venv/bin

# OpenVINO and ONNX Runtime send usage events unless these are set.
export CI := true
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test lint bench gpu-check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	$(BIN)/python -m compileall -q src
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@ .venv/base

# make demo TEXT=some/file.txt
demo: .venv/base
	$(BIN)/python examples/demo.py $(if $(TEXT),"$$TEXT")

test: .venv/dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench SUITES="reversals cross"
bench: .venv/dev
	$(BIN)/python -m benchmarks $(SUITES)

# make gpu-check PYTHON=/path/to/python, for an environment that holds a CUDA build of PyTorch, and Triton
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check
