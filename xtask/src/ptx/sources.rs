//! Finds the modules that `kernels/` describes.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

/// One PTX file, and how to make it.
pub(super) struct Module {
    pub(super) source: PathBuf,
    pub(super) defines: Vec<(String, String)>,
    pub(super) output: PathBuf,
}

#[derive(Debug, PartialEq)]
struct Variant {
    suffix: String,
    defines: Vec<(String, String)>,
}

pub(super) fn modules() -> Result<Vec<Module>> {
    let (mut modules, mut outputs) = (Vec::new(), BTreeSet::new());
    for source in files("kernels", 2, "cu")? {
        let package = Path::new("crates").join(source.iter().nth(1).unwrap_or_default());
        ensure!(
            package.join("Cargo.toml").exists(),
            "{} has no crate in {}",
            source.display(),
            package.display()
        );
        let text = fs::read_to_string(&source)
            .with_context(|| format!("cannot read {}", source.display()))?;
        let stem = source.file_stem().unwrap_or_default().to_string_lossy();
        for Variant { suffix, defines } in
            variants(&text).with_context(|| source.display().to_string())?
        {
            let output = package.join(format!("ptx/{stem}{suffix}.ptx"));
            ensure!(
                outputs.insert(output.clone()),
                "{} makes {} a second time",
                source.display(),
                output.display()
            );
            modules.push(Module {
                source: source.clone(),
                defines,
                output,
            });
        }
    }
    Ok(modules)
}

/// The files in `crates/*/ptx/` that no source makes.
pub(super) fn orphans(modules: &[Module]) -> Result<Vec<PathBuf>> {
    let mut files = files("crates", 3, "ptx")?;
    files.retain(|file| {
        file.iter().nth(2) == Some("ptx".as_ref())
            && modules.iter().all(|module| module.output != *file)
    });
    Ok(files)
}

fn files(root: &str, depth: usize, extension: &str) -> Result<Vec<PathBuf>> {
    if !Path::new(root).exists() {
        return Ok(Vec::new());
    }
    let walk = WalkDir::new(root)
        .min_depth(depth)
        .max_depth(depth)
        .sort_by_file_name();
    let mut files = walk
        .into_iter()
        .map(|entry| Ok(entry?.into_path()))
        .collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension() == Some(extension.as_ref()));
    Ok(files)
}

/// Reads the lines `// variant SUFFIX: A=1 B=float`. A source without any has one plain variant.
fn variants(text: &str) -> Result<Vec<Variant>> {
    let mut variants = Vec::new();
    for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        if let Some(rest) = line.trim_start().strip_prefix("// variant ") {
            let expected = || {
                format!(
                    "line {}: expected `// variant SUFFIX: NAME=VALUE ...`",
                    index + 1
                )
            };
            variants.push(variant(rest).with_context(expected)?);
        }
    }
    if variants.is_empty() {
        variants.push(Variant {
            suffix: String::new(),
            defines: Vec::new(),
        });
    }
    Ok(variants)
}

fn variant(line: &str) -> Option<Variant> {
    let is_word = |text: &str| {
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let (suffix, defines) = line.split_once(':').filter(|(suffix, _)| is_word(suffix))?;
    let define = |word: &str| {
        let (name, value) = word.split_once('=').filter(|(name, _)| is_word(name))?;
        Some((name.to_owned(), value.to_owned()))
    };
    Some(Variant {
        suffix: format!("_{suffix}"),
        defines: defines
            .split_whitespace()
            .map(define)
            .collect::<Option<_>>()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variant_lines_give_suffixes_and_defines() {
        let found =
            variants("\u{feff}// variant f32_4: T=float  BITS=4\r\nint x;\n// variant plain:\n")
                .unwrap();
        let defines = vec![("T".into(), "float".into()), ("BITS".into(), "4".into())];
        assert_eq!(
            found[0],
            Variant {
                suffix: "_f32_4".into(),
                defines
            }
        );
        assert_eq!(
            found[1..],
            [Variant {
                suffix: "_plain".into(),
                defines: vec![]
            }]
        );
    }

    #[test]
    fn a_malformed_variant_names_its_line() {
        for line in [
            "// variant a A=1",
            "// variant ../a: A=1",
            "// variant a: A",
            "// variant a: T=unsigned int",
        ] {
            let error = variants(&format!("\n{line}\n")).unwrap_err();
            assert!(error.to_string().starts_with("line 2:"), "{line}: {error}");
        }
    }
}
