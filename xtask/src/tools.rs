//! Fetches pinned tools into a Python virtual environment, and runs commands with them.
//!
//! To add a wheel, pin it in `xtask/requirements/`. To tell builds and tests where something in a
//! wheel is, add a line to [`WHEEL_PATHS`].

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::{output, run};

pub(crate) const NVRTC_12: &str = "nvidia/cuda_nvrtc/lib/libnvrtc.so.12";
pub(crate) const PTXAS: &str = "nvidia/cuda_nvcc/bin/ptxas";

/// Environment variables, each with the path under `site-packages` that it is set to.
/// `gpu-device` needs none: it finds NVIDIA's wheels through `VIRTUAL_ENV`.
const WHEEL_PATHS: &[(&str, &str)] = &[
    ("TEST_NVRTC_12", NVRTC_12),
    ("TEST_NVRTC_13", "nvidia/cu13/lib/libnvrtc.so.13"),
    ("LIBCLANG_PATH", "clang/native"),
];

/// A file in `xtask/requirements/`. A task fetches only the groups that it needs.
#[derive(Clone, Copy)]
pub(crate) struct Group(&'static str);

impl Group {
    pub(crate) const PTX: Self = Self("ptx.txt");
    pub(crate) const LINT: Self = Self("lint.txt");
    pub(crate) const TEST: Self = Self("test.txt");
    pub(crate) const ALL: &[Self] = &[Self::PTX, Self::LINT, Self::TEST];
}

/// Every environment gets this first, and it installs the rest.
const INSTALLER: Group = Group("installer.txt");

pub(crate) struct Tools {
    folder: PathBuf,
    venv: PathBuf,
    site_packages: PathBuf,
}

impl Tools {
    /// Installs whatever has changed since the last call. Several checkouts may share the folder.
    pub(crate) fn fetch(groups: &[Group]) -> Result<Self> {
        Self::fetch_into("venv", groups)
    }

    /// PyTorch, in an environment of its own.
    pub(crate) fn fetch_torch() -> Result<Self> {
        Self::fetch_into("torch", &[Group::LINT, Group("torch.txt")])
    }

    /// What builds and installs a release, in an environment that no other task needs.
    pub(crate) fn fetch_for_wheels() -> Result<Self> {
        Self::fetch_into("wheel", &[Group("wheel.txt")])
    }

    fn fetch_into(venv: &str, groups: &[Group]) -> Result<Self> {
        let folder = env::var_os("GRADWIRE_TOOLS").filter(|folder| !folder.is_empty());
        let folder = std::path::absolute(folder.unwrap_or("target/tools".into()))?;
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let lock = fs::File::create(folder.join(format!("{venv}.lock")))?;
        if lock.try_lock().is_err() {
            eprintln!(
                "waiting for another xtask to finish with {}",
                folder.display()
            );
            lock.lock()?;
        }

        let venv = folder.join(venv);
        let python = venv.join("bin/python");
        // A virtual environment holds its own path, so one that was moved is made again.
        let place = venv.to_string_lossy();
        if !python.exists() || !is_stamped(&venv.join("place"), &place) {
            run(Command::new("python3")
                .args(["-m", "venv", "--clear"])
                .arg(&venv))
            .context("the tools need Python 3 with its venv module")?;
            fs::write(venv.join("place"), place.as_bytes())?;
        }
        for Group(name) in [INSTALLER].iter().chain(groups) {
            let requirements = Path::new("xtask/requirements").join(name);
            let pins = fs::read_to_string(&requirements)
                .with_context(|| format!("cannot read {}", requirements.display()))?;
            if !is_stamped(&venv.join(name), &pins) {
                eprintln!(
                    "fetching {} into {}",
                    requirements.display(),
                    folder.display()
                );
                let mut install = Command::new(&python);
                if *name == INSTALLER.0 {
                    install.args(["-m", "pip", "install", "--disable-pip-version-check"]);
                } else {
                    // Like pip, uv then trusts the certificates that the system trusts.
                    install.args(["-m", "uv", "pip", "install", "--system-certs"]);
                }
                run(install.args(["--quiet", "-r"]).arg(&requirements))?;
                fs::write(venv.join(name), pins)?;
            }
        }
        let query = "import sysconfig; print(sysconfig.get_path('purelib'), end='')";
        let site_packages = output(Command::new(&python).args(["-c", query]))?.into();
        Ok(Self {
            folder,
            venv,
            site_packages,
        })
    }

    /// A place for what is kept between runs.
    pub(crate) fn cache(&self, name: &str) -> PathBuf {
        self.folder.join("cache").join(name)
    }

    /// The folder of the environment's programs.
    pub(crate) fn programs(&self) -> PathBuf {
        self.venv.join("bin")
    }

    pub(crate) fn wheel_path(&self, path: &str) -> PathBuf {
        self.site_packages.join(path)
    }

    /// A command that runs inside the virtual environment.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let path = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths(
            [self.venv.join("bin")]
                .into_iter()
                .chain(env::split_paths(&path)),
        )?;
        // The MPI wheel's libraries are in `lib`, and rsmpi records no path to them.
        let libraries = env::var_os("LD_LIBRARY_PATH").filter(|paths| !paths.is_empty());
        let libraries = libraries.iter().flat_map(env::split_paths);
        let libraries = env::join_paths([self.venv.join("lib")].into_iter().chain(libraries))?;
        // The libclang wheel lacks `stddef.h`, so bindgen takes the C compiler's.
        let headers = output(Command::new("cc").arg("-print-file-name=include"))?;
        let mut command = Command::new(program);
        command
            .env("LD_LIBRARY_PATH", libraries)
            .env(
                "BINDGEN_EXTRA_CLANG_ARGS",
                format!("-isystem '{}'", headers.trim()),
            )
            .env("PATH", path)
            .env("VIRTUAL_ENV", &self.venv)
            // uv compiles no bytecode, so without this every process would compile PyTorch again.
            .env_remove("PYTHONDONTWRITEBYTECODE")
            .env("PTX_JIT_CACHE_DIR", self.cache("nvrtc"))
            .envs(
                WHEEL_PATHS
                    .iter()
                    .map(|(name, path)| (name, self.wheel_path(path))),
            );
        // `cargo run` set these for the xtask. Build scripts that watch them would run again.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                command.env_remove(&name);
            }
        }
        Ok(command)
    }
}

fn is_stamped(stamp: &Path, text: &str) -> bool {
    fs::read_to_string(stamp).is_ok_and(|stamped| stamped == text)
}
