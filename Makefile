# Each target makes the environment that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
SPREAD := --numprocesses auto --maxprocesses 4 --dist loadfile
PYTEST := $(BIN)/pytest $(SPREAD)

.PHONY: demo test test-slow test-lowest test-gradients lint peers gpu-check

demo: $(VENV)/.base
	$(BIN)/serrate demo --only lists

test: $(VENV)/.dev
	$(PYTEST)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

# The tests, on the lowest version of each dependency that pyproject.toml allows, in an environment
# of their own. torch keeps its pin, as each release is gigabytes. TESTS chooses some.
LOWEST ?= $(VENV)/lowest
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	grep -oE '[a-z][a-z0-9_-]*>=[0-9.]+' pyproject.toml | sed 's/>=/==/' | grep -v '^torch=' >$(LOWEST)/pins.txt
	grep '^torch=' constraints.txt >>$(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/pins.txt --editable '.[dev]'
	NUMBA_CACHE_DIR=$(abspath $(LOWEST))/kernels $(LOWEST)/bin/python -m pytest $(SPREAD) $(TESTS)

# Random uses of torch, on our tables and on torch's. SEEDS=START:END chooses others.
SEEDS ?= 0:20000
test-gradients: $(VENV)/.dev
	SERRATE_SEEDS=$(SEEDS) $(BIN)/pytest -m slow -s tests/embedding/test_like_torch.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# FBGEMM and TorchRec, for the benchmarks and as oracles. TorchRec would pull FBGEMM's CUDA build.
peers: $(VENV)/.base
	$(INSTALL) --editable '.[peers]'
	$(INSTALL) --no-deps torchrec

# Runs from the source tree with $(PYTHON)'s own packages, as a GPU host has its own torch.
DEVICE ?= cuda
gpu-check:
	$(PYTHON) tests/gpu/check.py --device $(DEVICE)

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[serve]'
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable '.[dev]'
	touch $@
