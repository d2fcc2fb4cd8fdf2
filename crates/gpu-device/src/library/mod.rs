//! Finding and loading NVIDIA's libraries.
#![cfg_attr(
    not(any(target_os = "linux", windows)),
    allow(dead_code, reason = "nothing is found")
)]

mod load;
mod names;
mod search;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(any(target_os = "linux", windows)), path = "no_driver.rs")]
mod system;

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

pub use self::names::Library;
use crate::{Error, Result};

impl Library {
    /// Finds and loads the library, once for the process. A failure is not remembered.
    ///
    /// # Errors
    ///
    /// [`Error::LibraryNotFound`], which says where it looked and what to install, or
    /// [`Error::StubDriver`].
    pub fn load(self) -> Result<&'static LoadedLibrary> {
        const COUNT: usize = Library::ALL.len();
        static LOADED: [OnceLock<LoadedLibrary>; COUNT] = [const { OnceLock::new() }; COUNT];
        static SEARCHING: [Mutex<()>; COUNT] = [const { Mutex::new(()) }; COUNT];

        let slot = &LOADED[self as usize];
        if let Some(loaded) = slot.get() {
            return Ok(loaded);
        }
        let _searching = SEARCHING[self as usize]
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(loaded) = slot.get() {
            return Ok(loaded);
        }
        let loaded = load::find(self)?;
        tracing::debug!("loaded {self} from {}", loaded.path.display());
        Ok(slot.get_or_init(|| loaded))
    }
}

/// A library that stays loaded until the process ends.
#[derive(Debug)]
pub struct LoadedLibrary {
    library: Library,
    path: PathBuf,
    handle: libloading::Library,
    /// The process in which this crate brought it into memory, unless it was there already.
    opened_in: Option<u32>,
}

impl LoadedLibrary {
    /// The file that it came from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether this process may have got it from its parent, through a fork.
    pub(crate) fn may_be_inherited(&self) -> bool {
        cfg!(unix) && self.opened_in != Some(std::process::id())
    }

    /// Looks up a function. The pointer is valid until the process ends.
    ///
    /// # Safety
    ///
    /// `F` must be an `unsafe extern "C" fn` type with the function's signature.
    ///
    /// # Errors
    ///
    /// [`Error::MissingSymbol`].
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.handle.get::<F>(name.as_bytes()) };
        symbol
            .map(|symbol| *symbol)
            .map_err(|_| Error::MissingSymbol {
                library: self.library,
                path: self.path.clone(),
                symbol: name.into(),
            })
    }

    /// Checks that functions exist, since cudarc panics when it calls one that does not.
    ///
    /// # Errors
    ///
    /// [`Error::MissingSymbol`], for the first that is missing.
    pub fn require<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
        // SAFETY: the addresses are not used.
        names
            .into_iter()
            .try_for_each(|name| unsafe { self.symbol::<*const ()>(name) }.map(drop))
    }
}

fn address_of(handle: &libloading::Library, symbol: &str) -> Option<*mut c_void> {
    // SAFETY: any symbol has an address.
    let symbol = unsafe { handle.get::<*mut c_void>(symbol.as_bytes()) };
    symbol.ok().map(|symbol| *symbol)
}

/// The system's own words, which libloading keeps in the error's source.
fn cause_of(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
}
