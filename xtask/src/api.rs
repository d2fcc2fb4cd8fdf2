//! `cargo xtask api`: the listings of the libraries' public items, which make any change visible.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};

use crate::tools::{Group, Tools};
use crate::{run as execute, workspace};

/// Lets rustdoc write JSON on stable Rust. Given to Cargo itself, `RUSTC_BOOTSTRAP` would make build
/// scripts run again, and nothing would be shared with the other steps.
const RUSTDOC: &str = "xtask/rustdoc-json.sh";

/// Automatic traits that come and go with the compiler, and methods that an `impl` line implies.
const NOISE: &[&str] = &[
    "Freeze for",
    "Unpin for",
    "UnwindSafe for",
    "StructuralPartialEq for",
    "::clone(&self)",
    "::fmt(&self",
    "::eq(&self",
    "cmp(&self",
    "::hash<__H",
    "::drop(&mut self)",
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Write nothing, and fail if a listing is out of date
    #[arg(long)]
    check: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if options.check {
        return check(&[]);
    }
    listings(&[])?
        .into_iter()
        .try_for_each(|(path, listing)| Ok(fs::write(path, listing)?))
}

pub(crate) fn check(packages: &[String]) -> Result<()> {
    let mut changes = Vec::new();
    for (path, listing) in listings(packages)? {
        let kept = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        let [old, new] = [&kept, &listing].map(|text| text.lines().collect::<BTreeSet<_>>());
        changes.extend(old.difference(&new).map(|item| format!("- {item}")));
        changes.extend(new.difference(&old).map(|item| format!("+ {item}")));
    }
    ensure!(
        changes.is_empty(),
        "the listings are out of date:\n{}\nRecord the change with `cargo xtask api`",
        changes.join("\n")
    );
    Ok(())
}

/// Each library's file, and what belongs in it.
fn listings(packages: &[String]) -> Result<Vec<(String, String)>> {
    let packages = workspace::packages(packages)?;
    let libraries = packages.iter().filter(|each| each.is_for_rust_users());
    let names: Vec<_> = libraries.map(|library| &library.name).collect();
    if names.is_empty() {
        return Ok(Vec::new());
    }
    execute(
        Tools::fetch(Group::ALL)?
            .command("cargo")?
            .args(["doc", "--locked", "--lib", "--no-deps", "--all-features"])
            .arg("--workspace")
            .env("RUSTDOC", std::path::absolute(RUSTDOC)?)
            .env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json"),
    )?;
    let target = std::env::var("CARGO_TARGET_DIR").unwrap_or("target".into());
    let listing = |name: &String| {
        let json = format!("{target}/doc/{}.json", name.replace('-', "_"));
        let api = public_api::Builder::from_rustdoc_json(&json)
            .omit_blanket_impls(true)
            .build()
            .with_context(|| format!("cannot read {json}; it needs Cargo.toml's rust-version"))?;
        let items = api.items().map(|item| format!("{item}\n"));
        let items = items.filter(|item| !NOISE.iter().any(|noise| item.contains(noise)));
        Ok((format!("tests/api/{name}.txt"), items.collect()))
    };
    names.into_iter().map(listing).collect()
}
