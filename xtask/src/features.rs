//! Checks that every feature of every library builds by itself.

use anyhow::Result;

use crate::tools::{Group, Tools};
use crate::{run as execute, workspace};

/// cudarc builds only with a version of CUDA and a way to find it, from us or from another crate.
const CUDARC_NEEDS: [&str; 2] = ["cuda-12000", "dynamic-loading"];

pub(crate) fn check(packages: &[String]) -> Result<()> {
    let tools = Tools::fetch(Group::ALL)?;
    for package in workspace::packages(packages)? {
        if !package.is_for_rust_users() {
            continue;
        }
        let optional = package.features.keys().map(String::as_str);
        let optional = optional.filter(|name| *name != "default" && !CUDARC_NEEDS.contains(name));
        for feature in [""].into_iter().chain(optional) {
            execute(
                tools
                    .command("cargo")?
                    .args(["clippy", "--quiet", "--locked", "--no-default-features"])
                    .arg(format!("--package={}", package.name))
                    .arg(format!("--features={},{feature}", CUDARC_NEEDS.join(",")))
                    .args(["--", "--deny=warnings"]),
            )?;
        }
    }
    Ok(())
}
