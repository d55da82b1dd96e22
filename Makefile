# `make sweep` and `make test` work from a fresh clone: each first installs what it needs into .venv.

PYTHON ?= python3
VENV ?= .venv
# Extra flags for `fabench sweep` or pytest, such as ARGS="--only 16K".
ARGS ?=
# Those that `make test-other-gpus` emulates, from tests/emulation.py.
GPUS ?= A100 L4

# The first GPU's compute capability, such as 9.0; empty without a GPU.
CAPABILITY := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -m1 -E '^[0-9]+\.[0-9]+')
PLATFORM := $(if $(CAPABILITY),gpu,cpu)
EXTRAS_cpu := dev
EXTRAS_gpu := dev,fa3
SUITE ?= suites/$(if $(filter 9.0,$(CAPABILITY)),h100,smoke).yaml

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(PLATFORM)
NEWEST := $(VENV)/triton-newest
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
TRITON := $(shell grep '^triton==' constraints/gpu.txt)
NEWEST_TRITON := $(shell sed -n 's/^triton==//p' constraints/newest.txt)

.PHONY: sweep test test-long test-newest test-other-gpus test-install test-cluster test-models lint install schema

sweep: $(INSTALLED)
	$(BIN)/fabench sweep $(SUITE) $(ARGS)

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 -m "not long" $(ARGS)

test-long: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 -m long $(ARGS)

test-newest: $(INSTALLED) $(NEWEST)/triton
	PYTHONPATH=$(abspath $(NEWEST)) FABENCH_TEST_TRITON=$(NEWEST_TRITON) OMP_NUM_THREADS=1 \
		$(BIN)/python -m pytest -n 2 -k "test_compiled or test_interpreter or test_smoke" $(ARGS)

test-other-gpus: $(GPUS:%=test-as-%)

test-as-%: $(INSTALLED)
	FABENCH_TEST_GPU=$* OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto -m "not long and not hopper" \
		-o testpaths=tests/fused_mqa $(ARGS)

test-install:
	PYTHON=$(PYTHON) .ci/install

test-cluster: $(INSTALLED)
	FABENCH_TEST_CLUSTER=1 $(BIN)/python -m pytest tests/runner/test_executors.py $(ARGS)

test-models: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.serving.prove_configs
	$(BIN)/python -m tests.fused_mqa.integrations.sweep_models $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

install: $(INSTALLED)

schema: $(INSTALLED)
	$(BIN)/fabench schema > suites/suite.schema.json

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fabench needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(NEWEST)/triton: constraints/newest.txt | $(BIN)/python
	rm -rf $(NEWEST)
	$(PIP_INSTALL) --no-deps --target $(NEWEST) --requirement $<
	touch $@

# Triton comes first so that pip fetches no newer one, and again last in case torch has replaced it.
$(INSTALLED): pyproject.toml setup.py constraints/common.txt constraints/$(PLATFORM).txt | $(BIN)/python
	$(PIP_INSTALL) --no-deps $(TRITON)
	$(PIP_INSTALL) --constraint constraints/$(PLATFORM).txt --editable '.[$(EXTRAS_$(PLATFORM))]'
	$(PIP_INSTALL) --no-deps $(TRITON)
	rm -f $(VENV)/.installed-*
	touch $@
