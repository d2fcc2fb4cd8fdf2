//! Many ranks.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use grad_reduce::Codec;

use crate::support::cases::{gradient, gradients, vector};
use crate::support::data::{error, mean};
use crate::support::member::on_threads;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

/// Counts all that a thread ever allocates, which bounds what it holds at once.
struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promise carries over.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: likewise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A stage adds the codec's error `e`, so two give `2e + e^2` on independent gradients. On equal
/// ones the first stage's share falls with the number of ranks.
#[test]
fn on_64_ranks_the_error_is_what_the_codecs_figures_predict() {
    const LEN: usize = 1 << 16;
    let (independent, equal) = (mean(&gradients(64, 0, LEN)), gradient(0, 1, LEN));
    for (codec, e) in [
        (Codec::Rot1, 0.571),
        (Codec::Rot2, 0.135),
        (Codec::Rot4, 0.0116),
    ] {
        let results = on_threads(64, |member| {
            let mut reducer = member.reducer(&vector(codec, LEN)).unwrap();
            [gradient(member.rank, 0, LEN), equal.clone()].map(|v| reducer.all_reduce(v).unwrap())
        });
        assert!(results.iter().all(|result| *result == results[0]));
        for (result, exact, first) in [
            (&results[0][0], &independent, e),
            (&results[0][1], &equal, e / 64.0),
        ] {
            let (measured, predicted) = (error(result, exact), first + e * (1.0 + first));
            println!("{codec}: measured {measured:.4}, predicted {predicted:.4}");
            assert!((measured / predicted - 1.0).abs() < 0.05);
        }
    }
}

#[test]
fn memory_and_bytes_sent_stay_bounded_as_ranks_are_added() {
    const LEN: usize = 1 << 19;
    const PACKED: usize = LEN / 1024 * 516;
    for ranks in [2, 8, 64] {
        let used = on_threads(ranks, |member| {
            let (values, before) = (vec![0.0_f32; LEN], ALLOCATED.get());
            let mut reducer = member
                .reducer(&vector(Codec::Rot4, LEN).chunk_len(1 << 18))
                .unwrap();
            reducer.all_reduce(values).unwrap();
            (ALLOCATED.get() - before, reducer.bytes_sent())
        });
        let (memory, sent) = used.into_iter().max().unwrap();
        println!("{ranks} ranks: {memory} bytes allocated, {sent} sent");
        assert_eq!(sent as usize, 2 * PACKED * (ranks - 1) / ranks);
        assert!(memory < 5 * PACKED);
    }
}
