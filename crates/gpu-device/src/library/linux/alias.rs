//! Giving a loaded library the bare name under which cudarc will ask for it.
//!
//! `dlopen` matches a name against the sonames of loaded objects before it searches, and `dlsym`
//! searches an object's dependencies. So an empty object with the soname `libnccl.so` that depends
//! on `/any/where/libnccl.so.2` stands in for it, with no link on disk or change of environment.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const HEADER_BYTES: u64 = 64;
const SEGMENT_BYTES: u64 = 56;
const SYMBOL_BYTES: u64 = 24;

/// Makes `dlopen(name)` give the functions of `target` for the rest of the process.
pub(super) fn install(name: &str, target: &Path) -> io::Result<()> {
    // The target's own header says which processor and ABI this is.
    let mut identity = [0; HEADER_BYTES as usize];
    File::open(target)?.read_exact(&mut identity)?;

    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"gpu-device-alias".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(&object(
        &identity,
        name.as_bytes(),
        target.as_os_str().as_bytes(),
    ))?;
    // The path has this process's id in place of `self`. A debugger opens the same path, and for it
    // `/proc/self` would lead to its own descriptors.
    let own = std::fs::canonicalize("/proc/self")?.join(format!("fd/{}", file.as_raw_fd()));
    super::dl::open(&own, libc::RTLD_NODELETE).map_err(io::Error::other)?;
    // The dynamic linker remembers the object by that path. The descriptor stays open for good, so
    // that its number is never reused for another file.
    std::mem::forget(file);
    Ok(())
}

/// A 64-bit ELF shared object with a soname, one dependency, and no code or symbols.
fn object(identity: &[u8; HEADER_BYTES as usize], soname: &[u8], needed: &[u8]) -> Vec<u8> {
    const DT_NULL: u64 = 0;
    const DT_NEEDED: u64 = 1;
    const DT_HASH: u64 = 4;
    const DT_STRTAB: u64 = 5;
    const DT_SYMTAB: u64 = 6;
    const DT_STRSZ: u64 = 10;
    const DT_SYMENT: u64 = 11;
    const DT_SONAME: u64 = 14;
    const SEGMENTS: u16 = 3;
    const DYNAMIC_BYTES: u64 = 8 * 16;
    const LARGEST_PAGE: u64 = 1 << 16;
    // One bucket and one chain, both empty.
    let hash = [1u32, 1, 0, 0];

    let strings = [b"\0", soname, b"\0", needed, b"\0"].concat();
    let dynamic_at = HEADER_BYTES + u64::from(SEGMENTS) * SEGMENT_BYTES;
    let symbols_at = dynamic_at + DYNAMIC_BYTES;
    let hash_at = symbols_at + SYMBOL_BYTES;
    let strings_at = hash_at + size_of_val(&hash) as u64;
    let end = strings_at + strings.len() as u64;

    // Magic, class, type, machine and version; entry point and table offsets; flags; table sizes.
    let mut image = identity[..24].to_vec();
    image.extend(bytemuck::bytes_of(&[0, HEADER_BYTES, 0]));
    image.extend(&identity[48..52]);
    image.extend(bytemuck::bytes_of(&[
        HEADER_BYTES as u16,
        SEGMENT_BYTES as u16,
        SEGMENTS,
        0,
        0,
        0,
    ]));
    for (kind, at, size, alignment) in [
        (libc::PT_LOAD, 0, end, LARGEST_PAGE),
        (libc::PT_DYNAMIC, dynamic_at, DYNAMIC_BYTES, 8),
        // Without this the linker would make every stack executable.
        (libc::PT_GNU_STACK, 0, 0, 16),
    ] {
        image.extend(bytemuck::bytes_of(&[kind, libc::PF_R | libc::PF_W]));
        image.extend(bytemuck::bytes_of(&[at, at, at, size, size, alignment]));
    }
    image.extend(bytemuck::bytes_of(&[
        [DT_NEEDED, soname.len() as u64 + 2],
        [DT_SONAME, 1],
        [DT_HASH, hash_at],
        [DT_STRTAB, strings_at],
        [DT_STRSZ, strings.len() as u64],
        [DT_SYMTAB, symbols_at],
        [DT_SYMENT, SYMBOL_BYTES],
        [DT_NULL, 0],
    ]));
    image.extend([0; SYMBOL_BYTES as usize]);
    image.extend(bytemuck::bytes_of(&hash));
    image.extend(strings);
    image
}
