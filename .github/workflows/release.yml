# A tag such as v0.2.0 builds and tests the wheels and the source archive, and attaches them to a
# GitHub release. Nothing goes to a package registry. A run that is started by hand makes no release.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the Rust that Cargo.toml names
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal
          rustup default "$version"
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: |
          version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "the tag is $GITHUB_REF_NAME, but Cargo.toml has version $version" >&2
            exit 1
          fi
      - name: Build the wheel and the source archive, and install each
        run: cargo xtask installs "wheel or archive"
      - name: Build the aarch64 wheel, and run it under emulation
        run: |
          rustup target add aarch64-unknown-linux-gnu
          sudo apt-get update
          sudo apt-get install --yes qemu-user gcc-aarch64-linux-gnu mmdebstrap debian-archive-keyring
          export QEMU_LD_PREFIX="$RUNNER_TEMP/arm64"
          sudo mmdebstrap --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm "$QEMU_LD_PREFIX"
          cargo xtask installs --arch aarch64
      - uses: actions/upload-artifact@v4
        with:
          name: files
          path: target/wheels/
          if-no-files-found: error

  release:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: files
          path: files
      - run: gh release create "$GITHUB_REF_NAME" files/* --verify-tag --generate-notes --prerelease="$IS_CANDIDATE"
        env:
          IS_CANDIDATE: ${{ contains(github.ref_name, '-') }}
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
