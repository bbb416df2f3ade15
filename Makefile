# Every target but gpu-check creates an environment and installs what it needs.
PYTHON ?= python3
NEWEST_PYTHON ?= 3.13
BIN := .venv/bin
UV := .venv-uv/bin/uv
PYTEST := -m pytest -q -n 2 --dist worksteal

# OpenVINO and ONNX Runtime send usage events unless these are set.
export CI := true
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-thorough test-published test-oldest test-newest newest-packages test-arm lint bench zoo gpu-check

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

.venv/published: .venv/dev
	$(BIN)/python -m pip install --quiet -e '.[dev,published]'
	touch $@

# Without a C++ compiler this fails, and the suite says which peer is missing.
.venv/bench: .venv/published
	-$(BIN)/python -m pip install --quiet -e '.[bench]'
	touch $@

.venv/zoo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[zoo]'
	touch $@

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

# The lowest version that pyproject.toml allows of each package that it names.
.venv-oldest/ready: pyproject.toml | $(UV)
	$(PYTHON) -m venv .venv-oldest
	$(UV) pip install --quiet --compile-bytecode --python .venv-oldest --upgrade --resolution lowest-direct -e '.[test]'
	touch $@

# uv finds that Python or downloads it. It sees one of pyenv's only while PYENV_VERSION selects it.
.venv-newest/bin/python: | $(UV)
	PYENV_VERSION=$(NEWEST_PYTHON) $(UV) venv --quiet --python $(NEWEST_PYTHON) .venv-newest

# Flax holds JAX back, so the newest JAX goes in a folder of its own.
newest-packages: | .venv-newest/bin/python $(UV)
	$(UV) pip install --quiet --compile-bytecode --python .venv-newest --upgrade -e '.[test]'
	$(UV) pip install --quiet --compile-bytecode --python .venv-newest --upgrade --target .venv-newest/jax --no-deps jax jaxlib

# make demo TEXT=some/file.txt
demo: .venv/base
	$(BIN)/python examples/demo.py $(if $(TEXT),"$$TEXT")

test: .venv/dev
	$(BIN)/python $(PYTEST)

test-thorough: .venv/dev
	$(BIN)/python $(PYTEST) --thorough $(TESTS)

# `fuse` on the models of other libraries.
test-published: .venv/published
	$(BIN)/python $(PYTEST) tests/published

# make test-oldest TESTS="tests/backends tests/cli"
test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST) $(TESTS)

# make test-newest NEWEST_PYTHON=/path/to/python TESTS="tests/backends tests/cli"
test-newest: newest-packages
	.venv-newest/bin/python $(PYTEST) $(TESTS)
ifndef TESTS
	PYTHONPATH=$(CURDIR)/.venv-newest/jax .venv-newest/bin/python $(PYTEST) tests -k 'jax and not (flax or test_docs)' --ignore tests/arrays/test_flax.py --ignore tests/cells/test_step_effects.py
endif

.venv-arm/ready: pyproject.toml tools/test_arm.sh | $(BIN)/python
	tools/test_arm.sh fetch
	touch $@

# The CPU kernels on two emulated 64-bit ARM processors at once, and built libraries on those and on
# older x86 ones. It needs Debian's apt-get.
test-arm: .venv-arm/ready .venv/dev
	$(MAKE) -j 2 --keep-going --output-sync --no-print-directory test-arm-neoverse-n1 test-arm-cortex-a72 test-arm-libraries

test-arm-%: .venv-arm/ready
	tools/test_arm.sh $*

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench SUITES="reversals cross"
bench: .venv/bench
	$(BIN)/python -m benchmarks $(SUITES)

# make zoo MODELS="minilm magika" TIMING=no CACHE=some/folder
zoo: .venv/zoo
	$(BIN)/python -m benchmarks.zoo $(MODELS) $(if $(filter no,$(TIMING)),--no-timing) $(if $(CACHE),--cache "$$CACHE")

# make gpu-check PYTHON=/path/to/python, for an environment that holds a CUDA build of PyTorch, and Triton
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check
