//! What must hold of the readers of untrusted text, for the property tests and the fuzz targets.
//! Each function panics where it does not hold.

use crate::gpu::MigInstance;
use crate::lock::record::{self, CardRecord, Ticket};
use crate::{Gpu, Holder, visible};

/// Checks the reading of `data` as `CUDA_VISIBLE_DEVICES`.
pub fn visible_devices(data: &[u8]) {
    let (value, gpus) = (String::from_utf8_lossy(data), sample_machine());
    let read = |value: &str| visible::parse(value, &gpus, &[2, 0, 1]);
    let seen = read(&value);
    for (at, position) in seen.iter().enumerate() {
        assert!(*position < gpus.len() && !seen[..at].contains(position));
    }
    assert_eq!(
        read(&format!("{value},-1,0")),
        seen,
        "an invalid entry ends the list"
    );
    let uuids: Vec<_> = seen.iter().map(|&position| gpus[position].uuid()).collect();
    assert_eq!(
        read(&uuids.join(",")),
        seen,
        "a child sees the same devices"
    );
}

/// Checks the reading of `data` as a card's record and as a waiter's.
pub fn lock_record(data: &[u8]) {
    let card = record::parse::<CardRecord>(data).map(|card| card.owner);
    let ticket = record::parse::<Ticket>(data).map(|ticket| ticket.owner);
    for owner in card.iter().chain(&ticket) {
        let shown = Holder::from(owner).to_string();
        assert!(
            shown.len() < 2048 && !shown.contains(char::is_control),
            "{shown:?}"
        );
    }
}

/// Three whole cards, and two MIG instances of a fourth.
pub(crate) fn sample_machine() -> Vec<Gpu> {
    let uuid = |kind, n: u32| format!("{kind}-{n:02x}abcdef-0000-0000-0000-000000000000");
    let gpu = |n: u32| Gpu {
        uuid: uuid(if n < 3 { "GPU" } else { "MIG" }, n),
        mig: n.checked_sub(3).map(|slot| MigInstance {
            slot,
            parent_uuid: uuid("GPU", 0xff),
            path: Some(format!("{n}/0")),
        }),
        ..Gpu::UNKNOWN
    };
    (0..5).map(gpu).collect()
}

#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(5),
        failure_persistence: None,
        ..Default::default()
    }
}
