//! Selecting and locking GPUs, for `gpu_select.py`.

use std::time::Duration;

use bytesize::ByteSize;
use gradwire::gpu_device::{self, Library};
use gradwire::gpu_select::{self, Count, ErrorKind, Export, GpuId, Selection, Selector, Wait};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

pyo3::import_exception!(gradwire.gpu_select, Busy);
pyo3::import_exception!(gradwire.gpu_select, Unavailable);

fn raised(error: gpu_select::Error) -> PyErr {
    let why = error.to_string();
    match error.kind() {
        ErrorKind::Busy => Busy::new_err(why),
        ErrorKind::NoGpu | ErrorKind::Unsuitable => Unavailable::new_err(why),
        ErrorKind::Invalid => PyValueError::new_err(why),
        _ => PyRuntimeError::new_err(why),
    }
}

/// The attributes of `_Request` in `gpu_select.py`.
#[derive(FromPyObject)]
pub(crate) struct Request {
    /// `None` stands for all suitable GPUs.
    count: Option<usize>,
    memory: Option<String>,
    min_free: Option<String>,
    idle: bool,
    /// A GPU must be in each of these lists.
    only: Vec<Vec<String>>,
    exclude: Vec<String>,
    /// The longest wait, which may be zero or infinite.
    seconds: f64,
    label: String,
}

impl Request {
    fn selector(self) -> PyResult<Selector> {
        let ids = |names: &[String]| {
            let ids = names.iter().map(|name| name.parse::<GpuId>());
            ids.collect::<Result<Vec<_>, _>>().map_err(raised)
        };
        let wait = match Duration::try_from_secs_f64(self.seconds) {
            Ok(Duration::ZERO) => Wait::Never,
            Ok(limit) => Wait::For(limit),
            Err(_) => Wait::Forever,
        };
        let mut selector = Selector::new()
            .count(self.count.map_or(Count::All, Count::Exactly))
            .idle_only(self.idle)
            .exclude(ids(&self.exclude)?)
            .wait(wait)
            .label(self.label);
        for names in &self.only {
            selector = selector.only(ids(names)?);
        }
        if let Some(text) = &self.memory {
            selector = selector.memory(size("memory", text)?);
        }
        if let Some(text) = &self.min_free {
            selector = selector.min_free(size("min_free", text)?);
        }
        Ok(selector)
    }
}

fn size(argument: &str, text: &str) -> PyResult<u64> {
    // Whoever passes a bare 20 does not mean bytes.
    let is_meant = |&bytes: &u64| bytes == 0 || bytes >= bytesize::MB;
    let parsed = text.trim().parse::<ByteSize>().ok();
    let bytes = parsed.map(|size| size.as_u64()).filter(is_meant);
    bytes.filter(|_| !text.contains('-')).ok_or_else(|| {
        PyValueError::new_err(format!(
            "{argument} is {text:?}: give a size such as \"20GiB\", or a million bytes or more"
        ))
    })
}

/// The locks of a selection, which last until `release` or the end of the process.
#[pyclass]
pub(crate) struct GpuLocks {
    selection: Option<Selection>,
    #[pyo3(get)]
    uuids: Vec<String>,
    #[pyo3(get)]
    reason: String,
    #[pyo3(get)]
    environment: Vec<(&'static str, String)>,
}

#[pymethods]
impl GpuLocks {
    /// Waits without the GIL, and calls `waiting` with the cause whenever that changes.
    #[new]
    fn new(py: Python<'_>, request: Request, by_index: bool, waiting: Py<PyAny>) -> PyResult<Self> {
        let selector = request.selector()?;
        let mut interruption = Ok(());
        let selection = py.detach(|| {
            selector.select_while(|news| {
                interruption = Python::attach(|py| {
                    if let Some(shortage) = news {
                        waiting.call1(py, (shortage.to_string(),))?;
                    }
                    py.check_signals()
                });
                interruption.is_ok()
            })
        });
        interruption?;
        let selection = selection.map_err(raised)?;
        let selection = selection.ok_or_else(|| Busy::new_err("the wait was called off"))?;
        let export = if by_index {
            Export::Index
        } else {
            Export::Uuid
        };
        Ok(Self {
            uuids: Vec::from_iter(selection.gpus().iter().map(|gpu| gpu.uuid().to_owned())),
            reason: selection.reason().to_owned(),
            environment: selection.environment(export).map_err(raised)?,
            selection: Some(selection),
        })
    }

    fn release(&mut self) {
        self.selection = None;
    }
}

/// The text of `gpu-select list --json`.
#[pyfunction]
pub(crate) fn survey_gpus(py: Python<'_>) -> PyResult<String> {
    let survey = py.detach(|| Selector::new().survey()).map_err(raised)?;
    serde_json::to_string(&survey).map_err(|error| PyRuntimeError::new_err(error.to_string()))
}

#[pyfunction]
pub(crate) fn cancel_waiter(py: Python<'_>, pid: u32) -> PyResult<()> {
    py.detach(|| Selector::new().cancel(pid)).map_err(raised)
}

/// The UUIDs of the GPUs that CUDA is fixed to in this process, or `None` if it has not started.
#[pyfunction]
pub(crate) fn started_gpus() -> crate::error::Result<Option<Vec<String>>> {
    type CountDevices = unsafe extern "C" fn(*mut i32) -> i32;
    let Ok(driver) = Library::Driver.load() else {
        return Ok(None);
    };
    // SAFETY: this is the call's signature, and it writes one integer. Before `cuInit` it fails
    // and starts nothing.
    let has_started = unsafe { driver.symbol::<CountDevices>("cuDeviceGetCount")?(&mut 0) == 0 };
    let devices = has_started.then(gpu_device::devices).transpose()?;
    Ok(devices.map(|all| all.iter().map(|device| device.uuid().to_string()).collect()))
}
