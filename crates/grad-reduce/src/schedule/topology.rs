//! Which ranks share a host.

use std::collections::HashMap;
use std::hash::Hash;
use std::{env, fs};

use crate::Levels;
use crate::seed::{hash, hash_text};

/// Identifies the host that a rank is on. Ranks of one host are taken to have a fast link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Host(pub(super) u64);

impl Host {
    /// The host that `GRADWIRE_HOST` names, or else the one that this process is on.
    ///
    /// A host is known by its name and, on Linux, its kernel's boot id. So two machines with one name
    /// are two hosts, and so are two containers with different names on one machine.
    pub fn current() -> Self {
        match env::var_os("GRADWIRE_HOST").filter(|name| !name.is_empty()) {
            Some(name) => Self::named(&name.to_string_lossy()),
            None => {
                // A wrong guess about hosts changes the traffic and the noise, but not the mean.
                let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
                let name = gethostname::gethostname();
                Self::found(&boot_id.unwrap_or_default(), &name.to_string_lossy())
            }
        }
    }

    /// The host of all ranks that give this name.
    pub fn named(name: &str) -> Self {
        Self(hash_text(name))
    }

    fn found(boot_id: &str, name: &str) -> Self {
        Self(hash([boot_id, name].map(hash_text)))
    }
}

/// The host of each rank of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// For each rank, the number of its host. Hosts are numbered by their lowest ranks.
    host_of: Vec<usize>,
    hosts: usize,
}

impl Topology {
    /// Takes a label for each rank, in the order of ranks. Ranks with equal labels share a host.
    pub fn new<L: Eq + Hash>(labels: impl IntoIterator<Item = L>) -> Self {
        let mut numbers = HashMap::new();
        let number = |label| {
            let next = numbers.len();
            *numbers.entry(label).or_insert(next)
        };
        let host_of = labels.into_iter().map(number).collect();
        let hosts = numbers.len();
        Self { host_of, hosts }
    }

    /// The number of each rank's host. Hosts are numbered in the order of their lowest ranks.
    pub fn hosts_of_ranks(&self) -> &[usize] {
        &self.host_of
    }

    /// The ranks of each host, if they form a grid: all hosts have as many ranks, and the ranks in
    /// each *seat*, such as every host's second rank, ascend from host to host.
    ///
    /// On a grid, every transfer of a schedule with two levels stays inside one host or one seat,
    /// and has at most one message for each peer. An engine can then run it as one collective of a
    /// group of that host or that seat.
    pub fn grid(&self) -> Option<Vec<Vec<usize>>> {
        let mut hosts = vec![Vec::new(); self.hosts];
        for (rank, &host) in self.host_of.iter().enumerate() {
            hosts[host].push(rank);
        }
        is_grid(&hosts).then_some(hosts)
    }

    /// Each rank's relay on the host of `rank`. A rank's relay is the rank that receives its values from
    /// the link, and hands them round the host. On its own host, a rank is its own relay.
    pub fn relays_beside(&self, rank: usize) -> Vec<usize> {
        let teams = Teams::by_host(self, true);
        let relay = |owner| teams.relay(teams.of(rank), owner);
        (0..self.ranks()).map(relay).collect()
    }

    /// The [relay](Self::relays_beside) of `rank` on each host.
    pub fn relays_of(&self, rank: usize) -> Vec<usize> {
        let teams = Teams::by_host(self, true);
        (0..self.hosts)
            .map(|host| teams.relay(host, rank))
            .collect()
    }

    /// The number of teams, each of which sends one packed copy of its sum.
    pub(crate) fn teams(&self, levels: Levels) -> usize {
        Teams::new(self, levels).count()
    }

    pub(crate) fn ranks(&self) -> usize {
        self.host_of.len()
    }
}

fn is_grid(rows: &[Vec<usize>]) -> bool {
    let ascend = |a: &[usize], b: &[usize]| a.iter().zip(b).all(|(a, b)| a < b);
    (rows.windows(2)).all(|pair| pair[0].len() == pair[1].len() && ascend(&pair[0], &pair[1]))
}

/// The ranks, grouped into those that send one packed copy of their sum together.
///
/// With two levels a team is a host. Otherwise each rank is a team of its own.
#[derive(Debug)]
pub(super) struct Teams {
    /// The ranks of each team, in ascending order.
    pub(super) members: Vec<Vec<usize>>,
    /// For each rank, its team and its seat among that team's members.
    seats: Vec<(usize, usize)>,
    /// Whether the teams form a [grid](Topology::grid), as teams of one rank always do.
    pub(super) is_grid: bool,
}

impl Teams {
    pub(super) fn new(topology: &Topology, levels: Levels) -> Self {
        let by_host = match levels {
            Levels::Auto => topology.hosts > 1,
            Levels::Flat => false,
        };
        Self::by_host(topology, by_host)
    }

    fn by_host(topology: &Topology, by_host: bool) -> Self {
        let count = if by_host {
            topology.hosts
        } else {
            topology.ranks()
        };
        let (mut members, mut seats) = (vec![Vec::new(); count], Vec::new());
        for (rank, &host) in topology.host_of.iter().enumerate() {
            let team = if by_host { host } else { rank };
            seats.push((team, members[team].len()));
            members[team].push(rank);
        }
        Self {
            is_grid: is_grid(&members),
            members,
            seats,
        }
    }

    pub(super) fn count(&self) -> usize {
        self.members.len()
    }

    pub(super) fn of(&self, rank: usize) -> usize {
        self.seats[rank].0
    }

    pub(super) fn have_two_levels(&self) -> bool {
        self.count() < self.seats.len()
    }

    /// The number of seats that every team has. Only ranks in those seats own a stripe of an
    /// all-reduce, so that uneven hosts all send the same number of bytes.
    pub(super) fn common_seats(&self) -> usize {
        self.members.iter().map(Vec::len).min().unwrap_or(0)
    }

    /// The ranks in the first `seats` seats: every team's first, then every team's second, and so on.
    pub(super) fn by_seat(&self, seats: usize) -> Vec<usize> {
        let in_seat = |seat| self.members.iter().filter_map(move |team| team.get(seat));
        let most = self.members.iter().map(Vec::len).max().unwrap_or(0);
        (0..seats.min(most)).flat_map(in_seat).copied().collect()
    }

    /// The member of `team` that sums the pieces of `owner` and passes them on. In the owner's own
    /// team, that is the owner.
    pub(super) fn relay(&self, team: usize, owner: usize) -> usize {
        let members = &self.members[team];
        members[self.seats[owner].1 % members.len()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_one_name_on_one_kernel() {
        let found = [("a", "node"), ("b", "node"), ("a", "other"), ("a", "node")];
        let hosts = found.map(|(kernel, name)| Host::found(kernel, name));
        assert_eq!(Topology::new(hosts).hosts_of_ranks(), [0, 1, 2, 0]);
    }
}
