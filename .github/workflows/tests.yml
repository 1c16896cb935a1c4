name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  suite:
    name: Lint and all tests
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test

  platforms:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Run the demo on the base install
        run: |
          python -m pip install --constraint constraints.txt --editable .
          waylore demo -o build/demo
      - name: Install the extras
        run: python -m pip install --constraint constraints.txt --editable '.[all,dev]'
      - name: Train trees after PyTorch has started its threads
        run: |
          python - <<'PYTHON'
          import numpy as np
          import torch
          from waylore._core.boosting import TrainingRows, boost

          torch.rand(2000, 2000) @ torch.rand(2000, 2000)
          rows = np.random.default_rng(0).random((20_000, 30))
          boost({"objective": "regression"}, TrainingRows(rows, rows[:, 0]), None, 200, 0)
          PYTHON
      # The other tests need fork, POSIX signals or a browser.
      - name: Run the portable tests
        run: >-
          python -m pytest --numprocesses logical --dist loadfile
          tests/trips tests/matching tests/routing tests/mobility tests/tasks
          tests/engines/classic tests/released tests/core/test_boosting_process.py
