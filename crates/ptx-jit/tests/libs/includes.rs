//! The cache's key follows the headers that NVRTC reads.

use std::fs;
use std::path::PathBuf;

use ptx_jit::{Cache, Program};
use tempfile::{TempDir, tempdir};

use crate::{PTX, nvrtc, storing};

struct Project(TempDir);

impl Project {
    fn new() -> Self {
        Self(tempdir().unwrap())
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    /// A program that stores `VALUE` after these lines, and searches `first`, then `second`.
    fn program(&self, lines: &str) -> Program {
        let program = Program::new(format!("{lines}\n{}", storing("VALUE")));
        program
            .include_path(self.0.path().join("first"))
            .include_path(self.0.path().join("second"))
    }

    /// Checks that the result stores `value`, and tells whether it came from the cache.
    fn hits(&self, program: &Program, value: u32) -> bool {
        let compiler = nvrtc(12).with_cache(Cache::new(self.0.path().join("cache")));
        let compiled = compiler.compile(program, PTX).unwrap();
        assert!(
            compiled.ptx().contains(&format!(" {value};")),
            "not {value}: {program:?}"
        );
        compiled.is_cached()
    }

    /// Checks that `program` is cached until `header` changes, though not in length.
    fn assert_follows(&self, program: &Program, header: &str) {
        for value in [111, 222] {
            self.write(header, &format!("#define VALUE {value}\n"));
            assert_eq!(
                [(); 2].map(|()| self.hits(program, value)),
                [false, true],
                "{program:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_header_changing_is_a_miss_however_it_is_reached() {
    let project = Project::new();
    project.write(
        "first/sub/outer.h",
        "#pragma once\n#include \"../sub/outer.h\"\n#include \"inner.h\"\n",
    );
    project.assert_follows(
        &project.program("#include <sub/outer.h>"),
        "first/sub/inner.h",
    );

    let via_memory = project
        .program("#include \"memory.h\"")
        .header("memory.h", "#include <b.h>");
    project.assert_follows(&via_memory, "second/b.h");

    let absolute = format!("#include \"{}\"", project.write("c.h", "").display());
    project.assert_follows(&project.program(&absolute), "c.h");

    let source = project.write(
        "src/main.cu",
        &format!("#include \"d.h\"\n{}", storing("VALUE")),
    );
    project.assert_follows(&Program::from_file(&source).unwrap(), "src/d.h");

    project.assert_follows(
        &project.program("").option("--pre-include=e.h"),
        "first/e.h",
    );

    let raw_path = format!("-I{}", project.0.path().join("third").display());
    project.assert_follows(
        &project.program("#include <f.h>").option(raw_path),
        "third/f.h",
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn a_header_that_a_macro_names_is_followed() {
    let project = Project::new();
    let outside = format!("\"{}\"", project.write("outside.h", "").display());
    project.assert_follows(
        &project.program("#include NAME").define("NAME", outside),
        "outside.h",
    );
    project.assert_follows(
        &project.program("#define PICK(x) <x.h>\n#include PICK(made)"),
        "second/made.h",
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn a_header_outside_every_folder_whose_name_macros_assemble_is_never_stale() {
    let project = Project::new();
    project.write("first/other.h", "");
    let source = "#define TEXT(x) #x\n#define PICK(x) TEXT(x.h)\n#include PICK(STEM)";
    let program = project.program(source).define("STEM", "../outside");
    for value in [111, 222] {
        project.write("outside.h", &format!("#define VALUE {value}\n"));
        assert!(!project.hits(&program, value));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_header_appearing_is_a_miss() {
    let project = Project::new();
    let program = project.program("#include <a.h>");
    project.assert_follows(&program, "second/a.h");
    project.write("first/a.h", "#define VALUE 333\n");
    assert!(!project.hits(&program, 333));

    let probing = project
        .program("#if __has_include(<b.h>)\n#define VALUE 444\n#else\n#define VALUE 555\n#endif");
    assert!(!project.hits(&probing, 555));
    project.write("first/b.h", "");
    assert!(!project.hits(&probing, 444));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_header_in_memory_changing_is_a_miss() {
    let project = Project::new();
    let program = |value| {
        project
            .program("#include \"a.h\"")
            .header("a.h", format!("#define VALUE {value}"))
    };
    assert_eq!(
        [111, 222, 111].map(|value| project.hits(&program(value), value)),
        [false, false, true]
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn a_header_that_is_not_read_does_not_count() {
    let project = Project::new();
    let program = project.program("#include <a.h>\n// #include <unused.h>");
    project.assert_follows(&program, "first/a.h");
    project.write("first/unused.h", "int x;");
    project.write("second/a.h", "#error hidden by the first");
    project.write("first/a.h", "#define VALUE 222\n");
    assert!(project.hits(&program.header("spare.h", "int y;"), 222));
}

#[test]
#[ignore = "needs NVRTC"]
fn a_remembered_header_changing_is_a_miss_though_its_date_is_set_back() {
    let project = Project::new();
    let header = project.write("first/a.h", "#define VALUE 111\n");
    let date = header.metadata().unwrap().modified().unwrap();
    // A compiler remembers only the headers that have not changed for two seconds.
    std::thread::sleep(std::time::Duration::from_millis(2100));
    let compiler = nvrtc(12).with_cache(Cache::new(project.0.path().join("cache")));
    let compile = || {
        compiler
            .compile(&project.program("#include <a.h>"), PTX)
            .unwrap()
    };
    assert_eq!(
        [compile().is_cached(), compile().is_cached()],
        [false, true]
    );

    project.write("first/a.h", "#define VALUE 222\n");
    fs::File::open(header).unwrap().set_modified(date).unwrap();
    assert!(compile().ptx().contains(" 222;"));
}
