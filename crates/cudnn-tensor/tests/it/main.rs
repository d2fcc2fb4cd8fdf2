//! Layouts and types, which need no library.

use cudnn_tensor::{Descriptor, Element, Error, Layout};
use half::{bf16, f16};

#[track_caller]
fn assert_layout(layout: cudnn_tensor::Result<Layout>, dims: &[usize], strides: &[usize]) {
    let layout = layout.unwrap();
    assert_eq!((layout.dims(), layout.strides()), (dims, strides));
}

#[test]
fn column_major_is_reversed_behind_a_batch() {
    assert_layout(
        Layout::column_major(&[5, 4, 3], &[1, 5, 20]),
        &[1, 3, 4, 5],
        &[60, 20, 5, 1],
    );
    assert_eq!(
        Layout::column_major_packed(&[5, 4, 3]),
        Layout::nchw([1, 3, 4, 5])
    );
}

#[test]
fn low_ranks_are_padded_to_four() {
    assert_layout(Layout::column_major(&[], &[]), &[1; 4], &[1; 4]);
    assert_layout(
        Layout::column_major(&[7], &[1]),
        &[1, 7, 1, 1],
        &[7, 1, 1, 1],
    );
    assert_layout(
        Layout::column_major(&[5, 4], &[1, 5]),
        &[1, 4, 5, 1],
        &[20, 5, 1, 1],
    );
    assert_layout(Layout::column_major_packed(&[]), &[1; 4], &[1; 4]);
    assert_layout(Layout::row_major(&[], &[]), &[1; 4], &[1; 4]);
    assert_layout(
        Layout::row_major_packed(&[6, 7]),
        &[6, 7, 1, 1],
        &[7, 1, 1, 1],
    );
}

#[test]
fn the_batch_changes_at_every_rank() {
    for rank in 6..=8 {
        let one = Layout::column_major_packed(&vec![2; rank - 1]).unwrap();
        let five = one.with_batch(5).unwrap();
        assert_eq!(
            (five.batch(), &five.dims()[1..], five.strides()),
            (5, &one.dims()[1..], one.strides())
        );
        assert_eq!(five.with_batch(1), Ok(one));
    }
    assert!(matches!(
        Layout::column_major_packed(&[2; 8]),
        Err(Error::TooManyAxes { rank: 9, .. })
    ));
}

#[test]
fn the_batch_stride_covers_a_permuted_padded_or_overlapping_sample() {
    assert_layout(
        Layout::column_major(&[5, 4, 3], &[12, 3, 1]),
        &[1, 3, 4, 5],
        &[60, 1, 3, 12],
    );
    assert_layout(
        Layout::column_major(&[5, 4, 3], &[1, 8, 40]),
        &[1, 3, 4, 5],
        &[120, 40, 8, 1],
    );
    assert_layout(
        Layout::column_major(&[3, 3, 3], &[1, 1, 1]),
        &[1, 3, 3, 3],
        &[7, 1, 1, 1],
    );
}

#[test]
fn strides_of_unit_axes_are_normalised() {
    for ignored in [0, 1, 9, usize::MAX] {
        assert_layout(
            Layout::column_major(&[9, 1], &[1, ignored]),
            &[1, 1, 9, 1],
            &[9, 9, 1, 1],
        );
        assert_eq!(
            Layout::row_major(&[2, 3, 4, 1], &[12, 1, 3, ignored]),
            Layout::nhwc([2, 3, 4, 1])
        );
    }
}

#[test]
fn an_empty_batch_and_a_large_span_are_told_apart() {
    let half = Layout::nchw([1, 1 << 10, 1 << 10, 1 << 10]).unwrap();
    assert_eq!(half.with_batch(0), Err(Error::EmptyBatch));
    assert_eq!(Layout::nhwc([0, 1, 1, 1]), Err(Error::EmptyBatch));
    assert_eq!(
        Descriptor::<f32>::new(&half.with_batch(2).unwrap())
            .unwrap_err()
            .to_string(),
        "the tensor's span is 2147483648 elements, but the classic descriptor takes less than \
         2^31; use a smaller batch or a `BackendDescriptor`"
    );
    Layout::row_major_packed(&[(1 << 31) - 1])
        .unwrap()
        .check_classic()
        .unwrap();
}

#[test]
fn named_formats_have_their_strides() {
    assert_layout(Layout::nhwc([2, 3, 4, 5]), &[2, 3, 4, 5], &[60, 1, 15, 3]);
    assert_layout(Layout::nhwc([2, 1, 4, 5]), &[2, 1, 4, 5], &[20, 1, 5, 1]);
    assert_layout(
        Layout::ncdhw([2, 3, 4, 5, 6]),
        &[2, 3, 4, 5, 6],
        &[360, 120, 30, 6, 1],
    );
    assert_layout(
        Layout::ndhwc([2, 3, 4, 5, 6]),
        &[2, 3, 4, 5, 6],
        &[360, 1, 90, 18, 3],
    );
}

#[test]
fn the_length_leaves_out_the_gaps_that_the_span_counts() {
    let padded = Layout::row_major(&[2, 3], &[8, 1]).unwrap();
    assert_eq!((padded.len(), padded.span()), (6, 11));
}

#[test]
fn refusals_name_the_callers_axis() {
    assert!(matches!(
        Layout::column_major(&[0, 2], &[1, 1]),
        Err(Error::EmptyAxis { axis: 0, .. })
    ));
    assert!(matches!(
        Layout::column_major(&[2, 3], &[1, 0]),
        Err(Error::ZeroStride {
            axis: 1,
            size: 3,
            ..
        })
    ));
    assert!(matches!(
        Layout::row_major(&[2, 3], &[1]),
        Err(Error::StrideCount { .. })
    ));
}

#[test]
fn overflow_is_refused() {
    for layout in [
        Layout::nchw([1 << 16; 4]),
        Layout::row_major(&[2, 2], &[usize::MAX, usize::MAX]),
        Layout::row_major(&[1 << 20; 4], &[1; 4]),
        Layout::column_major_packed(&[1 << 60]),
        Layout::nchw([1, 2, 1, 1]).unwrap().with_batch(usize::MAX),
    ] {
        assert!(matches!(layout, Err(Error::TooLarge { .. })), "{layout:?}");
    }
    let largest = Layout::column_major_packed(&[Layout::MAX_ELEMENTS]).unwrap();
    assert!(i64::try_from(largest.size_in_bytes::<f64>()).is_ok());
}

#[test]
fn an_interleaved_batch_shrinks_but_does_not_grow() {
    let transposed = Layout::row_major(&[4, 3], &[1, 4]).unwrap();
    assert_eq!(
        transposed.with_batch(2).unwrap().strides(),
        transposed.strides()
    );
    assert!(matches!(
        transposed.with_batch(5),
        Err(Error::InterleavedBatch { .. })
    ));
}

#[test]
fn half_types_scale_by_f32() {
    fn factors<T: Element>() -> [T::Scale; 2] {
        // SAFETY: the pointers are to static values of that type.
        [T::one_ptr(), T::zero_ptr()].map(|factor| unsafe { *factor.cast() })
    }
    assert_eq!(
        [factors::<f32>(), factors::<f16>(), factors::<bf16>()],
        [[1f32, 0.0]; 3]
    );
    assert_eq!(factors::<f64>(), [1f64, 0.0]);
    assert_eq!([f16::SCALE_ONE, bf16::SCALE_ZERO], [1f32, 0.0]);
}

#[test]
fn cudnn_is_version_9_or_the_error_says_how_to_install_it() {
    match cudnn_tensor::version() {
        Ok(version) => assert_eq!(version.major(), 9),
        Err(error) => assert!(
            error.to_string().contains("pip install nvidia-cudnn-cu12"),
            "{error}"
        ),
    }
}

#[test]
fn shared_types_cross_threads() {
    fn shared<T: Send + Sync + 'static>() {}
    shared::<(
        Layout,
        Descriptor<f16>,
        cudnn_tensor::BackendDescriptor<f16>,
        Error,
    )>();
}
