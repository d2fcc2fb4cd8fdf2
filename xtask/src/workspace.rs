//! The workspace's packages and their targets, as Cargo reports them.
//!
//! A package turns features on for its `libs` or `gpu` tests and benchmarks like this:
//!
//! ```toml
//! [package.metadata.xtask]
//! libs-features = ["mpi"]
//! gpu-features = ["nccl"]
//! ```

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::output;
use crate::tools::{Group, Tools};

#[derive(Deserialize)]
pub(crate) struct Package {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) targets: Vec<Target>,
    pub(crate) features: BTreeMap<String, Vec<String>>,
    /// The registries that it may go to, if they are limited.
    publish: Option<Vec<String>>,
    #[serde(default)]
    metadata: serde_json::Value,
}

impl Package {
    pub(crate) fn is_for_rust_users(&self) -> bool {
        self.publish.is_none()
    }
}

#[derive(Deserialize)]
pub(crate) struct Target {
    pub(crate) name: String,
    pub(crate) kind: Vec<String>,
    #[serde(default, rename = "required-features")]
    required_features: Vec<String>,
}

impl Target {
    pub(crate) fn is(&self, kind: &str) -> bool {
        self.kind.iter().any(|own| own == kind)
    }
}

/// The packages with these names, or all of them if there are no names.
pub(crate) fn packages(names: &[String]) -> Result<Vec<Package>> {
    #[derive(Deserialize)]
    struct Metadata {
        packages: Vec<Package>,
    }
    let json = output(Command::new("cargo").args(["metadata", "--no-deps", "--format-version=1"]))?;
    let mut packages = serde_json::from_str::<Metadata>(&json)?.packages;
    let known: Vec<_> = packages
        .iter()
        .map(|package| package.name.as_str())
        .collect();
    for name in names {
        ensure!(
            known.contains(&name.as_str()),
            "there is no package {name:?}, only {}",
            known.join(", ")
        );
    }
    packages.retain(|package| names.is_empty() || names.contains(&package.name));
    Ok(packages)
}

/// Builds one of `grad-reduce`'s programs, which `args` pick as `--bench=link` does, and gives its path.
pub(crate) fn build_with_mpi(args: &[&str]) -> Result<OsString> {
    let messages = output(
        Tools::fetch(&[Group::TEST])?
            .command("cargo")?
            .args([
                "build",
                "--locked",
                "--workspace",
                "--features=grad-reduce/mpi",
            ])
            .args(args)
            .arg("--message-format=json-render-diagnostics"),
    )?;
    let executable = messages.lines().rev().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        let is_command = message["target"]["kind"][0] == "bin";
        let path = message["executable"].as_str().filter(|_| !is_command);
        path.map(OsString::from)
    });
    executable.with_context(|| format!("Cargo built nothing for {args:?}"))
}

/// Cargo's arguments for the targets that `wanted` picks, with the features that they require and
/// those under `features_key`. Empty if it picks none.
pub(crate) fn select(
    packages: &[Package],
    features_key: &str,
    wanted: impl Fn(&Target) -> bool,
) -> Vec<String> {
    let mut args = Vec::new();
    for package in packages {
        let listed = package.metadata["xtask"][features_key]
            .as_array()
            .into_iter()
            .flatten();
        let listed: Vec<_> = listed.filter_map(serde_json::Value::as_str).collect();
        for target in package.targets.iter().filter(|target| wanted(target)) {
            args.push(format!("--package={}", package.name));
            args.extend(
                target
                    .kind
                    .iter()
                    .map(|kind| format!("--{kind}={}", target.name)),
            );
            let features = target
                .required_features
                .iter()
                .map(String::as_str)
                .chain(listed.iter().copied());
            args.extend(features.map(|feature| format!("--features={}/{feature}", package.name)));
        }
    }
    args.sort();
    args.dedup();
    args
}
