#!/bin/sh
# `cargo xtask api` gives this to Cargo as its rustdoc.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
