//! Compiles CUDA C++ at run time.

mod api;
mod compiled;
mod program;
#[cfg(windows)]
mod windows;

use std::ffi::{CString, OsString, c_void};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpu_device::{CudaContext, Library};

use self::api::{Api, Status};
pub use self::compiled::Compiled;
pub use self::program::{Program, Target};
use crate::cache::{Key, Scans};
use crate::{Arch, Cache, Error, Module, Result, Version};

/// NVRTC, with a cache of what it has compiled. It needs no GPU, and threads may share one.
#[derive(Clone, Debug)]
pub struct Compiler {
    api: Api,
    path: PathBuf,
    version: Version,
    archs: Vec<u32>,
    /// Tells builds apart, for the cache. NVRTC's version leaves out the patch level.
    identity: String,
    cache: Option<Cache>,
    headers: Arc<Scans>,
}

impl Compiler {
    /// The installed NVRTC, found as [`gpu_device::Library`] describes, with [`Cache::user`].
    ///
    /// # Errors
    /// If there is none: the error says where it looked, and what to install.
    pub fn find() -> Result<Self> {
        let library = Library::Nvrtc.load()?;
        // SAFETY: the library is NVRTC, and is never unloaded.
        let api = unsafe { Api::new(|name| library.symbol::<*const c_void>(name)) }?;
        Self::new(api, library.path())
    }

    /// The NVRTC in this file, with [`Cache::user`]. Several versions can be open at once.
    ///
    /// # Errors
    /// [`Error::OpenCompiler`].
    ///
    /// # Safety
    /// Loading a library runs its code, so the file must be NVIDIA's.
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let failed = |error: libloading::Error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            Error::OpenCompiler {
                path: path.to_owned(),
                reason: cause.to_string(),
            }
        };
        // SAFETY: the caller vouches for the file.
        let library = unsafe { libloading::Library::new(path) }.map_err(failed)?;
        // SAFETY: the library is NVRTC, and is forgotten below, so it stays loaded.
        let api =
            unsafe { Api::new(|name| library.get::<*const c_void>(name).map(|symbol| *symbol)) };
        std::mem::forget(library);
        // SAFETY: the caller vouches for this installation of NVRTC.
        #[cfg(windows)]
        unsafe { windows::load_builtins_beside(path) }.map_err(failed)?;
        Self::new(api.map_err(failed)?, path)
    }

    fn new(api: Api, path: &Path) -> Result<Self> {
        let failed = |reason| Error::OpenCompiler {
            path: path.to_owned(),
            reason,
        };
        let (major, minor) = api.version().map_err(failed)?;
        let version = Version::new(major, minor);
        let file = path
            .metadata()
            .ok()
            .map(|file| (file.len(), file.modified().ok()));
        Ok(Self {
            archs: api.archs().map_err(failed)?,
            api,
            path: path.to_owned(),
            version,
            identity: format!("{version} {file:?}"),
            cache: Cache::user(),
            headers: Arc::default(),
        })
    }

    /// Uses another cache, or with `None` no cache.
    #[must_use]
    pub fn with_cache(mut self, cache: impl Into<Option<Cache>>) -> Self {
        self.cache = cache.into();
        self
    }

    /// NVRTC's version.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The file that NVRTC was loaded from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The best target for a GPU: its machine code, or, if the GPU is newer than the compiler,
    /// the newest PTX that it runs.
    pub fn target_for(&self, gpu: Arch) -> Target {
        match self
            .archs
            .iter()
            .copied()
            .filter(|&known| known <= gpu.number())
            .max()
        {
            Some(older) if older < gpu.number() => Target::Ptx(Arch::sm(older)),
            _ => Target::Cubin(gpu),
        }
    }

    /// Compiles a program for a context's GPU, and loads it. Warnings go to `tracing`.
    ///
    /// # Errors
    /// Those of [`compile`](Self::compile) and of [`Compiled::load`].
    pub fn load(&self, context: &Arc<CudaContext>, program: &Program) -> Result<Module> {
        let compiled = self.compile(program, self.target_for(Arch::of(context)?))?;
        if !compiled.log().is_empty() {
            tracing::warn!("{}", compiled.log());
        }
        compiled.load(context)
    }

    /// Compiles a program, or takes it from the cache. A failure of the cache is only logged.
    ///
    /// # Errors
    /// [`Error::Compile`], with the whole log, or [`Error::InvalidInput`] for text with a NUL in it,
    /// a macro of several lines, or an option such as `-dlto` that asks for another kind of output.
    pub fn compile(&self, program: &Program, target: Target) -> Result<Compiled> {
        program.check_defines()?;
        let options = program.options(target);
        let key = || Key::new(&self.identity, program, &options, &self.headers);
        let Some((cache, before)) = self.cache.as_ref().and_then(|cache| Some((cache, key()?)))
        else {
            return self.run(program, target, &options);
        };
        if let Some(compiled) = cache.get(before) {
            return Ok(compiled);
        }
        let compiled = self.run(program, target, &options)?;
        // The key is computed again, because a header may have been edited during the compilation.
        // The result would then not match the first key, and is not cached.
        if key() == Some(before) {
            cache.put(before, &compiled);
        }
        Ok(compiled)
    }

    fn run(&self, program: &Program, target: Target, options: &[OsString]) -> Result<Compiled> {
        let name = &program.name;
        let c_text = |text: &[u8]| {
            CString::new(text).map_err(|_| Error::InvalidInput {
                name: name.clone(),
                reason: "its source, a header or an option holds a NUL byte, so is not UTF-8 text"
                    .into(),
            })
        };
        let options = options
            .iter()
            .map(|option| {
                #[cfg(windows)]
                return c_text(&windows::encoded(option));
                #[cfg(not(windows))]
                return c_text(option.as_encoded_bytes());
            })
            .collect::<Result<Vec<_>>>()?;
        let instances = program
            .instances
            .iter()
            .map(|text| c_text(text.as_bytes()))
            .collect::<Result<Vec<_>>>()?;
        let headers = (program.headers.iter())
            .map(|(name, text)| Ok((c_text(name.as_bytes())?, c_text(text.as_bytes())?)))
            .collect::<Result<Vec<_>>>()?;

        let failed = |status, log| Error::Compile {
            name: name.clone(),
            status,
            log,
        };
        let mut unit = (self.api)
            .create(
                &c_text(name.as_bytes())?,
                &c_text(program.text().as_bytes())?,
                &headers,
            )
            .map_err(|status| failed(status, String::new()))?;
        let mut build = || -> Result<Compiled, Status> {
            unit.compile(&instances, &options)?;
            let symbols = (program.instances.iter().zip(&instances))
                .map(|(expression, text)| Ok((expression.clone(), unit.symbol(text)?)))
                .collect::<Result<_, Status>>()?;
            Ok(Compiled {
                ptx: unit.ptx()?,
                cubin: unit.cubin()?,
                log: unit.log()?,
                symbols,
                is_cached: false,
            })
        };
        let compiled = build().map_err(|status| {
            let log = unit.log().unwrap_or_default();
            failed(self.hidden_cause(&log, target).unwrap_or(status), log)
        })?;
        if compiled.ptx.is_empty() && compiled.cubin.is_empty() {
            return Err(Error::InvalidInput {
                name: name.clone(),
                reason: "with its options NVRTC gives neither PTX nor a cubin".into(),
            });
        }
        Ok(compiled)
    }

    /// The cause of a failure, where NVRTC's log leaves it out.
    fn hidden_cause(&self, log: &str, target: Target) -> Option<String> {
        if let Some(path) = marked_header(log) {
            return Some(format!(
                "{path} starts with a byte order mark: save it without one"
            ));
        }
        let (version, arch) = (self.version, target.arch());
        let (oldest, newest) = (self.archs.iter().min()?, self.archs.iter().max()?);
        let lacks_arch = log.contains("--gpu-architecture") && !self.archs.contains(&arch.number());
        lacks_arch.then(|| {
            format!("NVRTC {version} compiles for sm_{oldest} to sm_{newest}, and not for {arch}: use another version")
        })
    }
}

/// Finds the header, if any, that NVRTC refused for starting with a byte order mark. NVRTC reads
/// headers on disk itself, and its message does not say that the invisible mark is the cause.
fn marked_header(log: &str) -> Option<&str> {
    log.lines()
        .filter_map(|line| line.strip_suffix("(1): error: unrecognized token"))
        .find(|path| std::fs::read(path).is_ok_and(|text| text.starts_with("\u{feff}".as_bytes())))
}
