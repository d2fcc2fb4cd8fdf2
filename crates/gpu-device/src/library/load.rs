//! Trying each location in turn.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use libloading::Library as Handle;

use super::search::{self, Location};
use super::{Library, LoadedLibrary, address_of, system};
use crate::{Error, Result};

const CUDA_ERROR_STUB_LIBRARY: c_int = 34;

pub(super) fn find(library: Library) -> Result<LoadedLibrary> {
    let bare = system::unversioned_name(library);
    let [newer, older] = system::file_names(library);
    let mut attempts = Attempts {
        library,
        rejected: Vec::new(),
        stub: None,
    };

    let mut files = vec![&newer, &older];
    files.dedup();

    // The bare name comes first: if it is loaded, it is what cudarc calls.
    for name in bare.iter().chain(files.iter().copied()) {
        if let Some(loaded) =
            system::already_loaded(name).and_then(|handle| attempts.accept(handle, name.as_ref()))
        {
            return Ok(loaded);
        }
    }

    let old_driver = !library.comes_with_driver()
        && crate::driver_version().is_ok_and(|version| version.major() < 13);
    let mut searched = Vec::new();
    if library == Library::Driver {
        // The driver's ABI has never changed, and the stub is installed under this name only.
        files.extend(&bare);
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
                || path
                    .ancestors()
                    .take(4)
                    .any(|folder| folder.ends_with("nvidia/cu13"));
            if old_driver && needs_13 {
                attempts.reject(&path, "CUDA 13 needs driver R580");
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
struct Attempts {
    library: Library,
    rejected: Vec<String>,
    stub: Option<PathBuf>,
}

impl Attempts {
    fn try_file(&mut self, path: &Path) -> Option<LoadedLibrary> {
        let opened = system::open(self.library, path);
        let handle = opened.map_err(|why| self.reject(path, &why)).ok()??;
        Some(LoadedLibrary {
            opened_in: Some(std::process::id()),
            ..self.accept(handle, path)?
        })
    }

    /// `name` is what the library was asked for by.
    fn accept(&mut self, handle: Handle, name: &Path) -> Option<LoadedLibrary> {
        let landmark = self.library.names().landmark;
        let Some(address) = address_of(&handle, landmark) else {
            self.reject(name, &format!("it lacks {landmark}"));
            return None;
        };
        let path = system::file_of(address);
        if self.library == Library::Driver && is_stub(&handle) {
            self.stub = Some(path);
            return None;
        }
        let adopted = system::adopt(self.library, &path, address);
        adopted.map_err(|why| self.reject(&path, &why)).ok()?;
        Some(LoadedLibrary {
            library: self.library,
            path,
            handle,
            opened_in: None,
        })
    }

    fn reject(&mut self, path: &Path, why: &str) {
        self.rejected.push(format!("{}: {why}", path.display()));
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
