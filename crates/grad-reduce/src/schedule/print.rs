//! A schedule as text, with one line for each step.

use std::fmt::{Display, Formatter, Result};

use super::algorithm::Algorithm;
use super::exchange::Among;
use super::{Coding, Schedule, Step, Transfer};
use crate::coding::{Action, Buffer, Region};

impl Display for Schedule {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let algorithm = match self.algorithm {
            Algorithm::AllReduce => "all-reduce",
            Algorithm::Swap => "all-reduce by a swap",
            Algorithm::ReduceScatter => "reduce-scatter",
            Algorithm::AllGather => "all-gather",
            Algorithm::Broadcast { .. } => "broadcast",
        };
        let levels = if self.has_two_levels {
            "two levels"
        } else {
            "one level"
        };
        writeln!(
            f,
            "{algorithm} on {levels}, with {} bytes of scratch",
            self.scratch_bytes
        )?;
        for residual in self.residuals.iter().filter(|residual| residual.len() > 0) {
            writeln!(
                f,
                "keeps {} for values {:?}",
                residual.buffer, residual.held
            )?;
        }
        for step in &self.steps {
            match step {
                Step::Code(coding) => writeln!(f, "{coding}")?,
                Step::Start(exchange) => {
                    writeln!(f, "start an exchange")?;
                    exchange
                        .transfers
                        .iter()
                        .try_for_each(|transfer| write_transfer(f, transfer))?;
                }
                Step::Finish => writeln!(f, "finish the oldest exchange")?,
            }
        }
        Ok(())
    }
}

impl Display for Coding {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match &self.action {
            Action::Copy(rows) if rows.count == 1 => write!(f, "copy"),
            Action::Copy(rows) => write!(f, "copy {} rows of {} bytes in", rows.count, rows.len),
            Action::Measure(..) => write!(f, "measure the columns of"),
            Action::Merge => write!(f, "merge"),
            Action::Factors(..) => write!(f, "merge and expand"),
            Action::Encode(..) => write!(f, "encode"),
            Action::Decode(_, _, terms) if terms.count == 1 => write!(f, "decode"),
            Action::Decode(_, _, terms) => write!(f, "sum {} in", terms.count),
            Action::Recode(_, _, terms, _) => write!(f, "sum and encode {} in", terms.count),
        }?;
        write!(f, " {} to {}", self.from, self.to)?;
        self.residual
            .iter()
            .try_for_each(|residual| write!(f, " with {residual}"))
    }
}

fn write_transfer(f: &mut Formatter<'_>, transfer: &Transfer) -> Result {
    let among = match transfer.among {
        Among::AllRanks => "among all ranks",
        Among::ThisHost => "inside the host",
        Among::Hosts => "between hosts",
    };
    for message in &transfer.sends {
        writeln!(
            f,
            "  {among}, send {} to rank {}",
            message.region, message.peer
        )?;
    }
    for message in &transfer.receives {
        writeln!(
            f,
            "  {among}, receive {} from rank {}",
            message.region, message.peer
        )?;
    }
    Ok(())
}

impl Display for Region {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{}[{:?}]", self.buffer, self.bytes)
    }
}

impl Display for Buffer {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Input => write!(f, "input"),
            Self::Output => write!(f, "output"),
            Self::SenderResidual => write!(f, "sender's residual"),
            Self::OwnerResidual => write!(f, "owner's residual"),
            Self::Scratch { name, chunk } => write!(f, "{name}#{chunk}"),
        }
    }
}
