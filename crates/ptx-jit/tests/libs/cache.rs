//! The cache's entries, its limit and its failures.

use std::ffi::OsStr;
use std::fs;
#[cfg(unix)]
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use ptx_jit::{Arch, Cache, Compiled, Compiler, Program, Target};
use tempfile::tempdir;

use crate::{CUBIN, PTX, nvrtc, storing};

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

fn compile(compiler: &Compiler, value: u32) -> Compiled {
    let compiled = compiler
        .compile(&Program::new(storing(value)), CUBIN)
        .unwrap();
    assert!(
        compiled.ptx().contains(&format!(" {value};")),
        "{}",
        compiled.ptx()
    );
    compiled
}

#[test]
#[ignore = "needs NVRTC"]
fn a_hit_gives_all_that_the_compiler_gave() {
    let folder = tempdir().unwrap();
    let compiler = nvrtc(12).with_cache(Cache::new(folder.path().join("made/on/demand")));
    let program =
        Program::new("template <int N> __global__ void k() { int unused; }").instance("k<1>");
    let [miss, hit] = [(); 2].map(|()| compiler.compile(&program, CUBIN).unwrap());
    assert_eq!((miss.is_cached(), hit.is_cached()), (false, true));
    assert_eq!(
        (hit.ptx(), hit.cubin(), hit.log()),
        (miss.ptx(), miss.cubin(), miss.log())
    );
    assert!(hit.log().contains("unused"));
    assert_eq!(hit.symbol("k<1>"), Some("_Z1kILi1EEvv"));
}

#[test]
#[ignore = "needs NVRTC"]
fn an_option_a_target_or_the_compiler_changing_is_a_miss() {
    let folder = tempdir().unwrap();
    let base = || Program::new(storing(1));
    let variants = [
        (12, base(), PTX),
        (13, base(), PTX),
        (12, base(), CUBIN),
        (12, base(), Target::Ptx(Arch::sm(90))),
        (12, Program::new(storing(2)), PTX),
        (12, base().option("--use_fast_math"), PTX),
        (12, base().define("A", 1), PTX),
        (12, base().define("A", 2), PTX),
        (12, base().instance("store"), PTX),
        (12, base().named("other.cu"), PTX),
    ];
    for expected in [false, true] {
        for (major, program, target) in &variants {
            let compiled = nvrtc(*major)
                .with_cache(Cache::new(folder.path()))
                .compile(program, *target);
            assert_eq!(
                compiled.unwrap().is_cached(),
                expected,
                "{major} {program:?} {target:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_damaged_entry_is_compiled_again_and_replaced() {
    let folder = tempdir().unwrap();
    let compiler = nvrtc(12).with_cache(Cache::new(folder.path()));
    compile(&compiler, 111);
    let path = entries(folder.path()).remove(0);
    let sound = fs::read(&path).unwrap();
    let mut flipped = sound.clone();
    flipped[sound.len() / 2] ^= 1;
    compile(&compiler, 222);
    let another = fs::read(
        entries(folder.path())
            .iter()
            .find(|other| **other != path)
            .unwrap(),
    )
    .unwrap();

    for damaged in [
        &sound[..sound.len() - 1],
        &sound[..20],
        &[],
        &flipped,
        &another,
    ] {
        fs::write(&path, damaged).unwrap();
        assert!(!compile(&compiler, 111).is_cached());
        assert!(compile(&compiler, 111).is_cached());
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn the_limit_evicts_what_was_used_longest_ago_and_nothing_foreign() {
    let folder = tempdir().unwrap();
    let limited = |bytes| nvrtc(12).with_cache(Cache::new(folder.path()).with_max_bytes(bytes));
    compile(&limited(10), 101);
    assert_eq!(
        entries(folder.path()).len(),
        0,
        "an entry over the limit is not stored"
    );
    compile(&limited(u64::MAX), 101);
    let size = entries(folder.path())[0].metadata().unwrap().len();
    let foreign = folder.path().join("notes.txt");
    fs::write(&foreign, vec![0; 100_000]).unwrap();

    let compiler = limited(size * 5 / 2);
    let hits = [102, 101, 103, 101, 103, 102].map(|value| compile(&compiler, value).is_cached());
    assert_eq!(hits, [false, true, false, true, true, false]);
    assert_eq!(entries(folder.path()).len(), 3);
    assert!(foreign.exists());
}

/// What the processes below run.
#[test]
#[ignore = "needs NVRTC"]
fn compiles_with_the_users_cache() {
    compile(&nvrtc(12).with_cache(Cache::user()), 4321);
}

fn start(variable: &str, value: impl AsRef<OsStr>) -> Child {
    Command::new(std::env::current_exe().unwrap())
        .args([
            "--ignored",
            "--exact",
            "cache::compiles_with_the_users_cache",
        ])
        .env_remove("PTX_JIT_CACHE_DIR")
        .env_remove("XDG_CACHE_HOME")
        .env(variable, value)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

fn finish(child: Child) {
    let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    assert!(output.contains("ok. 1 passed"), "{output}");
}

#[test]
#[ignore = "needs NVRTC"]
fn eight_processes_leave_one_sound_entry() {
    let folder = tempdir().unwrap();
    [(); 8]
        .map(|()| start("PTX_JIT_CACHE_DIR", folder.path()))
        .into_iter()
        .for_each(finish);
    assert_eq!(entries(folder.path()).len(), 1);
    assert!(compile(&nvrtc(12).with_cache(Cache::new(folder.path())), 4321).is_cached());
}

#[test]
#[ignore = "needs NVRTC"]
#[cfg(unix)]
fn a_missing_or_read_only_home_compiles_anyway() {
    let root = tempdir().unwrap();
    let home = |name| root.path().join(name);
    finish(start("HOME", home("missing")));
    assert!(!home("missing").exists());

    fs::create_dir(home("read-only")).unwrap();
    fs::set_permissions(home("read-only"), fs::Permissions::from_mode(0o555)).unwrap();
    finish(start("HOME", home("read-only")));

    // Root ignores permissions, but nobody can make a folder under a file.
    fs::create_dir(home("blocked")).unwrap();
    fs::write(home("blocked/.cache"), "").unwrap();
    finish(start("HOME", home("blocked")));
}

#[test]
#[ignore = "needs NVRTC"]
fn the_users_cache_is_where_the_environment_says() {
    #[cfg(unix)]
    let places = [("HOME", ".cache/ptx-jit"), ("XDG_CACHE_HOME", "ptx-jit")];
    #[cfg(windows)]
    let places = [("LOCALAPPDATA", "ptx-jit")];
    for (variable, inside) in places {
        let folder = tempdir().unwrap();
        finish(start(variable, folder.path()));
        assert_eq!(entries(&folder.path().join(inside)).len(), 1);
    }
}

#[test]
#[ignore = "needs NVRTC"]
#[cfg(unix)]
fn an_entry_is_as_readable_as_the_users_other_files() {
    let folder = tempdir().unwrap();
    compile(&nvrtc(12).with_cache(Cache::new(folder.path())), 1);
    let [entry] = &entries(folder.path())[..] else {
        panic!()
    };
    let plain = folder.path().join("plain");
    fs::write(&plain, "").unwrap();
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode();
    assert_eq!(mode(entry), mode(&plain) & !0o022);
}
