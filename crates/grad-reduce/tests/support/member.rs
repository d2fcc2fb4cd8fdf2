//! One face for a rank on any engine and device, so that every case runs on all of them.

use std::ops::Range;
use std::sync::Arc;

use grad_reduce::quantize::gpu_device::{CudaStream, Device};
use grad_reduce::quantize::{Cpu, Element, Gpu};
use grad_reduce::{CpuReducer, GpuReducer, Group, Result, Setup};

pub(crate) enum Engine<'a> {
    Groups(Box<dyn FnMut() -> Group + Send + 'a>),
    #[cfg(feature = "nccl")]
    Nccl(grad_reduce::Nccl),
}

pub(crate) struct Member<'a> {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) engine: Engine<'a>,
    pub(crate) gpu: Option<(Gpu, Arc<CudaStream>)>,
}

pub(crate) fn open_gpu() -> (Gpu, Arc<CudaStream>) {
    let device = Device::open(0).unwrap();
    (
        Gpu::new(device.context()).unwrap(),
        device.stream().unwrap(),
    )
}

/// Runs `work` on a thread for each rank.
pub(crate) fn on_threads<R: Send>(ranks: usize, work: impl Fn(&mut Member) -> R + Sync) -> Vec<R> {
    on_hosts(&"a".repeat(ranks), work)
}

/// Likewise, where each letter of `hosts` names the host of a rank.
pub(crate) fn on_hosts<R: Send>(hosts: &str, work: impl Fn(&mut Member) -> R + Sync) -> Vec<R> {
    on_groups(hosts, Group::threads, work)
}

/// Likewise, where `make` gives the members of a new group of so many ranks.
pub(crate) fn on_groups<R: Send>(
    hosts: &str,
    make: fn(usize) -> Vec<Group>,
    work: impl Fn(&mut Member) -> R + Sync,
) -> Vec<R> {
    let ranks = hosts.len();
    let mut groups: Vec<Vec<Group>> = (0..ranks).map(|_| Vec::new()).collect();
    for group in (0..100).flat_map(|_| make(ranks)) {
        let rank = group.rank();
        groups[rank].push(group.on_host(&hosts[rank..=rank]));
    }
    std::thread::scope(|scope| {
        let start = |(rank, mut own): (usize, Vec<Group>)| {
            let (engine, work) = (Engine::Groups(Box::new(move || own.pop().unwrap())), &work);
            scope.spawn(move || {
                work(&mut Member {
                    rank,
                    ranks,
                    engine,
                    gpu: None,
                })
            })
        };
        let threads: Vec<_> = groups.into_iter().enumerate().map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

impl Member<'_> {
    pub(crate) fn reducer<T: Element>(&mut self, setup: &Setup) -> Result<Any<T>> {
        Ok(match (&mut self.engine, self.gpu.clone()) {
            (Engine::Groups(group), None) => Any::Cpu(CpuReducer::new(
                setup,
                group(),
                &Cpu::new().with_threads(1)?,
            )?),
            (Engine::Groups(group), Some((gpu, stream))) => {
                Any::Gpu(GpuReducer::new(setup, group(), &gpu)?, stream)
            }
            #[cfg(feature = "nccl")]
            (Engine::Nccl(nccl), gpu) => {
                let (gpu, stream) = gpu.unwrap();
                Any::Gpu(GpuReducer::with_nccl(setup, nccl, &gpu)?, stream)
            }
        })
    }
}

#[derive(Debug)]
pub(crate) enum Any<T: Element> {
    Cpu(CpuReducer<T>),
    Gpu(GpuReducer<T>, Arc<CudaStream>),
}

/// Calls a method that both reducers have.
macro_rules! either {
    ($any:expr, $($call:tt)*) => {
        match $any {
            $crate::support::member::Any::Cpu(reducer) => reducer.$($call)*,
            $crate::support::member::Any::Gpu(reducer, _) => reducer.$($call)*,
        }
    };
}
pub(crate) use either;

impl<T: Element> Any<T> {
    pub(crate) fn bucket_len(&self) -> usize {
        either!(self, bucket_len())
    }

    pub(crate) fn stripe(&self) -> Range<usize> {
        either!(self, stripe())
    }

    pub(crate) fn bytes_sent(&self) -> u64 {
        let traffic = either!(self, traffic());
        traffic.between_hosts + traffic.inside_host
    }

    pub(crate) fn all_reduce(&mut self, mut values: Vec<T>) -> Result<Vec<T>> {
        match self {
            Self::Cpu(reducer) => reducer.all_reduce(&mut values).map(|()| values),
            Self::Gpu(reducer, stream) => {
                let mut values = stream.clone_htod(&values).unwrap();
                reducer.all_reduce(stream, &mut values)?;
                let values = stream.clone_dtoh(&values).unwrap();
                reducer.synchronize().map(|()| values)
            }
        }
    }

    pub(crate) fn reduce_scatter(&mut self, values: Vec<T>, started: bool) -> Result<Vec<T>> {
        let mut stripe = vec![T::default(); self.stripe().len()];
        match self {
            Self::Cpu(reducer) if started => {
                Ok(reducer.start_reduce_scatter(values, stripe)?.wait()?.1)
            }
            Self::Cpu(reducer) => reducer
                .reduce_scatter(&values, &mut stripe)
                .map(|()| stripe),
            Self::Gpu(reducer, stream) => {
                let [values, mut stripe] = [values, stripe].map(|v| stream.clone_htod(&v).unwrap());
                if started {
                    stripe = reducer
                        .start_reduce_scatter(stream, values, stripe)?
                        .wait()?
                        .1;
                } else {
                    reducer.reduce_scatter(stream, &values, &mut stripe)?;
                }
                Ok(stream.clone_dtoh(&stripe).unwrap())
            }
        }
    }

    pub(crate) fn all_gather(&mut self, stripe: Vec<T>, packed: bool) -> Result<Vec<T>> {
        let mut values = vec![T::default(); self.bucket_len()];
        match self {
            Self::Cpu(reducer) if packed => reducer.all_gather_packed(&stripe, &mut values)?,
            Self::Cpu(reducer) => reducer.all_gather(&stripe, &mut values)?,
            Self::Gpu(reducer, stream) => {
                let [stripe, mut all] = [stripe, values].map(|v| stream.clone_htod(&v).unwrap());
                match packed {
                    true => reducer.all_gather_packed(stream, &stripe, &mut all)?,
                    false => reducer.all_gather(stream, &stripe, &mut all)?,
                }
                values = stream.clone_dtoh(&all).unwrap();
            }
        }
        Ok(values)
    }

    pub(crate) fn broadcast(&mut self, root: usize, mut values: Vec<T>) -> Result<Vec<T>> {
        match self {
            Self::Cpu(reducer) => reducer.broadcast(root, &mut values).map(|()| values),
            Self::Gpu(reducer, stream) => {
                let mut values = stream.clone_htod(&values).unwrap();
                reducer.broadcast(stream, root, &mut values)?;
                Ok(stream.clone_dtoh(&values).unwrap())
            }
        }
    }

    pub(crate) fn all_gather_bytes(&mut self, own: &[u8], limit: usize) -> Result<Vec<Vec<u8>>> {
        let (all, places) = match self {
            Self::Cpu(reducer) => reducer.all_gather_bytes(own, limit)?,
            Self::Gpu(reducer, stream) => {
                let own = stream.clone_htod(own).unwrap();
                let (all, places) = reducer.all_gather_bytes(stream, &own, limit)?;
                (stream.clone_dtoh(&all).unwrap(), places)
            }
        };
        Ok(places.into_iter().map(|each| all[each].to_vec()).collect())
    }

    /// Starts an all-reduce, and gives what waits for it.
    pub(crate) fn start(&mut self, values: Vec<T>) -> Box<dyn FnOnce() -> Vec<T>> {
        match self {
            Self::Cpu(reducer) => {
                let pending = reducer.start_all_reduce(values).unwrap();
                Box::new(|| pending.wait().unwrap())
            }
            Self::Gpu(reducer, stream) => {
                let (values, stream) = (stream.clone_htod(&values).unwrap(), stream.clone());
                let pending = reducer.start_all_reduce(&stream, values).unwrap();
                Box::new(move || stream.clone_dtoh(&pending.wait().unwrap()).unwrap())
            }
        }
    }
}
