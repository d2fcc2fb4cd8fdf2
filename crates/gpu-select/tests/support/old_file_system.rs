//! Stands in for a file system without `RENAME_NOREPLACE`, such as NFS, or OpenZFS before 2.2.

use std::io;
use std::mem::offset_of;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data};

/// Makes each `renameat2` with flags fail in the command with `EINVAL`, as those file systems do.
pub(crate) fn without_rename_flags(command: &mut Command) -> &mut Command {
    let step = |code: u32, k: u32, jt, jf| libc::sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let mut steps = [
        load(offset_of!(seccomp_data, nr)),
        step(BPF_JMP | BPF_JEQ, libc::SYS_renameat2 as u32, 0, 3),
        load(offset_of!(seccomp_data, args) + 4 * size_of::<u64>()),
        step(BPF_JMP | BPF_JEQ, 0, 1, 0),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32, 0, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let install = move || {
        let filter = libc::sock_fprog {
            len: steps.len() as u16,
            filter: steps.as_mut_ptr(),
        };
        // SAFETY: the second call reads `filter` and its steps, which outlive it.
        let installed = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64) == 0
                && libc::prctl(libc::PR_SET_SECCOMP, 2_u64, &raw const filter) == 0
        };
        installed.then_some(()).ok_or_else(io::Error::last_os_error)
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(install) }
}
