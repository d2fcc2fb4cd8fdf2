//! The rotated codecs on vectors, a block at a time.

mod decode;
mod encode;
mod fixed_point;
mod narrow;
mod passes;
mod planes;
mod signs;

pub(super) use decode::DecodeBlock;
pub(super) use encode::EncodeBlock;

use crate::codec::BLOCK;

#[repr(align(64))]
pub(super) struct Block(pub(super) [f32; BLOCK]);
