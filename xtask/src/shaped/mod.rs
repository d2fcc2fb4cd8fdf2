//! `cargo xtask shaped`: ranks on hosts made of network namespaces, joined by links that `tc tbf` slows.

mod network;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::network::{Network, Rate};
use crate::python::Python;
use crate::tools::{Group, Tools};
use crate::{describe, run as execute, workspace};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Each host's rate in each direction, or `loopback`; the command runs once for each
    #[arg(long, value_delimiter = ',', default_value = "100mbit,1gbit,loopback")]
    rate: Vec<Rate>,
    /// The number of ranks, each on a host of its own
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=64))]
    ranks: u8,
    /// The number of ranks on each host instead, such as 4,4 or 3,1
    #[arg(long, value_delimiter = ',', conflicts_with = "ranks", value_parser = clap::value_parser!(u8).range(1..=64))]
    hosts: Vec<u8>,
    /// Start the ranks with Open MPI's mpirun, over TCP
    #[arg(long)]
    mpi: bool,
    /// Run the command where Python can import PyTorch and this checkout's gradwire
    #[arg(long, conflicts_with = "mpi", requires = "command")]
    torch: bool,
    /// What each rank runs, in the workspace's root. It gets SHAPED_MBIT (0 for loopback) and,
    /// without --mpi, the variables that torchrun would set
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Options {
    /// The host of each rank.
    fn places(&self) -> Vec<usize> {
        let counts = match &self.hosts[..] {
            [] => &vec![1; self.ranks.into()],
            counts => counts,
        };
        let on_host = |(host, &ranks): (usize, &u8)| vec![host; ranks.into()];
        counts.iter().enumerate().flat_map(on_host).collect()
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let (mut command, places) = (options.command.clone(), options.places());
    let hosts = places.last().map_or(0, |last| last + 1);
    ensure!(hosts <= 64, "there can be 64 hosts at most, not {hosts}");
    // Without MPI or PyTorch nothing is fetched, so a copy of this program works on any machine.
    let tools = (options.mpi || command.is_empty())
        .then(|| Tools::fetch(&[Group::TEST]))
        .transpose()?;
    if command.is_empty() {
        command.push(workspace::build_with_mpi(&["--bench=link", "--release"])?);
    }
    let python = options.torch.then(Python::build).transpose()?;
    for &rate in &options.rate {
        let network = Network::new(hosts, rate)?;
        let mbit = if let Rate::Mbit(mbit) = rate { mbit } else { 0 };
        let inside = |host| {
            let enter = network.enter(host);
            let mut inside = match (&python, &tools) {
                (Some(python), _) => python.command(&enter[0])?,
                (None, Some(tools)) => tools.command(&enter[0])?,
                (None, None) => Command::new(&enter[0]),
            };
            inside
                .args(&enter[1..])
                .env("SHAPED_MBIT", mbit.to_string());
            Ok(inside)
        };
        if tools.is_some() {
            with_mpirun(inside(0)?, &network, &places, &command)?;
        } else {
            as_torchrun_would(inside, &network, &places, &command)?;
        }
    }
    Ok(())
}

/// Checks the bytes that leave each host, on MPI and on gloo. The ranks fail if they are too many.
pub(crate) fn check_hosts() -> Result<()> {
    let on_mpi = workspace::build_with_mpi(&["--bench=host_bytes"])?;
    let (python, on_gloo) = (Python::build()?, ["python", "scripts/links/host_bytes.py"]);
    // Any user may make namespaces inside a user namespace, where it counts as root.
    let is_root = fs::metadata("/proc/self")?.uid() == 0;
    let enter = if is_root { "env" } else { "unshare" };
    let shaped = |mut command: Command, hosts| {
        command
            .args((!is_root).then_some("--map-root-user"))
            .arg(&*crate::THIS_PROGRAM)
            .args(["shaped", "--rate=10gbit", "--hosts", hosts]);
        command
    };
    for hosts in ["4,4", "2,2,2", "3,1"] {
        execute(shaped(Command::new(enter), hosts).arg("--mpi").arg(&on_mpi))?;
        execute(shaped(python.command(enter)?, hosts).args(on_gloo))?;
    }
    let mut sharded = shaped(python.command(enter)?, "2,2");
    execute(sharded.args(on_gloo).arg("--sharded"))
}

fn with_mpirun(
    mut first: Command,
    network: &Network,
    places: &[usize],
    command: &[OsString],
) -> Result<()> {
    let (interface, _) = network.interface();
    // MPI takes the ranks for neighbours, and would go through shared memory if it were let.
    let flags = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 \
                 --mca btl tcp,self --mca coll ^sm,han --mca btl_tcp_if_include";
    first.arg("mpirun").args(flags.split(' ')).arg(interface);
    if interface != "lo" {
        // The ranks reach mpirun, which is beside rank 0, over the links too.
        first
            .env("PMIX_MCA_ptl_base_if_include", interface)
            .env("PMIX_MCA_ptl_base_remote_connections", "1")
            .env("PRTE_MCA_pmix_remote_connections", "1");
    }
    for (rank, &host) in places.iter().enumerate() {
        first.args((rank > 0).then_some(":")).args(["-n", "1"]);
        first.args(network.enter(host)).args(command);
    }
    execute(&mut first)
}

/// Ends the ranks that are left when one fails.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        for rank in &mut self.0 {
            let _ = rank.kill().and_then(|()| rank.wait());
        }
    }
}

fn as_torchrun_would(
    inside: impl Fn(usize) -> Result<Command>,
    network: &Network,
    places: &[usize],
    command: &[OsString],
) -> Result<()> {
    let ((interface, address), mut started) = (network.interface(), Ranks(Vec::new()));
    for (rank, &host) in places.iter().enumerate() {
        let mut process = inside(host)?;
        let on_host = |places: &[usize]| places.iter().filter(|&&each| each == host).count();
        process.args(command).envs([
            ("RANK", &*rank.to_string()),
            ("LOCAL_RANK", &on_host(&places[..rank]).to_string()),
            ("LOCAL_WORLD_SIZE", &on_host(places).to_string()),
            ("GROUP_RANK", &host.to_string()),
            ("WORLD_SIZE", &places.len().to_string()),
            ("MASTER_ADDR", address),
            ("MASTER_PORT", "29500"),
            ("GLOO_SOCKET_IFNAME", interface),
            ("NCCL_SOCKET_IFNAME", interface),
            // NCCL lets ranks share a GPU, and keeps to the links, if it takes them for different hosts.
            ("NCCL_HOSTID", &format!("rank{rank}")),
            ("NCCL_IB_DISABLE", "1"),
        ]);
        let child = process
            .spawn()
            .with_context(|| format!("cannot start {}", describe(&process)));
        started.0.push(child?);
    }
    loop {
        let mut running = false;
        for (rank, child) in started.0.iter_mut().enumerate() {
            match child.try_wait()? {
                Some(status) => ensure!(status.success(), "rank {rank} failed ({status})"),
                None => running = true,
            }
        }
        if !running {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}
