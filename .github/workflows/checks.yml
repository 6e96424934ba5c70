name: Checks

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  linux:
    name: ${{ matrix.command }}
    runs-on: ubuntu-latest
    # The scripts install their tools as root, from Debian 12 and conda-forge.
    container: rust:1.95-bookworm
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        command:
          - .ci/run --no-matrix
          - ${{ github.event_name == 'schedule' && 'scripts/matrix all' || 'scripts/matrix quick' }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install what the scripts start from
        run: |
          apt-get update -qq
          apt-get install -y -qq python3-venv
          rustup component add clippy rustfmt
      - run: ${{ matrix.command }}

  # Hosted Macs are virtual machines with no Neural Engine, so there Core ML computes on the CPU.
  macos:
    name: Core ML
    runs-on: macos-15
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - run: cargo run --locked -p isobit-cli -- devices
      - run: cargo run --locked -p isobit-cli -- conform --backend ane --sample
      - run: cargo test --locked -p isobit-cli --test ane -- --include-ignored --nocapture
        if: ${{ !cancelled() }}

  wheels:
    name: Wheel for ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, macos-15, windows-latest]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --out dist
          manylinux: "2_28"
          rust-toolchain: stable
      - name: Generate the README's hash
        run: |
          pip install dist/*.whl
          hash=$(python -c 'import isobit; print(isobit.Model().generate("Why is the sky blue?").hash, end="")')
          grep -F "hash $hash" README.md
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.system }}
          path: dist
