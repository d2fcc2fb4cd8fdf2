//! `gradwire bench`: each codec's speed, as a share of what the device's memory allows.

mod case;
mod cpu;
mod gpu;
mod list;

use anyhow::Result;
use serde_json::{Value, json};

use self::case::{Measured, Operation, Time};
use crate::device::{Backend, DeviceArg};
use crate::terminal;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    device: DeviceArg,
    /// Values in each case, as a power of two [default: 28 on a GPU, 24 on the CPU]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(16..=31))]
    log2_values: Option<u8>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Cases that ran under the same conditions.
struct Section {
    title: String,
    cases: Vec<Measured>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let engine = args.device.open()?;
    let len = |default| 1_usize << args.log2_values.unwrap_or(default);
    let (sections, list) = match &engine.backend {
        Backend::Cpu(cpu) => (cpu::measure(cpu, len(24))?, None),
        Backend::Gpu(gpu) => (gpu::measure(gpu, len(28))?, Some(list::measure(gpu)?)),
    };
    if args.json {
        let sections: Vec<Value> = sections.iter().map(Section::to_json).collect();
        let list = list.map(|list| list.to_json());
        return terminal::print(format_args!(
            "{:#}",
            json!({ "device": engine.to_json(), "sections": sections, "list": list })
        ));
    }
    terminal::print(format_args!(
        "{engine}\nEach cell: milliseconds, and the share of the ceiling."
    ))?;
    for section in &sections {
        terminal::print(format_args!("\n{}\n{}", section.title, section.table()))?;
    }
    list.map_or(Ok(()), |list| terminal::print(format_args!("\n{list}")))
}

impl Section {
    fn table(&self) -> impl std::fmt::Display {
        let [a, b, c, d] = Operation::ALL.map(|operation| operation.name().to_uppercase());
        let rows = self.cases.iter().map(|case| {
            let rows = case.rows.map(|rows| rows.to_string()).unwrap_or_default();
            let cell =
                |time: &Time| format!("{:.3} {:3.0}%", time.milliseconds(), 100.0 * time.share());
            let [a, b, c, d] = std::array::from_fn(|i| cell(&case.times[i]));
            [
                case.codec.to_string(),
                case.element.to_string(),
                rows,
                a,
                b,
                c,
                d,
            ]
        });
        terminal::table(["CODEC", "TYPE", "ROWS", &a, &b, &c, &d], 2, rows)
    }

    fn to_json(&self) -> Value {
        let cases = self.cases.iter().flat_map(|case| {
            Operation::ALL
                .iter()
                .zip(&case.times)
                .map(|(operation, time)| {
                    json!({
                        "codec": case.codec.name(),
                        "type": case.element.name(),
                        "rows": case.rows,
                        "values": case.len,
                        "operation": operation.name(),
                        "milliseconds": time.milliseconds(),
                        "share_of_ceiling": time.share(),
                    })
                })
        });
        json!({ "title": self.title, "cases": cases.collect::<Vec<_>>() })
    }
}
