//! Names the locks of a card. Every version of this crate must agree on these names and bytes.

use super::range::Range;
use crate::lock::SHARE_SLOTS;

/// One lock on a card: a file of the lock folder, and a byte of the folder itself.
/// Both are locked together, because a lock on the byte outlasts a deleted file.
#[derive(Debug, Clone, Copy)]
pub(super) struct Seat<'a> {
    pub(super) uuid: &'a str,
    /// The number of a share. The lock on the whole card has none.
    pub(super) slot: Option<u16>,
}

impl<'a> Seat<'a> {
    pub(super) fn card(uuid: &'a str) -> Self {
        Self { uuid, slot: None }
    }

    pub(super) fn shares(uuid: &'a str) -> impl Iterator<Item = Self> {
        (0..SHARE_SLOTS).map(move |slot| Self {
            uuid,
            slot: Some(slot),
        })
    }

    pub(super) fn file_name(self) -> String {
        // Drivers before R470 put slashes in a MIG instance's UUID.
        let card = self.uuid.replace('/', "_");
        match self.slot {
            Some(slot) => format!("{card}.share-{slot}.lock"),
            None => format!("{card}.lock"),
        }
    }

    pub(super) fn byte(self) -> Range {
        Range::bytes(self.offset(), 1)
    }

    /// The bytes of this share and of all later ones.
    pub(super) fn bytes_onwards(self) -> Range {
        Range::bytes(self.offset(), (SHARE_SLOTS - self.slot.unwrap_or(0)).into())
    }

    /// The byte of the folder that this seat locks. A card's byte is at its UUID's FNV-1a hash
    /// divided by 4, and the bytes of its shares follow.
    fn offset(self) -> libc::off_t {
        let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let card = (self.uuid.bytes().fold(0xcbf2_9ce4_8422_2325, step) >> 2) as libc::off_t;
        card + self.slot.map_or(0, |slot| 1 + libc::off_t::from(slot))
    }
}
