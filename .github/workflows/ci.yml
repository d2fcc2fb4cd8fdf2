# Tests each push on Linux, Windows and macOS. No job has a GPU.
name: ci

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Linux
            os: ubuntu-24.04
            # The `hosts` step makes network namespaces, which needs root.
            command: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run
          - name: Windows
            os: windows-2025
            command: cargo test-portable --locked --no-fail-fast
          - name: macOS
            os: macos-15
            command: cargo test-portable --locked --no-fail-fast
          - name: The candle example
            os: ubuntu-24.04
            command: cargo run --release --manifest-path examples/candle/Cargo.toml
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        if: matrix.name == 'Linux'
        with:
          python-version: "3.11"
      - name: Install the Rust that Cargo.toml names
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
          rustup default "$version"
      - run: ${{ matrix.command }}
