//! Trying each location in turn.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use libloading::os::unix::Library as Handle;

use super::dl::{address_of, file_of, open};
use super::search::{self, Location};
use super::{Library, LoadedLibrary, alias};
use crate::{Error, Result};

const CUDA_ERROR_STUB_LIBRARY: c_int = 34;

pub(super) fn find(library: Library) -> Result<LoadedLibrary> {
    let names = library.names();
    let bare = format!("lib{}.so", names.stem);
    let [newer, older] = names.abi.map(|abi| format!("{bare}.{abi}"));
    let mut attempts = Attempts {
        library,
        bare: &bare,
        rejected: Vec::new(),
        stub: None,
    };

    let mut files = vec![&newer, &older];
    files.dedup();

    // The bare name comes first: if it is loaded, it is what cudarc calls.
    // For NVML, which cudarc does not call, that name may be the toolkit's stub.
    let first = (library != Library::Nvml).then_some(&bare);
    for name in first.iter().chain(&files) {
        if let Some(loaded) = open(name.as_ref(), libc::RTLD_NOLOAD)
            .ok()
            .and_then(|handle| attempts.accept(handle))
        {
            return Ok(loaded);
        }
    }

    let old_driver = !library.comes_with_driver()
        && crate::driver_version().is_ok_and(|version| version.major() < 13);
    let mut searched = Vec::new();
    if library == Library::Driver {
        // The driver's ABI has never changed, and the stub is installed under this name only.
        files.push(&bare);
    }
    // NVML is also sought in the driver's folder. That needs the driver loaded, so it is put off
    // until all other locations have failed.
    let beside_driver = std::iter::once_with(|| {
        let driver = (library == Library::Nvml).then(|| Library::Driver.load().ok())??;
        let file = driver.path().canonicalize().ok()?;
        Some(Location::Folder(file.parent()?.into()))
    });
    for location in search::locations(library)
        .into_iter()
        .chain(beside_driver.flatten())
    {
        for &file in &files {
            let path = match &location {
                Location::System => PathBuf::from(file),
                Location::Folder(folder) if folder.join(file).exists() => folder.join(file),
                Location::Folder(_) => continue,
            };
            let needs_13 = (*file == newer && newer != older)
                || path.parent().is_some_and(|lib| lib.ends_with("cu13/lib"));
            if old_driver && needs_13 {
                attempts
                    .rejected
                    .push(format!("{}: CUDA 13 needs driver R580", path.display()));
            } else if let Some(loaded) = attempts.try_file(&path) {
                return Ok(loaded);
            }
        }
        // If a copy of NVML was found and did not load, the search ends. A copy in a later location
        // may well belong to another version of the driver.
        let is_over = library == Library::Nvml && !attempts.rejected.is_empty();
        searched.push(match location {
            Location::Folder(folder) => folder.display().to_string(),
            Location::System => format!("the system's search path (for {older})"),
        });
        if is_over {
            break;
        }
    }
    Err(match attempts.stub {
        Some(path) => Error::StubDriver { path },
        None => Error::LibraryNotFound {
            library,
            searched,
            rejected: attempts.rejected,
        },
    })
}

/// One search, with the reasons why the files that it found would not do.
struct Attempts<'a> {
    library: Library,
    bare: &'a str,
    rejected: Vec<String>,
    stub: Option<PathBuf>,
}

impl Attempts<'_> {
    fn try_file(&mut self, path: &Path) -> Option<LoadedLibrary> {
        match open(path, 0) {
            Ok(handle) => self.accept(handle).map(|loaded| LoadedLibrary {
                opened_in: Some(std::process::id()),
                ..loaded
            }),
            Err(why) => {
                let absent =
                    why.starts_with(&format!("{}: cannot open", path.display())) && !path.exists();
                if !absent {
                    self.rejected.push(format!("{}: {why}", path.display()));
                }
                None
            }
        }
    }

    fn accept(&mut self, handle: Handle) -> Option<LoadedLibrary> {
        let landmark = self.library.names().landmark;
        let Some(address) = address_of(&handle, landmark) else {
            self.rejected
                .push(format!("a {} that lacks {landmark}", self.bare));
            return None;
        };
        let path = file_of(address);
        if self.library == Library::Driver && is_stub(&handle) {
            self.stub = Some(path);
            return None;
        }
        if self.library == Library::Nvrtc {
            load_nvrtc_builtins(&path);
        }
        let resolves = || {
            open(self.bare.as_ref(), 0)
                .is_ok_and(|bare| address_of(&bare, landmark) == Some(address))
        };
        if self.library != Library::Nvml
            && let Err(why) = alias::install(self.bare, &path)
            && !resolves()
        {
            self.rejected.push(format!(
                "{}: cannot load it as {}: {why}",
                path.display(),
                self.bare
            ));
            return None;
        }
        Some(LoadedLibrary {
            library: self.library,
            path,
            handle: handle.into(),
            opened_in: None,
        })
    }
}

fn is_stub(driver: &Handle) -> bool {
    // SAFETY: this is the call's signature, and it works before `cuInit`.
    unsafe {
        let version =
            driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDriverGetVersion");
        version.is_ok_and(|version| version(&mut 0) == CUDA_ERROR_STUB_LIBRARY)
    }
}

/// Loads `libnvrtc-builtins` from NVRTC's folder. NVRTC opens that library by its bare name when it
/// first compiles, which fails outside the system's search path unless it is already loaded.
fn load_nvrtc_builtins(nvrtc: &Path) {
    let folder = nvrtc.parent().unwrap_or(nvrtc);
    for builtins in search::entries_starting(folder, "libnvrtc-builtins.so.") {
        if let Err(why) = open(&builtins, libc::RTLD_NODELETE) {
            tracing::debug!("cannot load {}: {why}", builtins.display());
        }
    }
}
