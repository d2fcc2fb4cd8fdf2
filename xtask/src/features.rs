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
        let optional = optional
            .filter(|name| !["default", "cuda"].contains(name) && !CUDARC_NEEDS.contains(name));
        let with_cudarc = [""].into_iter().chain(optional);
        let with_cudarc = with_cudarc.map(|name| format!("{},{name}", CUDARC_NEEDS.join(",")));
        let without_cuda = package.features.contains_key("cuda").then(String::new);
        for features in with_cudarc.chain(without_cuda) {
            execute(
                tools
                    .command("cargo")?
                    .args(["clippy", "--quiet", "--locked", "--no-default-features"])
                    .arg(format!("--package={}", package.name))
                    .arg(format!("--features={features}"))
                    .args(["--", "--deny=warnings"]),
            )?;
        }
    }
    Ok(())
}
