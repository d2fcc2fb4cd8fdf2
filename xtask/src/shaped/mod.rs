//! `cargo xtask shaped`: ranks in network namespaces, joined by links that `tc tbf` slows.

mod network;

use std::ffi::OsString;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::network::{Network, Rate};
use crate::python::Python;
use crate::tools::{Group, Tools};
use crate::{describe, output, run as execute};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Each rank's rate in each direction, or `loopback`; the command runs once for each
    #[arg(long, value_delimiter = ',', default_value = "100mbit,1gbit,loopback")]
    rate: Vec<Rate>,
    /// The number of ranks
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=64))]
    ranks: u8,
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

pub(crate) fn run(options: &Options) -> Result<()> {
    let tools = Tools::fetch(&[Group::TEST])?;
    let (command, mpi) = match &options.command[..] {
        [] => (vec![build_benchmark(&tools)?], true),
        command => (command.to_vec(), options.mpi),
    };
    let python = options.torch.then(Python::build).transpose()?;
    for &rate in &options.rate {
        let network = Network::new(options.ranks, rate)?;
        let mbit = if let Rate::Mbit(mbit) = rate { mbit } else { 0 };
        let inside = |rank| {
            let enter = network.enter(rank);
            let mut inside = match &python {
                Some(python) => python.command(&enter[0])?,
                None => tools.command(&enter[0])?,
            };
            inside
                .args(&enter[1..])
                .env("SHAPED_MBIT", mbit.to_string());
            Ok(inside)
        };
        if mpi {
            with_mpirun(inside(0)?, &network, options.ranks, &command)?;
        } else {
            as_torchrun_would(inside, &network, options.ranks, &command)?;
        }
    }
    Ok(())
}

fn build_benchmark(tools: &Tools) -> Result<OsString> {
    let args = "bench --no-run --package=grad-reduce --features=mpi --bench=link";
    let format = "--message-format=json-render-diagnostics";
    let messages = output(tools.command("cargo")?.args(args.split(' ')).arg(format))?;
    let executable = messages.lines().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(OsString::from)
    });
    executable.context("Cargo built no benchmark")
}

fn with_mpirun(
    mut first: Command,
    network: &Network,
    ranks: u8,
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
    for rank in 0..ranks {
        first.args((rank > 0).then_some(":")).args(["-n", "1"]);
        first.args(network.enter(rank)).args(command);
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
    inside: impl Fn(u8) -> Result<Command>,
    network: &Network,
    ranks: u8,
    command: &[OsString],
) -> Result<()> {
    let ((interface, address), mut started) = (network.interface(), Ranks(Vec::new()));
    for rank in 0..ranks {
        let mut process = inside(rank)?;
        process.args(command).envs([
            ("RANK", &*rank.to_string()),
            ("LOCAL_RANK", &rank.to_string()),
            ("WORLD_SIZE", &ranks.to_string()),
            ("MASTER_ADDR", address),
            ("MASTER_PORT", "29500"),
            ("GLOO_SOCKET_IFNAME", interface),
            ("NCCL_SOCKET_IFNAME", interface),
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
