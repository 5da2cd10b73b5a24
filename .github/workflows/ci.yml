name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  nox:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        # Every session in noxfile.py but gpu.
        session:
          - numpy
          - strict
          - torch
          - jax
          - lint
          - types
          - package
          - pythons
          - oldest
          - integrations
          - models
          - compile
          - kernels
          - benchmarks
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # The last one is the default.
          python-version: |
            3.13
            3.12
            3.11
      - run: python -m pip install nox
      - run: nox --session ${{ matrix.session }}
