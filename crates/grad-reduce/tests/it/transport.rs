//! Ranks that a transport of the caller's joins.

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};

use grad_reduce::{Group, Transport};

use crate::support::cases;
use crate::support::member::on_groups;

/// A channel to each rank, and one from each.
#[derive(Default)]
struct Channels(Vec<Sender<Vec<u8>>>, Vec<Receiver<Vec<u8>>>);

impl Transport for Channels {
    fn exchange(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> io::Result<()> {
        for (peer, bytes) in sends {
            (self.0[*peer].send(bytes.to_vec())).map_err(io::Error::other)?;
        }
        for (peer, bytes) in receives {
            bytes.copy_from_slice(&self.1[*peer].recv().map_err(io::Error::other)?);
        }
        Ok(())
    }
}

fn groups(ranks: usize) -> Vec<Group> {
    let mut ends: Vec<_> = (0..ranks).map(|_| Channels::default()).collect();
    for (from, to) in (0..ranks * ranks).map(|pair| (pair / ranks, pair % ranks)) {
        let (sender, receiver) = channel();
        ends[from].0.push(sender);
        ends[to].1.push(receiver);
    }
    let group = |(rank, end)| Group::over(end, rank, ranks).unwrap();
    ends.into_iter().enumerate().map(group).collect()
}

#[test]
fn every_case_passes_over_channels() {
    for hosts in ["aaa", "abab"] {
        on_groups(hosts, groups, cases::all);
    }
}

#[test]
fn a_rank_that_fails_drops_its_transport_so_the_others_fail_too() {
    let errors = on_groups(
        "aab",
        groups,
        cases::a_short_buffer_on_one_rank_is_an_error_on_all,
    );
    assert!(errors[0].to_string().contains("exchange messages"));
    assert!(errors[2].to_string().contains("has length 49999"));
}
