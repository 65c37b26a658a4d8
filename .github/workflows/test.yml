name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  # On Linux, PyPI's torch is the CUDA build, of several gigabytes.
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        python: ["3.11"]
        include:
          - os: ubuntu-latest
            python: "3.13"
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - run: git config --global core.autocrlf false # Stored samples have checksums.
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --no-deps --index-url "$TORCH_INDEX" --constraint constraints.txt torch
      - run: python -m pip install --constraint constraints.txt --editable '.[dev]'
      - run: python -m pytest --numprocesses auto --dist loadfile
        env:
          PYTHONUTF8: "1" # for the tests' own files

  linux:
    strategy:
      fail-fast: false
      matrix:
        targets: [peers lint test, peers test-slow, test-lowest]
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the CPU build of torch
        run: |
          for venv in .venv .venv/lowest; do
            python -m venv "$venv"
            "$venv/bin/pip" install --no-deps --index-url "$TORCH_INDEX" --constraint constraints.txt torch
          done
      - run: make ${{ matrix.targets }}
