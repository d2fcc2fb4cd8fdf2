//! A convolution of the graph API, through backend descriptors.

use std::ffi::c_void;

use cudnn_tensor::sys::{
    cudnnBackendAttributeName_t::*, cudnnBackendAttributeType_t::*, cudnnBackendDescriptorType_t::*,
};
use cudnn_tensor::{BackendDescriptor, Element, Handle, Layout, Result, check, sys};

use crate::tensor::{Real, Tensor, correlate};

/// An attribute's name and type, and the count and address of its values.
type Attribute = (
    sys::cudnnBackendAttributeName_t,
    sys::cudnnBackendAttributeType_t,
    i64,
    *const c_void,
);

fn values<V>(
    name: sys::cudnnBackendAttributeName_t,
    kind: sys::cudnnBackendAttributeType_t,
    values: &[V],
) -> Attribute {
    (name, kind, values.len() as i64, values.as_ptr().cast())
}

fn link(name: sys::cudnnBackendAttributeName_t, node: &sys::cudnnBackendDescriptor_t) -> Attribute {
    values(
        name,
        CUDNN_TYPE_BACKEND_DESCRIPTOR,
        std::slice::from_ref(node),
    )
}

/// Any other backend descriptor.
struct Node(sys::cudnnBackendDescriptor_t);

impl Node {
    fn blank(kind: sys::cudnnBackendDescriptorType_t) -> Self {
        let mut raw = std::ptr::null_mut();
        // SAFETY: cuDNN writes one pointer.
        let status = unsafe { sys::cudnnBackendCreateDescriptor(kind, &mut raw) };
        check(status, "create").unwrap();
        Self(raw)
    }

    fn new(kind: sys::cudnnBackendDescriptorType_t, attributes: &[Attribute]) -> Result<Self> {
        let node = Self::blank(kind);
        for &(name, kind, count, values) in attributes {
            // SAFETY: the values are temporaries of the caller's statement, of the type named.
            let status =
                unsafe { sys::cudnnBackendSetAttribute(node.0, name, kind, count, values) };
            check(status, &format!("set {name:?}"))?;
        }
        // SAFETY: the descriptor is alive.
        let status = unsafe { sys::cudnnBackendFinalize(node.0) };
        check(status, &format!("finalise {kind:?}"))?;
        Ok(node)
    }

    /// Fills `out`, and gives the number of values.
    fn read<V>(
        &self,
        name: sys::cudnnBackendAttributeName_t,
        kind: sys::cudnnBackendAttributeType_t,
        out: &mut [V],
    ) -> Result<usize> {
        let mut count = 0;
        // SAFETY: `out` holds as many values of the named type as are asked for.
        let status = unsafe {
            sys::cudnnBackendGetAttribute(
                self.0,
                name,
                kind,
                out.len() as i64,
                &mut count,
                out.as_mut_ptr().cast(),
            )
        };
        check(status, "read").map(|()| count as usize)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { sys::cudnnBackendDestroyDescriptor(self.0) };
    }
}

/// The first plan that cuDNN's heuristics offer and that can be built, with what it refers to.
fn plan<T: Real>(
    handle: &Handle,
    [input, filter, output]: &[BackendDescriptor<T>; 3],
) -> Result<(Node, Vec<Node>)> {
    let cudnn = [handle.bind()?];
    let convolution = Node::new(
        CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        &[
            values(
                CUDNN_ATTR_CONVOLUTION_COMP_TYPE,
                CUDNN_TYPE_DATA_TYPE,
                &[T::Scale::DATA_TYPE],
            ),
            values(
                CUDNN_ATTR_CONVOLUTION_CONV_MODE,
                CUDNN_TYPE_CONVOLUTION_MODE,
                &[sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION],
            ),
            values(
                CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS,
                CUDNN_TYPE_INT64,
                &[2i64],
            ),
            values(
                CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS,
                CUDNN_TYPE_INT64,
                &[0i64; 2],
            ),
            values(
                CUDNN_ATTR_CONVOLUTION_POST_PADDINGS,
                CUDNN_TYPE_INT64,
                &[0i64; 2],
            ),
            values(
                CUDNN_ATTR_CONVOLUTION_DILATIONS,
                CUDNN_TYPE_INT64,
                &[1i64; 2],
            ),
            values(
                CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES,
                CUDNN_TYPE_INT64,
                &[1i64; 2],
            ),
        ],
    )?;
    let scale = if size_of::<T::Scale>() == 8 {
        CUDNN_TYPE_DOUBLE
    } else {
        CUDNN_TYPE_FLOAT
    };
    let operation = Node::new(
        CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
        &[
            link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, &input.as_raw()),
            link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, &filter.as_raw()),
            link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, &output.as_raw()),
            link(
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                &convolution.0,
            ),
            values(
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                scale,
                &[T::SCALE_ONE],
            ),
            values(
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                scale,
                &[T::SCALE_ZERO],
            ),
        ],
    )?;
    let graph = Node::new(
        CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
        &[
            link(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operation.0),
            values(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &cudnn),
        ],
    )?;
    let heuristics = Node::new(
        CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
        &[
            link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &graph.0),
            values(
                CUDNN_ATTR_ENGINEHEUR_MODE,
                CUDNN_TYPE_HEUR_MODE,
                &[sys::cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_FALLBACK],
            ),
        ],
    )?;
    let mut parts: Vec<_> = (0..16)
        .map(|_| Node::blank(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR))
        .collect();
    let mut engines: Vec<_> = parts.iter().map(|engine| engine.0).collect();
    let offered = heuristics.read(
        CUDNN_ATTR_ENGINEHEUR_RESULTS,
        CUDNN_TYPE_BACKEND_DESCRIPTOR,
        &mut engines,
    )?;
    parts.extend([heuristics, graph, operation, convolution]);

    let build = |engine| {
        Node::new(
            CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
            &[
                values(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &cudnn),
                link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine),
            ],
        )
    };
    let plan = engines
        .iter()
        .take(offered)
        .find_map(|engine| build(engine).ok());
    Ok((plan.map_or_else(|| build(&engines[0]), Ok)?, parts))
}

fn convolve<T: Real>(format: fn([usize; 4]) -> Result<Layout>) -> Result<()> {
    let device = crate::open();
    let handle = Handle::for_stream(&device.stream()?)?;
    let shapes = [(1, [1, 8, 6, 7]), (2, [16, 8, 3, 2]), (3, [1, 16, 4, 6])];
    let mut descriptors =
        shapes.map(|(id, dims)| BackendDescriptor::<T>::new(&format(dims).unwrap(), id).unwrap());
    for batch in [1, 3] {
        descriptors[0].set_batch(batch)?;
        descriptors[2].set_batch(batch)?;
        let tensors = descriptors
            .each_ref()
            .map(|descriptor| Tensor::<T>::sample(&device, descriptor.layout().unwrap()));
        let (plan, _parts) = plan(&handle, &descriptors)?;
        let mut bytes = [0i64];
        plan.read(
            CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
            CUDNN_TYPE_INT64,
            &mut bytes,
        )?;
        let work =
            Tensor::<T>::sample(&device, Layout::row_major_packed(&[bytes[0] as usize + 1])?);
        let pack = Node::new(
            CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            &[
                values(
                    CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS,
                    CUDNN_TYPE_INT64,
                    &descriptors.each_ref().map(BackendDescriptor::id),
                ),
                values(
                    CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                    CUDNN_TYPE_VOID_PTR,
                    &tensors.each_ref().map(Tensor::ptr),
                ),
                values(
                    CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
                    CUDNN_TYPE_VOID_PTR,
                    &[work.ptr()],
                ),
            ],
        )?;
        // SAFETY: the pack's buffers hold the plan's tensors and workspace.
        handle.call("run a graph", |raw| unsafe {
            sys::cudnnBackendExecute(raw, plan.0, pack.0)
        })?;
        let [input, filter, output] = &tensors;
        output.assert_is(1.0, |index| correlate(input, filter, index));
        drop(plan);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn full_precision_in_nchw() -> Result<()> {
    convolve::<f32>(Layout::nchw)?;
    convolve::<f64>(Layout::nchw)
}

#[test]
#[ignore = "needs a GPU"]
fn half_precision_in_nhwc() -> Result<()> {
    convolve::<half::f16>(Layout::nhwc)?;
    convolve::<half::bf16>(Layout::nhwc)
}
