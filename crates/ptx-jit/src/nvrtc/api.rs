//! NVRTC's C interface. cudarc's binding can reach only one copy in a process, under a name fixed
//! when it was built, and panics without it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

type Handle = *mut c_void;
type Strings = *const *const c_char;
type GetSize = unsafe extern "C" fn(Handle, *mut usize) -> c_int;
type Get = unsafe extern "C" fn(Handle, *mut c_char) -> c_int;

macro_rules! api {
    ($($field:ident = $symbol:literal: $ty:ty;)+) => {
        #[derive(Clone, Debug)]
        pub(super) struct Api {
            $($field: $ty,)+
        }

        impl Api {
            /// # Safety
            /// `find` must give NVRTC's functions, which must stay loaded for good.
            pub(super) unsafe fn new<E>(find: impl Fn(&str) -> Result<*const c_void, E>) -> Result<Self, E> {
                // SAFETY: each type is that of `nvrtc.h`.
                Ok(Self { $($field: unsafe { std::mem::transmute::<*const c_void, $ty>(find($symbol)?) },)+ })
            }
        }
    };
}

api! {
    version = "nvrtcVersion": unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    error_string = "nvrtcGetErrorString": unsafe extern "C" fn(c_int) -> *const c_char;
    arch_count = "nvrtcGetNumSupportedArchs": unsafe extern "C" fn(*mut c_int) -> c_int;
    archs = "nvrtcGetSupportedArchs": unsafe extern "C" fn(*mut c_int) -> c_int;
    create = "nvrtcCreateProgram": unsafe extern "C" fn(*mut Handle, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
    destroy = "nvrtcDestroyProgram": unsafe extern "C" fn(*mut Handle) -> c_int;
    add_name = "nvrtcAddNameExpression": unsafe extern "C" fn(Handle, *const c_char) -> c_int;
    compile = "nvrtcCompileProgram": unsafe extern "C" fn(Handle, c_int, Strings) -> c_int;
    lowered_name = "nvrtcGetLoweredName": unsafe extern "C" fn(Handle, *const c_char, *mut *const c_char) -> c_int;
    log_size = "nvrtcGetProgramLogSize": GetSize;
    log = "nvrtcGetProgramLog": Get;
    ptx_size = "nvrtcGetPTXSize": GetSize;
    ptx = "nvrtcGetPTX": Get;
    cubin_size = "nvrtcGetCUBINSize": GetSize;
    cubin = "nvrtcGetCUBIN": Get;
}

/// NVRTC's name for a failure.
pub(super) type Status = String;

impl Api {
    pub(super) fn version(&self) -> Result<(u32, u32), Status> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: it writes two integers.
        self.check(unsafe { (self.version)(&mut major, &mut minor) })?;
        Ok((major.unsigned_abs(), minor.unsigned_abs()))
    }

    pub(super) fn archs(&self) -> Result<Vec<u32>, Status> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        self.check(unsafe { (self.arch_count)(&mut count) })?;
        let mut archs = vec![0_u32; count.unsigned_abs() as usize];
        // SAFETY: it writes `count` integers.
        self.check(unsafe { (self.archs)(archs.as_mut_ptr().cast()) })?;
        Ok(archs)
    }

    /// `headers` holds each one's name and text.
    pub(super) fn create(
        &self,
        name: &CStr,
        source: &CStr,
        headers: &[(CString, CString)],
    ) -> Result<Unit<'_>, Status> {
        let (names, texts): (Vec<_>, Vec<_>) = headers
            .iter()
            .map(|(name, text)| (name.as_ptr(), text.as_ptr()))
            .unzip();
        let (mut handle, count) = (ptr::null_mut(), headers.len() as c_int);
        // SAFETY: both arrays hold `count` strings, and NVRTC copies everything.
        self.check(unsafe {
            (self.create)(
                &mut handle,
                source.as_ptr(),
                name.as_ptr(),
                count,
                texts.as_ptr(),
                names.as_ptr(),
            )
        })?;
        Ok(Unit { api: self, handle })
    }

    fn check(&self, status: c_int) -> Result<(), Status> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        Err(unsafe { CStr::from_ptr((self.error_string)(status)) }
            .to_string_lossy()
            .into_owned())
    }
}

/// An `nvrtcProgram`.
pub(super) struct Unit<'a> {
    api: &'a Api,
    handle: Handle,
}

impl Unit<'_> {
    pub(super) fn compile(
        &mut self,
        instances: &[CString],
        options: &[CString],
    ) -> Result<(), Status> {
        for instance in instances {
            // SAFETY: the program is alive.
            let status = unsafe { (self.api.add_name)(self.handle, instance.as_ptr()) };
            self.api.check(status)?;
        }
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the program is alive, and the array holds that many strings.
        self.api.check(unsafe {
            (self.api.compile)(self.handle, options.len() as c_int, options.as_ptr())
        })
    }

    pub(super) fn symbol(&self, instance: &CStr) -> Result<String, Status> {
        let mut symbol = ptr::null();
        // SAFETY: on success `symbol` is a string that lives as long as the program.
        unsafe {
            self.api.check((self.api.lowered_name)(
                self.handle,
                instance.as_ptr(),
                &mut symbol,
            ))?;
            Ok(CStr::from_ptr(symbol).to_string_lossy().into_owned())
        }
    }

    pub(super) fn log(&self) -> Result<String, Status> {
        Ok(text(&self.output(self.api.log_size, self.api.log)?)
            .trim_end()
            .to_owned())
    }

    pub(super) fn ptx(&self) -> Result<String, Status> {
        Ok(text(&self.output(self.api.ptx_size, self.api.ptx)?))
    }

    pub(super) fn cubin(&self) -> Result<Vec<u8>, Status> {
        self.output(self.api.cubin_size, self.api.cubin)
    }

    fn output(&self, get_size: GetSize, get: Get) -> Result<Vec<u8>, Status> {
        let mut size = 0;
        // SAFETY: the program is alive, and it writes one number.
        let status = unsafe { get_size(self.handle, &mut size) };
        self.api.check(status)?;
        let mut bytes = vec![0_u8; size];
        if size > 0 {
            // SAFETY: it writes `size` bytes.
            let status = unsafe { get(self.handle, bytes.as_mut_ptr().cast()) };
            self.api.check(status)?;
        }
        Ok(bytes)
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes)
        .trim_end_matches('\0')
        .to_owned()
}

impl Drop for Unit<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and is not used again.
        unsafe { (self.api.destroy)(&mut self.handle) };
    }
}
