//! We accept what cuDNN accepts, but for the rules of our own that the README lists.

use cudnn_tensor::{BackendDescriptor, Descriptor, Element, Error, Layout, sys};
use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

/// Whether the classic descriptor takes these values as they are, padded to four axes.
fn cudnn_accepts(dims: &[usize], strides: &[usize]) -> bool {
    let narrow = |values: &[usize]| -> Option<Vec<i32>> {
        let padding = std::iter::repeat_n(Some(1), 4usize.saturating_sub(values.len()));
        values
            .iter()
            .map(|&value| value.try_into().ok())
            .chain(padding)
            .collect()
    };
    let (Some(dims), Some(strides)) = (narrow(dims), narrow(strides)) else {
        return false;
    };
    let scratch = Descriptor::<f32>::new(&Layout::nchw([1; 4]).unwrap()).unwrap();
    // SAFETY: both arrays have the stated length.
    let status = unsafe {
        sys::cudnnSetTensorNdDescriptor(
            scratch.as_raw(),
            f32::DATA_TYPE,
            dims.len() as i32,
            dims.as_ptr(),
            strides.as_ptr(),
        )
    };
    cudnn_tensor::check(status, "set").is_ok()
}

fn reads_back<T: Element>(layout: &Layout) {
    let expected = (Ok(*layout), Ok(layout.size_in_bytes::<T>()));
    let backend = BackendDescriptor::<T>::new(layout, 1).unwrap();
    assert_eq!((backend.layout(), backend.size_in_bytes()), expected);
    match Descriptor::<T>::new(layout) {
        Ok(classic) => assert_eq!((classic.layout(), classic.size_in_bytes()), expected),
        Err(error) => {
            assert!(matches!(error, Error::TooLargeForClassic { .. }), "{error}");
            assert!(
                !cudnn_accepts(layout.dims(), layout.strides()),
                "{layout:?}: {error}"
            );
        }
    }
}

/// Checks one outcome against the axes that it was made from, in cuDNN's order, and names its kind.
fn check(outcome: cudnn_tensor::Result<Layout>, dims: &[usize], strides: &[usize]) -> &'static str {
    let layout = match outcome {
        Ok(layout) => layout,
        Err(Error::TooLarge { .. }) => {
            let wide = |value: &usize| *value as f64;
            let pitch: f64 = dims
                .iter()
                .zip(strides)
                .map(|(size, stride)| wide(size) * wide(stride))
                .sum();
            assert!(pitch.max(dims.iter().map(wide).product()) >= 2f64.powi(60));
            return "our limit";
        }
        Err(error) => {
            assert!(!cudnn_accepts(dims, strides), "{error}");
            return "cuDNN's refusal too";
        }
    };
    assert_eq!(&layout.dims()[..dims.len()], dims);
    for axis in (0..dims.len()).filter(|&axis| dims[axis] > 1) {
        assert_eq!(layout.strides()[axis], strides[axis]);
    }
    for reads_back in [
        reads_back::<f32>,
        reads_back::<f64>,
        reads_back::<f16>,
        reads_back::<bf16>,
    ] {
        reads_back(&layout);
    }
    if layout.check_classic().is_ok() {
        "both descriptors"
    } else {
        "backend only"
    }
}

/// Mostly small, sometimes zero, and sometimes beside a power of two where a narrowing would fail.
fn value(small: usize) -> impl Strategy<Value = usize> {
    let edge = (
        prop::sample::select(&[15, 16, 30, 31, 32, 59, 60, 63][..]),
        0..5usize,
    );
    prop_oneof![1 => Just(0), 10 => Just(1), 30 => 2..small, 3 => edge.prop_map(|(bits, past)| (1 << bits) - 2 + past)]
}

#[test]
#[ignore = "needs cuDNN"]
fn cudnn_agrees_with_every_verdict() {
    let config = Config {
        cases: 10_000,
        failure_persistence: None,
        ..Config::default()
    };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let kinds = std::cell::RefCell::new(std::collections::BTreeMap::<_, u32>::new());
    let axes = prop::collection::vec((value(6), value(300)), 0..=9);
    let outcome = runner.run(&(axes, value(100)), |(axes, batch)| {
        let (dims, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let kind = check(Layout::row_major(&dims, &strides), &dims, &strides);
        *kinds.borrow_mut().entry(kind).or_default() += 1;

        let behind_batch = |values: &[usize]| -> Vec<_> {
            [1].iter().chain(values.iter().rev()).copied().collect()
        };
        let sample = Layout::column_major(&dims, &strides);
        check(
            sample.clone(),
            &behind_batch(&dims),
            &behind_batch(&strides),
        );
        let channels_last = dims.first_chunk().map(|&dims| Layout::ndhwc(dims));
        let packed = [
            Layout::row_major_packed(&dims),
            Layout::column_major_packed(&dims),
        ];
        for layout in packed
            .into_iter()
            .chain(channels_last)
            .chain([sample])
            .flatten()
        {
            check(
                layout.with_batch(batch),
                &[&[batch], &layout.dims()[1..]].concat(),
                layout.strides(),
            );
        }
        Ok(())
    });
    outcome.unwrap();
    let kinds = kinds.into_inner();
    assert!(
        kinds.len() == 4 && kinds.values().all(|&count| count > 200),
        "{kinds:?}"
    );
}
