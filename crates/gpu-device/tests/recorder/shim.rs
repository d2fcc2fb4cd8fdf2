//! A shared library that forwards each of its functions to one in the test's binary.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::sync::Once;

use super::super::build;

/// A function's name, the types of its parameters, and its address.
pub(crate) type Export = (&'static str, &'static [&'static str], usize);

/// Defines `exports()`, a list of C functions. Each returns a status, or a pointer as a number.
///
/// A function leaves out the last parameters if it does not use them, which C's calling convention
/// allows. Its body may trust pointers as the real library does.
macro_rules! exports {
    ($($name:ident($($argument:tt: $kind:ty),*) $body:block)*) => {
        pub(super) fn exports() -> Vec<(&'static str, &'static [&'static str], usize)> {
            vec![$({
                #[allow(non_snake_case, unused_unsafe)]
                unsafe extern "C" fn $name($($argument: $kind),*) -> usize {
                    // SAFETY: the caller keeps the contract of NVIDIA's function of this name.
                    unsafe { $body }
                }
                (stringify!($name), &[$(stringify!($kind)),*], $name as *const () as usize)
            }),*]
        }
    };
}
pub(crate) use exports;

/// The one struct that is passed by value: NCCL's id, of 128 bytes.
#[repr(C)]
pub(crate) struct Id(pub(crate) [usize; 16]);

/// Writes a result for the caller, and gives the status of success.
///
/// # Safety
/// `out` must be valid for a write.
pub(crate) unsafe fn put<T>(out: *mut T, value: T) -> usize {
    // SAFETY: the caller vouches for the pointer.
    unsafe { out.write_unaligned(value) };
    0
}

pub(crate) struct Shim {
    soname: &'static str,
    exports: fn() -> Vec<Export>,
    built: Once,
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(concat!("recorder-", env!("CARGO_PKG_NAME")))
}

impl Shim {
    pub(crate) const fn new(soname: &'static str, exports: fn() -> Vec<Export>) -> Self {
        Self {
            soname,
            exports,
            built: Once::new(),
        }
    }

    pub(super) fn build(&self) {
        let compile = || build::shared_library(&self.source(), &folder(), self.soname, "shim");
        self.built.call_once(compile);
    }

    fn source(&self) -> String {
        let exports = (self.exports)();
        let count = exports.len();
        let mut source = format!(
            "#![allow(warnings)] #[repr(C)] struct Id([usize; 16]);
            #[no_mangle] static mut TARGETS: [usize; {count}] = [0; {count}];"
        );
        for (index, (name, kinds, _)) in exports.iter().enumerate() {
            let names: Vec<_> = (0..kinds.len()).map(|at| format!("a{at}")).collect();
            let typed = names
                .iter()
                .zip(*kinds)
                .map(|(a, kind)| format!("{a}: {kind},"));
            let (parameters, arguments) = (typed.collect::<String>(), names.join(","));
            source += &format!(
                "#[no_mangle] unsafe extern \"C\" fn {name}({parameters}) -> usize {{
                    let target: extern \"C\" fn({parameters}) -> usize = std::mem::transmute(TARGETS[{index}]);
                    target({arguments})
                }}"
            );
        }
        source
    }

    /// `Library::load` prefers a copy that the process already has, so it takes this one from now on.
    pub(super) fn load(&self) {
        let path = CString::new(folder().join(self.soname).to_str().unwrap()).unwrap();
        // SAFETY: the library was built from `source`, whose `TARGETS` has room for every export.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            assert!(!library.is_null(), "cannot load {path:?}");
            let targets = libc::dlsym(library, c"TARGETS".as_ptr()).cast::<usize>();
            for (index, (.., address)) in (self.exports)().into_iter().enumerate() {
                targets.add(index).write(address);
            }
        }
    }
}
