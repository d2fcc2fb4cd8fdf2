//! What a pipeline asks of the device that it runs on.

use std::fmt::Debug;

use super::{Feedback, Input, Output, Started};
use crate::{Decode, Element, Encode, Wide};

/// Where a [`Pipeline`](super::Pipeline) runs: [`Gpu`](crate::Gpu) or [`Cpu`](crate::Cpu).
pub trait Backend: sealed::Engine {}

impl Backend for crate::Cpu {}
impl Backend for crate::Gpu {}

pub(super) mod sealed {
    use super::*;

    /// Starts calls whose lengths and types have been checked.
    pub trait Engine: Clone + Debug + Sized + 'static {
        type Queue: Clone + Debug + Send + Sync;
        /// A buffer, lent to be read.
        type Ref<'a, T: 'static>;
        /// A buffer, lent to be written.
        type Mut<'a, T: 'static>;

        fn start_encode<T, V, R, P>(
            queue: &Self::Queue,
            how: Encode<'_>,
            buffers: (V, R, P),
        ) -> Started<(V, R, P)>
        where
            T: Element,
            V: Input<Self, T>,
            R: Feedback<Self, T::Wide>,
            P: Output<Self, u8>;

        fn start_decode<T, P, V>(
            queue: &Self::Queue,
            how: Decode<'_>,
            buffers: (P, V),
        ) -> Started<(P, V)>
        where
            T: Element,
            P: Input<Self, u8>,
            V: Output<Self, T>;

        fn start_recode<F, I, R, P>(
            queue: &Self::Queue,
            from: Decode<'_>,
            to: Encode<'_>,
            buffers: (I, R, P),
        ) -> Started<(I, R, P)>
        where
            F: Wide,
            I: Input<Self, u8>,
            R: Feedback<Self, F>,
            P: Output<Self, u8>;
    }
}
