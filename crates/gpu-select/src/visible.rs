//! Reads `CUDA_VISIBLE_DEVICES` as the driver does. The GPU tests compare the two.

use crate::Gpu;

/// Whether the list is one of integers, whose meaning depends on the driver's order of the cards.
pub(crate) fn is_numbered(value: &str) -> bool {
    leading_integer(value).is_some()
}

/// The positions in `gpus` that `value` makes visible, in its order. `numbering` holds the
/// position that each integer stands for.
///
/// The first entry decides between integers and UUIDs. An entry that names no device ends the
/// list, and a device named twice hides them all.
pub(crate) fn parse(value: &str, gpus: &[Gpu], numbering: &[usize]) -> Vec<usize> {
    let numbered = is_numbered(value);
    let mut visible = Vec::new();
    for entry in value.split(',') {
        let named = if numbered {
            Vec::from_iter(leading_integer(entry).and_then(|n| numbering.get(n).copied()))
        } else {
            named_by_uuid(entry, gpus)
        };
        if named.is_empty() {
            break;
        }
        if named.iter().any(|position| visible.contains(position)) {
            return Vec::new();
        }
        visible.extend(named);
    }
    visible
}

/// Like C's `strtoul`, skips blanks and a sign before the digits and ignores what follows them.
fn leading_integer(entry: &str) -> Option<usize> {
    let entry = entry.trim_ascii_start();
    let unsigned = entry.strip_prefix(['+', '-']).unwrap_or(entry);
    let digits = unsigned.split(|c: char| !c.is_ascii_digit()).next()?;
    digits
        .parse()
        .ok()
        .filter(|&n| n == 0 || !entry.starts_with('-'))
}

fn named_by_uuid(entry: &str, gpus: &[Gpu]) -> Vec<usize> {
    if entry.starts_with("GPU-") || entry.starts_with("MIG-") {
        with_uuid_prefix(entry.trim_ascii_end(), gpus)
    } else {
        Vec::new()
    }
}

/// The device whose UUID starts with `prefix`, or all instances of such a card in MIG mode.
/// Nothing if several do.
pub(crate) fn with_uuid_prefix(prefix: &str, gpus: &[Gpu]) -> Vec<usize> {
    let matches: Vec<(usize, &str)> = (gpus.iter().enumerate())
        .filter_map(|(position, gpu)| Some((position, matching_uuid(prefix, gpu)?)))
        .collect();
    if matches.windows(2).any(|pair| pair[0].1 != pair[1].1) {
        return Vec::new();
    }
    matches.into_iter().map(|(position, _)| position).collect()
}

/// The UUID through which `prefix` names `gpu`: its own or its parent's.
fn matching_uuid<'a>(prefix: &str, gpu: &'a Gpu) -> Option<&'a str> {
    let starts = |uuid: &str, prefix: &str| {
        prefix.len() > "GPU-".len()
            && uuid
                .get(..prefix.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    if starts(&gpu.uuid, prefix) {
        return Some(&gpu.uuid);
    }
    let mig = gpu.mig.as_ref()?;
    let names_parent = match prefix
        .strip_prefix("MIG-")
        .and_then(|rest| rest.split_once('/'))
    {
        Some((parent, path)) => {
            starts(&mig.parent_uuid, parent) && mig.path.as_deref() == Some(path)
        }
        None => starts(&mig.parent_uuid, prefix),
    };
    names_parent.then_some(&mig.parent_uuid)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzzing::{self, sample_machine, seeded};

    /// Cards 0 to 2 are whole, and positions 3 and 4 are instances of card 3.
    fn read(value: &str) -> Vec<usize> {
        parse(value, &sample_machine(), &[0, 1, 2])
    }

    #[test]
    fn s3_entries_are_read_up_to_the_first_invalid_one() {
        for (value, visible) in [
            ("2, 0", &[2, 0][..]),
            ("0,2,-1,1", &[0, 2]),
            ("1,7,0", &[1]),
            ("1,,0", &[1]),
            ("1gpu,+02x", &[1, 2]),
            ("0,GPU-01", &[0]),
            ("GPU-01,0", &[1]),
            ("GPU-02ABC,GPU-00", &[2, 0]),
            ("GPU-01,GPU-0,GPU-02", &[1]),
            ("MIG-04", &[4]),
            ("GPU-ff", &[3, 4]),
            ("MIG-GPU-ff/4/0", &[4]),
        ] {
            assert_eq!(read(value), visible, "{value}");
        }
    }

    #[test]
    fn s4_nothing_is_visible() {
        for value in [
            "",
            "-1",
            "0,1,1",
            "none",
            "NoDevFiles",
            "GPU-0",
            "GPU-01,GPU-01a",
            ",0",
        ] {
            assert_eq!(read(value), [0; 0], "{value}");
        }
    }

    #[test]
    fn integers_follow_the_numbering() {
        assert_eq!(parse("0,2", &sample_machine(), &[2, 0, 1]), [2, 1]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_list_gives_distinct_devices(value in r"((GPU-|MIG-|-| )?[0-4af/é]{0,3},?){0,5}") {
            fuzzing::visible_devices(value.as_bytes());
        }

        #[test]
        fn a_written_list_reads_back(
            order in Just(vec![0, 1, 2]).prop_shuffle(),
            count in 1..=3usize,
            length in 6..=40usize,
        ) {
            let (gpus, order) = (sample_machine(), &order[..count]);
            let integers: Vec<_> = order.iter().map(usize::to_string).collect();
            let uuids: Vec<_> = order.iter().map(|&at| &gpus[at].uuid[..length]).collect();
            prop_assert_eq!(read(&integers.join(",")), order);
            prop_assert_eq!(read(&uuids.join(",")), order);
        }
    }
}
