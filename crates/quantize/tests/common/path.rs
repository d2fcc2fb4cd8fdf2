//! One interface over the reference, the CPU and the GPU.

use std::sync::Arc;

use bytemuck::Pod;
use quantize::gpu_device::cudarc::driver::DeviceRepr;
use quantize::gpu_device::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use quantize::{
    Codec, ColumnScales, Cpu, Decode, DeviceResidual, Element, Encode, Factors, Gpu, HostResidual,
    Layout, Result, Wide, reference,
};

#[derive(Clone, Debug)]
#[allow(dead_code, reason = "each test binary makes only its own engines")]
pub(crate) enum Engine {
    Reference,
    Cpu(Cpu),
    Gpu(Gpu, Arc<CudaStream>),
}

#[derive(Clone, Debug)]
pub(crate) struct Path {
    pub(crate) engine: Engine,
    /// Elements by which the values, the residual and the packed bytes are out of alignment.
    pub(crate) skew: [usize; 3],
    /// Whether the new residual is written to another buffer than the old.
    pub(crate) separate: bool,
    /// The lengths of the tensors, if each has a buffer of its own.
    pub(crate) list: Option<Vec<usize>>,
    /// The table of column factors that every call gets.
    pub(crate) factors: Option<Vec<f32>>,
}

impl From<Engine> for Path {
    fn from(engine: Engine) -> Self {
        Self {
            engine,
            skew: [0; 3],
            separate: false,
            list: None,
            factors: None,
        }
    }
}

/// What every output holds beforehand, and what surrounds it.
const POISON: u8 = 0xa5;
const GUARD: usize = 64;

fn poison<T: Pod>(len: usize) -> Vec<T> {
    vec![bytemuck::pod_read_unaligned(&[POISON; 8][..size_of::<T>()]); len]
}

/// Values between guards, in the engine's memory.
struct Buffer<T> {
    host: Vec<T>,
    device: Option<CudaSlice<T>>,
    range: std::ops::Range<usize>,
}

impl<T: Pod + DeviceRepr> Buffer<T> {
    fn new(engine: &Engine, values: &[T], skew: usize) -> Self {
        let host = [&poison(GUARD + skew), values, &poison(GUARD)].concat();
        let device = match engine {
            Engine::Gpu(_, stream) => Some(stream.clone_htod(&host).unwrap()),
            _ => None,
        };
        Self {
            host,
            device,
            range: GUARD + skew..GUARD + skew + values.len(),
        }
    }

    fn host(&mut self) -> &mut [T] {
        &mut self.host[self.range.clone()]
    }

    fn view(&self) -> CudaView<'_, T> {
        self.device.as_ref().unwrap().slice(self.range.clone())
    }

    fn view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.device.as_mut().unwrap().slice_mut(self.range.clone())
    }

    fn finish(self) -> Vec<T> {
        let mut all = self.device.map_or(self.host, |device| {
            device.stream().clone_dtoh(&device).unwrap()
        });
        let values = all.drain(self.range).collect();
        assert!(
            bytemuck::cast_slice::<T, u8>(&all)
                .iter()
                .all(|&byte| byte == POISON),
            "a guard was written"
        );
        values
    }
}

/// A table of column factors in the engine's memory.
enum Table<'a> {
    Host(&'a [f32]),
    Device(CudaView<'a, f32>),
}

impl Buffer<f32> {
    fn table(&self) -> Table<'_> {
        match self.device {
            Some(_) => Table::Device(self.view()),
            None => Table::Host(&self.host[self.range.clone()]),
        }
    }
}

impl Table<'_> {
    fn factors(&self) -> Factors<'_> {
        match self {
            Self::Host(table) => Factors::Host(table),
            Self::Device(table) => Factors::Device(table),
        }
    }
}

/// The outputs of an encode.
struct Outputs<F> {
    /// The old residual if it is separate, and the new one.
    residual: (Option<Buffer<F>>, Option<Buffer<F>>),
    packed: Buffer<u8>,
}

impl<F: Wide> Outputs<F> {
    fn on_host(
        &mut self,
        call: impl FnOnce(HostResidual<'_, F>, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let residual = match &mut self.residual {
            (_, None) => HostResidual::None,
            (None, Some(both)) => HostResidual::InPlace(both.host()),
            (Some(old), Some(new)) => HostResidual::Separate(old.host(), new.host()),
        };
        call(residual, self.packed.host())
    }

    fn on_device(
        &mut self,
        call: impl FnOnce(DeviceResidual<'_, F>, &mut CudaViewMut<'_, u8>) -> Result<()>,
    ) -> Result<()> {
        let packed = &mut self.packed.view_mut();
        match &mut self.residual {
            (_, None) => call(DeviceResidual::None, packed),
            (None, Some(both)) => call(DeviceResidual::InPlace(&mut both.view_mut()), packed),
            (Some(old), Some(new)) => call(
                DeviceResidual::Separate(&old.view(), &mut new.view_mut()),
                packed,
            ),
        }
    }

    fn finish(self, residual: Option<&mut [F]>) -> Vec<u8> {
        if let (Some(residual), Some(new)) = (residual, self.residual.1) {
            residual.copy_from_slice(&new.finish());
        }
        self.packed.finish()
    }
}

impl Path {
    fn outputs<F: Wide>(&self, residual: Option<&[F]>, packed_len: usize) -> Outputs<F> {
        let buffer = |values: &[F], skew| Buffer::new(&self.engine, values, self.skew[1] * skew);
        let residual = match residual {
            Some(old) if self.separate => {
                (Some(buffer(old, 1)), Some(buffer(&poison(old.len()), 2)))
            }
            _ => (None, residual.map(|both| buffer(both, 1))),
        };
        Outputs {
            residual,
            packed: Buffer::new(&self.engine, &poison(packed_len), self.skew[2]),
        }
    }

    fn tensors<T: Element>(&self, mut values: &[T]) -> Vec<Buffer<T>> {
        let lens = match (&self.engine, &self.list) {
            (Engine::Reference, _) | (_, None) => vec![values.len()],
            (_, Some(lens)) => lens.clone(),
        };
        let tensor =
            |len| Buffer::new(&self.engine, values.split_off(..len).unwrap(), self.skew[0]);
        lens.into_iter().map(tensor).collect()
    }

    fn factors(&self) -> Option<Buffer<f32>> {
        let buffer = |factors: &Vec<f32>| Buffer::new(&self.engine, factors, self.skew[1]);
        self.factors.as_ref().map(buffer)
    }

    pub(crate) fn measure<T: Element>(&self, scales: &ColumnScales, values: &[T]) -> Vec<u8> {
        let mut values = Buffer::new(&self.engine, values, self.skew[0]);
        let mut levels = Buffer::new(&self.engine, &poison(scales.levels_len()), self.skew[2]);
        let measured = match &self.engine {
            Engine::Gpu(gpu, stream) => {
                gpu.measure_columns(stream, scales, &values.view(), &mut levels.view_mut())
            }
            _ => scales.measure(values.host(), levels.host()),
        };
        measured.unwrap();
        levels.finish()
    }

    /// The merged levels, and the table of factors.
    pub(crate) fn merge(&self, scales: &ColumnScales, measures: &[u8]) -> (Vec<u8>, Vec<f32>) {
        let mut inputs = Buffer::new(&self.engine, measures, self.skew[2]);
        let mut levels = Buffer::new(&self.engine, &poison(scales.levels_len()), self.skew[2]);
        let mut table = Buffer::new(&self.engine, &poison(scales.factors_len()), self.skew[1]);
        if let Engine::Gpu(gpu, stream) = &self.engine {
            gpu.merge_columns(stream, &inputs.view(), &mut levels.view_mut())
                .unwrap();
            gpu.column_factors(
                stream,
                scales,
                &inputs.view(),
                scales.levels_len(),
                &mut table.view_mut(),
            )
            .unwrap();
        } else {
            ColumnScales::merge(inputs.host(), levels.host()).unwrap();
            scales
                .factors(inputs.host(), scales.levels_len(), table.host())
                .unwrap();
        }
        (levels.finish(), table.finish())
    }

    pub(crate) fn try_encode<T: Element>(
        &self,
        how: Encode<'_>,
        values: &[T],
        residual: Option<&mut [T::Wide]>,
        packed_len: usize,
    ) -> Result<Vec<u8>> {
        let factors = self.factors();
        let table = factors.as_ref().map(Buffer::table);
        let how = table
            .iter()
            .fold(how, |how, table| how.column_factors(table.factors()));
        let (mut tensors, mut outputs) = (
            self.tensors(values),
            self.outputs(residual.as_deref(), packed_len),
        );
        match (&self.engine, self.list.is_some()) {
            (Engine::Reference, _) => outputs.on_host(|r, p| reference::encode(how, values, r, p)),
            (Engine::Cpu(cpu), false) => {
                outputs.on_host(|r, p| cpu.encode(how, tensors[0].host(), r, p))
            }
            (Engine::Cpu(cpu), true) => {
                let list: Vec<_> = tensors.iter_mut().map(|tensor| &*tensor.host()).collect();
                outputs.on_host(|r, p| cpu.encode_list(how, &list, r, p))
            }
            (Engine::Gpu(gpu, stream), false) => {
                outputs.on_device(|r, p| gpu.encode(stream, how, &tensors[0].view(), r, p))
            }
            (Engine::Gpu(gpu, stream), true) => {
                let list: Vec<_> = tensors.iter().map(Buffer::view).collect();
                outputs.on_device(|r, p| gpu.encode_list(stream, how, &list, r, p))
            }
        }?;
        Ok(outputs.finish(residual))
    }

    pub(crate) fn encode<T: Element>(
        &self,
        layout: &Layout,
        seed: u64,
        values: &[T],
        residual: Option<&mut [T::Wide]>,
    ) -> Vec<u8> {
        self.try_encode(
            Encode::new(layout).seed(seed),
            values,
            residual,
            layout.packed_len(),
        )
        .unwrap()
    }

    /// Decodes over a copy of `old`.
    pub(crate) fn try_decode<T: Element>(
        &self,
        how: Decode<'_>,
        packed: &[u8],
        old: &[T],
    ) -> Result<Vec<T>> {
        let factors = self.factors();
        let table = factors.as_ref().map(Buffer::table);
        let how = table
            .iter()
            .fold(how, |how, table| how.column_factors(table.factors()));
        let (mut tensors, mut packed) = (
            self.tensors(old),
            Buffer::new(&self.engine, packed, self.skew[2]),
        );
        match (&self.engine, self.list.is_some()) {
            (Engine::Reference, _) => reference::decode(how, packed.host(), tensors[0].host()),
            (Engine::Cpu(cpu), false) => cpu.decode(how, packed.host(), tensors[0].host()),
            (Engine::Cpu(cpu), true) => cpu.decode_list(
                how,
                packed.host(),
                &mut tensors.iter_mut().map(Buffer::host).collect::<Vec<_>>(),
            ),
            (Engine::Gpu(gpu, stream), false) => {
                gpu.decode(stream, how, &packed.view(), &mut tensors[0].view_mut())
            }
            (Engine::Gpu(gpu, stream), true) => {
                let mut list: Vec<_> = tensors.iter_mut().map(Buffer::view_mut).collect();
                gpu.decode_list(stream, how, &packed.view(), &mut list)
            }
        }?;
        Ok(tensors.into_iter().flat_map(Buffer::finish).collect())
    }

    pub(crate) fn decode<T: Element>(&self, layout: &Layout, seed: u64, packed: &[u8]) -> Vec<T> {
        self.try_decode(
            Decode::new(layout).seed(seed),
            packed,
            &poison(layout.len()),
        )
        .unwrap()
    }

    pub(crate) fn recode<F: Wide>(
        &self,
        from: Decode<'_>,
        inputs: &[u8],
        (layout, seed): (&Layout, u64),
        residual: Option<&mut [F]>,
    ) -> Result<Vec<u8>> {
        let mut outputs = self.outputs(residual.as_deref(), layout.packed_len());
        let (mut inputs, to) = (
            Buffer::new(&self.engine, inputs, self.skew[2]),
            Encode::new(layout).seed(seed),
        );
        let factors = self.factors();
        let table = factors.as_ref().map(Buffer::table);
        let from = table
            .iter()
            .fold(from, |how, table| how.column_factors(table.factors()));
        let to = table
            .iter()
            .fold(to, |how, table| how.column_factors(table.factors()));
        match &self.engine {
            Engine::Reference => {
                outputs.on_host(|r, p| reference::recode(from, inputs.host(), to, r, p))
            }
            Engine::Cpu(cpu) => outputs.on_host(|r, p| cpu.recode(from, inputs.host(), to, r, p)),
            Engine::Gpu(gpu, stream) => {
                outputs.on_device(|r, p| gpu.recode(stream, from, &inputs.view(), to, r, p))
            }
        }?;
        Ok(outputs.finish(residual))
    }

    pub(crate) fn round_trip<T: Element>(
        &self,
        codec: Codec,
        shape: &[usize],
        values: &[T],
        residual: Option<&mut [T::Wide]>,
    ) -> Vec<T> {
        let layout = Layout::new::<T>(codec, shape).unwrap();
        self.decode(&layout, 5, &self.encode(&layout, 5, values, residual))
    }
}
