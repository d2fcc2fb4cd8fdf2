//! A made-up machine: doubles of NVIDIA's libraries and a lock folder, all in a temporary folder.
#![allow(dead_code, reason = "each test and benchmark binary uses a part")]

mod job;
pub(crate) mod old_file_system;

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub(crate) use job::{Job, Outcome};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const GPU_SELECT: &str = env!("CARGO_BIN_EXE_gpu-select");
/// For a figure of a [`Card`] that NVML does not support.
pub(crate) const UNKNOWN: i64 = -1;
pub(crate) const GPU_IS_LOST: i64 = 15;

/// One line of the double's file. The fields are those of `Card` in `double.c`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Card {
    pub(crate) name: &'static str,
    pub(crate) total_gib: i64,
    pub(crate) free_gib: i64,
    pub(crate) bus: Option<i64>,
    pub(crate) load: i64,
    pub(crate) cores: i64,
    pub(crate) major: i64,
    pub(crate) mode: i64,
    pub(crate) processes: i64,
    pub(crate) handle_status: i64,
    pub(crate) query_status: i64,
    /// The parent's index and the slot, for a MIG instance.
    pub(crate) instance_of: Option<(i64, i64)>,
    pub(crate) mig: bool,
    pub(crate) nvlink_island: i64,
    pub(crate) pcie_switch: i64,
    pub(crate) list_grows: bool,
}

pub(crate) const H100: Card = Card {
    name: "NVIDIA H100",
    total_gib: 80,
    free_gib: 80,
    bus: None,
    load: 0,
    cores: 16896,
    major: 9,
    mode: 0,
    processes: 0,
    handle_status: 0,
    query_status: 0,
    instance_of: None,
    mig: false,
    nvlink_island: 0,
    pcie_switch: 0,
    list_grows: false,
};
pub(crate) const BUSY_H100: Card = Card {
    free_gib: 1,
    load: 100,
    processes: 1,
    ..H100
};
pub(crate) const RTX_3090: Card = Card {
    name: "NVIDIA GeForce RTX 3090",
    total_gib: 24,
    free_gib: 24,
    cores: 10496,
    major: 8,
    ..H100
};

/// The UUID of the card in line `n`.
pub(crate) fn uuid(n: usize) -> String {
    format!("GPU-{n:02x}c0ffee-1234-5678-9abc-def012345678")
}

pub(crate) fn mig_uuid(n: usize) -> String {
    uuid(n).replace("GPU", "MIG")
}

/// The value of `CUDA_VISIBLE_DEVICES` for these cards.
pub(crate) fn uuids(cards: impl IntoIterator<Item = usize>) -> String {
    cards.into_iter().map(uuid).collect::<Vec<_>>().join(",")
}

#[derive(Debug)]
pub(crate) struct Machine {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
}

impl Machine {
    pub(crate) fn new(cards: &[Card]) -> Self {
        let machine = Self {
            folder: TempDir::new().unwrap(),
            variables: Vec::new(),
        };
        set_mode(machine.path(), 0o1777);
        machine.set_cards(cards);
        machine.set_process_api(3);
        machine.compile("libcuda.so.1", &[]);
        machine
    }

    /// Builds NVML as a driver whose newest process call has this version, or 0 for none.
    pub(crate) fn set_process_api(&self, version: u8) {
        self.compile(
            "libnvidia-ml.so.1",
            &["-DNVML", &format!("-DPROCESS_API={version}")],
        );
    }

    fn compile(&self, library: &str, defines: &[&str]) {
        let (source, library) = (self.path().join("double.c"), self.path().join(library));
        fs::write(&source, include_str!("double.c")).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-o"])
            .arg(&library)
            .arg(source)
            .args(defines);
        assert!(cc.status().expect("a C compiler").success());
        set_mode(&library, 0o755);
    }

    /// Leaves a file that does not load, so that a real copy further down the path is not found.
    pub(crate) fn remove_nvml(&self) {
        fs::write(self.path().join("libnvidia-ml.so.1"), "").unwrap();
    }

    pub(crate) fn set_cards(&self, cards: &[Card]) {
        write_cards(self.path(), 0, cards);
    }

    /// Puts processes on the cards, each given as its card, its id and the GiB that it uses.
    pub(crate) fn set_tenants(&self, tenants: &[(usize, u32, u64)]) {
        let lines = tenants
            .iter()
            .map(|(card, pid, gib)| format!("{card} {pid} {gib}\n"));
        let draft = self.path().join("tenants.new");
        fs::write(&draft, String::from_iter(lines)).unwrap();
        fs::rename(draft, self.path().join("tenants")).unwrap();
    }

    pub(crate) fn set_variable(&mut self, name: &'static str, value: impl Into<String>) {
        self.variables.push((name, value.into()));
    }

    pub(crate) fn see(&mut self, devices: impl Into<String>) {
        self.set_variable("CUDA_VISIBLE_DEVICES", devices);
    }

    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn locks(&self) -> PathBuf {
        self.path().join("locks")
    }

    pub(crate) fn lock_file(&self, card: usize) -> PathBuf {
        self.locks().join(format!("{}.lock", uuid(card)))
    }

    pub(crate) fn driver_was_started(&self) -> bool {
        self.path().join("driver-started").exists()
    }

    /// `program`, as it would start on this machine.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("USER", "one")
            .env("GPU_SELECT", GPU_SELECT)
            .env("FAKE_MACHINE", self.path())
            .env("LD_LIBRARY_PATH", self.path())
            .env("GPU_SELECT_LOCK_DIR", self.locks())
            .envs(self.variables.clone())
            .current_dir(self.path());
        command
    }

    /// `gpu-select`, with arguments separated by blanks.
    pub(crate) fn gpu_select(&self, arguments: &str) -> Command {
        let mut command = self.command(GPU_SELECT);
        command.args(arguments.split_whitespace());
        command
    }

    pub(crate) fn script(&self, options: &str, script: &str) -> Command {
        let mut command = self.gpu_select(&format!("run {options} -- sh -c"));
        command.arg(script);
        command
    }

    /// Runs a job that prints its devices and ends.
    pub(crate) fn run(&self, options: &str) -> Outcome {
        Outcome::of(&mut self.script(options, "echo $CUDA_VISIBLE_DEVICES"))
    }

    /// The devices that a job with these options gets.
    #[track_caller]
    pub(crate) fn choice(&self, options: &str) -> String {
        self.run(options).success()
    }

    /// Starts a job that prints its devices and lives until it is ended.
    pub(crate) fn start(&self, options: &str) -> Job {
        Job::start(&mut self.script(options, Job::SCRIPT))
    }

    /// Starts a job and waits until it has its GPUs.
    pub(crate) fn hold(&self, options: &str) -> Job {
        let mut job = self.start(options);
        job.line();
        job
    }

    /// Starts a job and waits until it is in the queue.
    pub(crate) fn enqueue(&self, options: &str) -> Job {
        let mut job = self.start(&format!("--wait {options}"));
        assert!(job.message().contains("waiting"));
        job
    }

    pub(crate) fn list(&self, options: &str) -> Value {
        let text = Outcome::of(&mut self.gpu_select(&format!("list --json {options}"))).success();
        serde_json::from_str(&text).unwrap()
    }

    /// One field of every GPU in `list --json`.
    pub(crate) fn column(&self, field: &str) -> Value {
        self.list("")["gpus"]
            .as_array()
            .unwrap()
            .iter()
            .map(|gpu| gpu[field].clone())
            .collect()
    }

    pub(crate) fn table(&self, options: &str) -> String {
        Outcome::of(&mut self.gpu_select(&format!("list {options}"))).success()
    }
}

/// Replaces the cards of the machine in `folder`, and the status with which NVML starts.
pub(crate) fn write_cards(folder: &Path, init_status: u32, cards: &[Card]) {
    let mut text = format!("{init_status} {}\n", cards.len());
    let mib = |gib: i64| (gib << 10).max(UNKNOWN);
    for (n, c) in cards.iter().enumerate() {
        let (parent, slot) = c.instance_of.unwrap_or((UNKNOWN, 0));
        let uuid = if c.instance_of.is_some() {
            mig_uuid(n)
        } else {
            uuid(n)
        };
        #[rustfmt::skip]
        let figures = [
            mib(c.total_gib), mib(c.free_gib), c.bus.unwrap_or(n as i64), c.load, c.cores, c.major,
            c.mode, c.processes, c.handle_status, c.query_status, parent, slot, c.mig.into(),
            c.nvlink_island, c.pcie_switch, c.list_grows.into(),
        ];
        text += &format!(
            "{uuid}|{}|{}\n",
            c.name,
            figures.map(|n| n.to_string()).join(" ")
        );
    }
    let draft = folder.join("cards.new");
    fs::write(&draft, text).unwrap();
    set_mode(&draft, 0o644);
    fs::rename(draft, folder.join("cards")).unwrap();
}

pub(crate) fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Long enough for anything on a loaded machine. It only turns a hang into a failure.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}
