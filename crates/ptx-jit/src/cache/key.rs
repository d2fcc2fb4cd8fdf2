//! Hashes everything that a compilation depends on.
//!
//! NVRTC does not report the files that it read, so its search for headers is repeated here. Where
//! that is in doubt, more is hashed: a needless miss costs time, and a stale hit runs wrong code.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use walkdir::WalkDir;
use xxhash_rust::xxh3::Xxh3Default;

use super::directives::{Include, header_name, leads_outside};
use super::scan::{Scan, Scans};
use super::system::{FileId, id, stamp};
use crate::Program;

/// Changes with the layout of an entry, or with what is hashed.
const FORMAT: &str = "ptx-jit cache 1";
/// A program with a computed include is not cached if its folders hold more files than this.
const MAX_LISTED_FILES: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(pub(super) u128);

impl Key {
    /// `None` if the result depends on something that cannot be hashed.
    pub(crate) fn new(
        compiler: &str,
        program: &Program,
        options: &[OsString],
        scans: &Scans,
    ) -> Option<Self> {
        let options: Vec<&str> = options
            .iter()
            .map(|option| option.to_str())
            .collect::<Option<_>>()?;
        // A precompiled header is an input of its own, or an output that a hit would not write.
        let is_pch = |option: &&str| {
            option
                .split('=')
                .next()
                .is_some_and(|flag| flag.contains("-pch") && !flag.starts_with("-I"))
        };
        if options.iter().any(is_pch) {
            return None;
        }
        let mut digest = Search::new(program, &options, scans).run(&options)?;
        let counts = format!("{} {}", options.len(), program.instances.len());
        let instances = program.instances.iter().map(String::as_str);
        for field in [FORMAT, compiler, &program.name, &counts]
            .into_iter()
            .chain(options)
            .chain(instances)
        {
            digest.add(field.as_bytes());
        }
        Some(Self(digest.0.digest128()))
    }
}

struct Digest(Xxh3Default);

impl Digest {
    fn add(&mut self, field: &[u8]) {
        self.0.update(&(field.len() as u64).to_le_bytes());
        self.0.update(field);
    }
}

struct Search<'a> {
    program: &'a Program,
    scans: &'a Scans,
    include_paths: Vec<PathBuf>,
    searches_beside: bool,
    digest: Digest,
    /// The source and each header found so far, with its folder.
    files: Vec<(Arc<Scan>, PathBuf)>,
    sought: HashSet<(Option<PathBuf>, String)>,
    seen_in_memory: HashSet<&'a str>,
    /// A file with its folder: one that is linked into two folders may include different files.
    seen_on_disk: HashSet<(FileId, Option<FileId>)>,
    /// The folders of the files that have a computed include.
    computing_folders: Vec<PathBuf>,
}

impl<'a> Search<'a> {
    fn new(program: &'a Program, options: &[&str], scans: &'a Scans) -> Self {
        Self {
            program,
            scans,
            include_paths: values(options, ["--include-path", "-I"])
                .map(PathBuf::from)
                .collect(),
            searches_beside: !options
                .iter()
                .any(|option| option.ends_with("-no-source-include")),
            digest: Digest(Xxh3Default::new()),
            files: vec![(
                Scan::of(program.text().as_bytes()),
                folder(program.name.as_ref()),
            )],
            sought: HashSet::new(),
            seen_in_memory: HashSet::new(),
            seen_on_disk: HashSet::new(),
            computing_folders: Vec::new(),
        }
    }

    /// Hashes the source and all that it includes.
    fn run(mut self, options: &[&str]) -> Option<Digest> {
        let home = folder(self.program.name.as_ref());
        for name in values(options, ["--pre-include", "-include"]) {
            self.follow(&Include::Quoted(name.into()), &home);
            self.visit(name.as_ref());
        }
        self.follow_all(false);
        if !self.computing_folders.is_empty() {
            let definitions =
                values(options, ["--define-macro", "-D"]).filter_map(|text| text.split_once('='));
            let definitions = Vec::from_iter(definitions.map(|(_, value)| value.as_bytes()));
            for include in definitions.iter().filter_map(|value| header_name(value)) {
                self.follow(&include, &home);
            }
            self.follow_all(true);
            if definitions.into_iter().any(leads_outside)
                || self.files.iter().any(|(scan, _)| scan.leads_outside)
            {
                return None;
            }
            self.list_folders()?;
        }
        for (scan, _) in &self.files {
            self.digest.add(&scan.hash.to_le_bytes());
        }
        Some(self.digest)
    }

    fn follow_all(&mut self, with_macros: bool) {
        let mut next = 0;
        while let Some((scan, folder)) = self.files.get(next).cloned() {
            let macros = scan.names_in_macros.iter().filter(|_| with_macros);
            scan.includes
                .iter()
                .chain(macros)
                .for_each(|include| self.follow(include, &folder));
            next += 1;
        }
    }

    fn follow(&mut self, include: &Include, folder: &Path) {
        let (name, beside) = match include {
            Include::Quoted(name) => (name, self.searches_beside.then(|| folder.to_owned())),
            Include::Angled(name) => (name, None),
            Include::Computed => return self.computing_folders.push(folder.to_owned()),
        };
        if !self.sought.insert((beside.clone(), name.clone())) {
            return;
        }
        // An include may reach a header in memory by another spelling of its path. So every header
        // in memory with the same file name is hashed.
        for (known, text) in &self.program.headers {
            if Path::new(known).file_name() == Path::new(name).file_name()
                && self.seen_in_memory.insert(known)
            {
                self.digest.add(known.as_bytes());
                self.files
                    .push((Scan::of(text.as_bytes()), self::folder(known.as_ref())));
            }
        }
        if !self.program.headers.contains_key(name) {
            let absolute = Path::new(name).is_absolute().then(PathBuf::new);
            let folders = absolute.iter().chain(&beside).chain(&self.include_paths);
            let paths: Vec<_> = folders.map(|folder| folder.join(name)).collect();
            paths.iter().find(|path| self.visit(path));
        }
    }

    /// Adds the file, unless it is known, and tells whether there is one.
    fn visit(&mut self, path: &Path) -> bool {
        let Some(file) = id(path).filter(|_| path.is_file()) else {
            return false;
        };
        self.digest.add(path.as_os_str().as_encoded_bytes());
        let folder = folder(path);
        if self
            .seen_on_disk
            .insert((FileId::clone(&file), id(&folder)))
        {
            let Some(scan) = self.scans.read(path, file) else {
                return false;
            };
            self.files.push((scan, folder));
        }
        true
    }

    /// A computed include may be any header in reach, so this hashes the size and date of each.
    fn list_folders(&mut self) -> Option<()> {
        for (name, text) in &self.program.headers {
            self.digest.add(name.as_bytes());
            self.digest.add(text.as_bytes());
        }
        let mut folders = [self.include_paths.as_slice(), &self.computing_folders].concat();
        folders.sort();
        folders.dedup_by(|inner, outer| {
            inner.starts_with(outer) && !inner.iter().any(|part| part == "..")
        });
        let walk = |folder| WalkDir::new(folder).follow_links(true).sort_by_file_name();
        for (count, entry) in folders.iter().flat_map(walk).flatten().enumerate() {
            if count == MAX_LISTED_FILES {
                return None;
            }
            let is_ours = || super::is_cache_file(entry.path());
            if entry.file_type().is_file() && !is_ours() {
                let stamp = stamp(entry.path())?;
                self.digest
                    .add(format!("{:?} {stamp:?}", entry.path()).as_bytes());
            }
        }
        Some(())
    }
}

fn folder(file: &Path) -> PathBuf {
    file.parent()
        .filter(|parent| *parent != Path::new(""))
        .unwrap_or(Path::new("."))
        .to_owned()
}

/// The values of an option that is written `-Ix`, `-I=x`, `-I x` or as two words.
fn values<'a>(options: &'a [&str], names: [&'a str; 2]) -> impl Iterator<Item = &'a str> {
    options
        .iter()
        .enumerate()
        .filter_map(move |(index, option)| {
            let rest = names
                .iter()
                .find_map(|name| option.trim_start().strip_prefix(name))?;
            match rest.trim_start_matches(['=', ' ']) {
                "" => options.get(index + 1).copied(),
                value => Some(value),
            }
        })
}
