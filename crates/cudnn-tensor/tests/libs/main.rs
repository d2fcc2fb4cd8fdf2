//! Descriptors against the real cuDNN, with no GPU.

mod agreement;
#[cfg(target_os = "linux")]
mod linked;

use cudnn_tensor::{BackendDescriptor, BackendOptions, Descriptor, Error, Layout};

#[test]
#[ignore = "needs cuDNN"]
fn descriptors_change_their_batch_at_every_rank() {
    for rank in 4..=8 {
        let layout = Layout::column_major_packed(&vec![2; rank - 1]).unwrap();
        let mut classic = Descriptor::<f32>::new(&layout).unwrap();
        let mut backend = BackendDescriptor::<f32>::new(&layout, 7).unwrap();
        let raw = classic.as_raw();
        classic.set_batch(9).unwrap();
        backend.set_batch(9).unwrap();
        assert_eq!(
            [classic.layout(), backend.layout()],
            [layout.with_batch(9), layout.with_batch(9)]
        );
        assert_eq!((classic.as_raw(), backend.id()), (raw, 7));
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn only_the_backend_descriptor_spans_2_to_the_31() {
    let half = Layout::nchw([1, 1 << 10, 1 << 10, 1 << 10]).unwrap();
    let mut classic = Descriptor::<f32>::new(&half).unwrap();
    assert!(matches!(
        classic.set_batch(2),
        Err(Error::TooLargeForClassic { .. })
    ));
    assert_eq!(classic.set_batch(0), Err(Error::EmptyBatch));
    assert_eq!(classic.layout(), Ok(half));

    let mut backend = BackendDescriptor::<f32>::new(&half, 1).unwrap();
    backend.set_batch(2).unwrap();
    assert_eq!(backend.size_in_bytes(), Ok(4 << 31));
}

#[test]
#[ignore = "needs cuDNN"]
fn a_refusal_carries_cudnns_explanation() {
    let layout = Layout::nchw([1, 2, 3, 4]).unwrap();
    let options = BackendOptions::new(1).virtual_tensor(true);
    BackendDescriptor::<f64>::with_options(&layout, options).unwrap();
    let text = BackendDescriptor::<f64>::with_options(&layout, options.alignment(4))
        .unwrap_err()
        .to_string();
    assert!(
        text.contains("CUDNN_STATUS_BAD_PARAM") && text.contains("alignment (4)"),
        "{text}"
    );
}

#[cfg(target_env = "gnu")]
#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs cuDNN"]
fn setting_and_dropping_leak_nothing() {
    const ROUNDS: usize = 2000;
    let layout = Layout::nchw([1, 2, 3, 4]).unwrap();
    let heap_growth = |round: &dyn Fn()| {
        // SAFETY: the call only reads the allocator's counters.
        let heap = || unsafe { libc::mallinfo2() }.uordblks;
        round();
        // Other tests share the heap, but only a leak grows it in every attempt.
        let attempt = |_| {
            let before = heap();
            (0..ROUNDS).for_each(|_| round());
            heap().saturating_sub(before)
        };
        (0..20).map(attempt).min().unwrap()
    };
    let growth = heap_growth(&|| {
        Descriptor::<f32>::new(&layout)
            .unwrap()
            .set_batch(2)
            .unwrap();
        BackendDescriptor::<f32>::new(&layout, 1)
            .unwrap()
            .set_batch(2)
            .unwrap();
        BackendDescriptor::<f32>::with_options(&layout, BackendOptions::new(1).alignment(0))
            .unwrap_err();
    });
    assert!(growth < ROUNDS, "{growth} bytes");
}
