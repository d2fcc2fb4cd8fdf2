//! Interleaves the chunks' phases, so that coding and the transfers of both levels overlap.

use std::collections::VecDeque;

use super::chunk::Phase;
use super::{Among, Exchange, Step, Transfer};

/// Time passes in ticks. Chunk `c` does phase `p` at tick `c + p * depth`, and the transfers of one
/// tick form one exchange, which is finished `depth` ticks later.
///
/// A rank thus waits only for messages that its peers started at an earlier tick, and the ranks
/// cannot deadlock, even on an engine that runs one exchange at a time.
pub(super) fn interleave(chunks: Vec<Vec<Phase>>, depth: usize, call: u8) -> Vec<Step> {
    let phases = chunks.first().map_or(0, Vec::len);
    let mut chunks: Vec<_> = chunks.into_iter().map(Vec::into_iter).collect();
    let (mut steps, mut due) = (Vec::new(), VecDeque::new());
    for tick in 0..chunks.len() + phases * depth {
        if due.pop_front_if(|due| *due == tick).is_some() {
            steps.push(Step::Finish);
        }
        let mut transfers = Vec::new();
        // The oldest chunk goes first, so that the newest can take over its scratch.
        for delay in (0..phases).rev().map(|phase| phase * depth) {
            let chunk = tick
                .checked_sub(delay)
                .and_then(|index| chunks.get_mut(index));
            if let Some(phase) = chunk.and_then(Iterator::next) {
                steps.extend(phase.codings.into_iter().map(Step::Code));
                transfers.extend(phase.transfers);
            }
        }
        if !transfers.is_empty() {
            // The link between hosts is the slowest, so its transfers start first.
            transfers.sort_by_key(|transfer: &Transfer| transfer.among != Among::Hosts);
            steps.push(Step::Start(Exchange { transfers, call }));
            due.push_back(tick + depth);
        }
    }
    steps
}
