//! Hashes everything that a compilation depends on.
//!
//! NVRTC does not report the files that it read, so its search for headers is repeated here. Where
//! that is in doubt, more is hashed: a needless miss costs time, and a stale hit runs wrong code.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;
use xxhash_rust::xxh3::Xxh3Default;

use super::directives::{Include, header_name, includes, names_in_macros};
use crate::Program;

/// Changes with the layout of an entry, or with what is hashed.
const FORMAT: &str = "ptx-jit cache 1";
/// A program with a computed include is not cached if its folders hold more files than this.
const MAX_LISTED_FILES: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(pub(super) u128);

impl Key {
    /// `None` if the result depends on something that cannot be hashed.
    pub(crate) fn new(compiler: &str, program: &Program, options: &[OsString]) -> Option<Self> {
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
        let mut search = Search::new(program, &options, false);
        if search.run(&options) {
            search = Search::new(program, &options, true);
            search.run(&options);
            search.list_folders()?;
        }
        let mut digest = search.digest;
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
    include_paths: Vec<PathBuf>,
    searches_beside: bool,
    /// Set once a computed include is known of: then macros may name headers too.
    follows_macros: bool,
    digest: Digest,
    /// The text and the folder of each file that is yet to be read.
    pending: Vec<(Vec<u8>, PathBuf)>,
    sought: HashSet<(Option<PathBuf>, String)>,
    seen_in_memory: HashSet<&'a str>,
    seen_files: HashSet<(PathBuf, OsString)>,
    /// The folders of the files that have a computed include.
    computing_folders: Vec<PathBuf>,
}

impl<'a> Search<'a> {
    fn new(program: &'a Program, options: &[&str], follows_macros: bool) -> Self {
        Self {
            program,
            include_paths: values(options, ["--include-path", "-I"])
                .map(PathBuf::from)
                .collect(),
            searches_beside: !options
                .iter()
                .any(|option| option.ends_with("-no-source-include")),
            follows_macros,
            digest: Digest(Xxh3Default::new()),
            pending: vec![(program.text().into(), folder(program.name.as_ref()))],
            sought: HashSet::new(),
            seen_in_memory: HashSet::new(),
            seen_files: HashSet::new(),
            computing_folders: Vec::new(),
        }
    }

    /// Hashes the source and all that it includes, and tells whether any include was computed.
    fn run(&mut self, options: &[&str]) -> bool {
        let home = folder(self.program.name.as_ref());
        for name in values(options, ["--pre-include", "-include"]) {
            self.follow(Include::Quoted(name.as_bytes()), &home);
            self.file(name.as_ref());
        }
        if self.follows_macros {
            let definitions =
                values(options, ["--define-macro", "-D"]).filter_map(|text| text.split_once('='));
            for include in definitions.filter_map(|(_, value)| header_name(value.as_bytes())) {
                self.follow(include, &home);
            }
        }
        while let Some((text, folder)) = self.pending.pop() {
            self.digest.add(&text);
            includes(&text).for_each(|include| self.follow(include, &folder));
            if self.follows_macros {
                names_in_macros(&text).for_each(|include| self.follow(include, &folder));
            }
        }
        !self.computing_folders.is_empty()
    }

    fn follow(&mut self, include: Include<'_>, folder: &Path) {
        let (name, beside) = match include {
            Include::Quoted(name) => (name, self.searches_beside.then(|| folder.to_owned())),
            Include::Angled(name) => (name, None),
            Include::Computed => return self.computing_folders.push(folder.to_owned()),
        };
        let name = String::from_utf8_lossy(name).into_owned();
        if !self.sought.insert((beside.clone(), name.clone())) {
            return;
        }
        // A header in memory may also answer to another path with the same last part.
        for (known, text) in &self.program.headers {
            if Path::new(known).file_name() == Path::new(&name).file_name()
                && self.seen_in_memory.insert(known)
            {
                self.digest.add(known.as_bytes());
                self.pending
                    .push((text.clone().into(), self::folder(known.as_ref())));
            }
        }
        if !self.program.headers.contains_key(&name) {
            let absolute = Path::new(&name).is_absolute().then(PathBuf::new);
            let folders = absolute.iter().chain(&beside).chain(&self.include_paths);
            if let Some(path) = folders
                .map(|folder| folder.join(&name))
                .find(|path| path.is_file())
            {
                self.file(&path);
            }
        }
    }

    fn file(&mut self, path: &Path) {
        self.digest.add(path.as_os_str().as_encoded_bytes());
        // Headers that include each other through `..` have ever longer paths.
        if let (true, Ok(place), Some(name)) = (
            path.is_file(),
            folder(path).canonicalize(),
            path.file_name(),
        ) && self.seen_files.insert((place, name.to_owned()))
            && let Ok(text) = std::fs::read(path)
        {
            self.pending.push((text, folder(path)));
        }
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
                let file = entry.metadata().ok()?;
                self.digest.add(
                    format!(
                        "{:?} {} {:?}",
                        entry.path(),
                        file.len(),
                        file.modified().ok()?
                    )
                    .as_bytes(),
                );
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
