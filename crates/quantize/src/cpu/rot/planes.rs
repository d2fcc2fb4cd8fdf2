//! Moves a rotated block's codes between their packed planes and a word for each column.

use crate::codec::{Codec, Family, Width};
use crate::reference::rot::LINE;

/// A word for each column, in each of the two planes.
pub(super) type Cells = [[u32; LINE]; 2];

/// Stores the low bytes of each cell, as many as its plane has.
#[cfg_attr(optimized, inline(always))]
pub(super) fn write(width: Width, cells: &Cells, mut codes: &mut [u8]) {
    for (cells, bytes) in cells.iter().zip(width.plane_bytes()) {
        let (plane, rest) = codes.split_at_mut(LINE * bytes);
        if bytes == 4 {
            plane.copy_from_slice(bytemuck::cast_slice(cells));
        } else if bytes == 2 {
            for (pair, &cell) in plane.as_chunks_mut().0.iter_mut().zip(cells) {
                *pair = (cell as u16).to_le_bytes();
            }
        } else if bytes == 1 {
            for (byte, &cell) in plane.iter_mut().zip(cells) {
                *byte = cell as u8;
            }
        }
        codes = rest;
    }
}

/// Leaves alone the cells of a plane that the width lacks.
#[cfg_attr(optimized, inline(always))]
pub(super) fn read(width: Width, mut codes: &[u8], cells: &mut Cells) {
    for (cells, bytes) in cells.iter_mut().zip(width.plane_bytes()) {
        let (plane, rest) = codes.split_at(LINE * bytes);
        if bytes == 4 {
            bytemuck::cast_slice_mut(cells).copy_from_slice(plane);
        } else if bytes == 2 {
            for (cell, &pair) in cells.iter_mut().zip(plane.as_chunks().0) {
                *cell = u16::from_le_bytes(pair).into();
            }
        } else if bytes == 1 {
            for (cell, &byte) in cells.iter_mut().zip(plane) {
                *cell = byte.into();
            }
        }
        codes = rest;
    }
}

/// The bits of a column's last four codes that lie in the first plane.
#[cfg_attr(optimized, inline(always))]
pub(super) fn overlap(width: Width) -> u32 {
    (8 * width.plane_bytes()[0] - 4 * width.bits()) as u32
}

// A width whose planes have any other size would be neither written nor read above.
const _: () = {
    let mut i = 0;
    while i < Codec::ALL.len() {
        if let Family::Rot(width) = Codec::ALL[i].family() {
            let [low, high] = width.plane_bytes();
            assert!(matches!((low, high), (1 | 2 | 4, 0 | 1 | 2 | 4)) && high <= low);
            assert!(low + high == width.bits());
        }
        i += 1;
    }
};
