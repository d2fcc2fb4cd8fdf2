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

/// Like C's `strtoul` stored in 32 bits: blanks and a sign may come first, and anything may follow.
fn leading_integer(entry: &str) -> Option<usize> {
    let entry = entry.trim_ascii_start();
    let unsigned = entry.strip_prefix(['+', '-']).unwrap_or(entry);
    let digits = unsigned.split(|c: char| !c.is_ascii_digit()).next()?;
    let magnitude = digits.parse::<u64>().ok()? as u32;
    let value = if entry.starts_with('-') {
        magnitude.wrapping_neg()
    } else {
        magnitude
    };
    Some(value as usize)
}

fn named_by_uuid(entry: &str, gpus: &[Gpu]) -> Vec<usize> {
    if entry.starts_with("GPU-") || entry.starts_with("MIG-") {
        with_uuid_prefix(entry, gpus)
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
    let old_mig_form = prefix
        .strip_prefix("MIG-")
        .filter(|rest| rest.starts_with("GPU-"));
    if let Some((parent, path)) = old_mig_form.and_then(|rest| rest.split_once('/')) {
        let mig = gpu.mig.as_ref()?;
        let is_named = starts_with(&mig.parent_uuid, parent) && mig.path.as_deref() == Some(path);
        return is_named.then_some(&gpu.uuid);
    }
    let parent = gpu.mig.as_ref().map(|mig| mig.parent_uuid.as_str());
    [gpu.uuid.as_str()]
        .into_iter()
        .chain(parent)
        .find(|uuid| starts_with(uuid, prefix))
}

/// Compares as the driver does, by the first 32 digits alone:
/// `GPU-` or `MIG-`, dashes and letter case are ignored.
fn starts_with(uuid: &str, prefix: &str) -> bool {
    let digits = |text: &str| -> Vec<u8> {
        let digits = text.bytes().skip("GPU-".len()).filter(|&byte| byte != b'-');
        digits
            .take(32)
            .map(|byte| byte.to_ascii_lowercase())
            .collect()
    };
    prefix.len() > "GPU-".len() && digits(uuid).starts_with(&digits(prefix))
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
    fn entries_are_read_up_to_the_first_invalid_one() {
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
            ("MIG-01,GPU-03", &[1, 3]),
            ("GPU--0-1,GPU-02 ", &[1]),
            ("GPU-01abcdef000000000000000000000000 and more", &[1]),
            ("4294967297,-0", &[1, 0]),
            ("GPU-ff", &[3, 4]),
            ("MIG-GPU-ff/4/0", &[4]),
        ] {
            assert_eq!(read(value), visible, "{value}");
        }
    }

    #[test]
    fn nothing_is_visible() {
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
    fn a_prefix_of_only_dashes_names_a_sole_card() {
        let sole = &sample_machine()[..1];
        assert_eq!(
            (parse("GPU--", sole, &[]), parse("GPU-", sole, &[])),
            (vec![0], vec![])
        );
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
