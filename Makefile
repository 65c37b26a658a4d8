# Each target makes the environment that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-slow test-gradients lint peers gpu-check

demo: $(VENV)/.base
	$(BIN)/serrate demo --only lists

test: $(VENV)/.dev
	$(PYTEST)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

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
