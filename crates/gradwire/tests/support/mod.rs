//! A folder to run the command in, and files of tensors made and read by the safetensors library.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use gradwire::quantize::{Codec, Element, bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tensor {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: Vec<u8>,
}

impl Tensor {
    pub(crate) fn of<T: bytemuck::Pod>(dtype: Dtype, shape: &[usize], values: &[T]) -> Self {
        Self {
            dtype,
            shape: shape.to_vec(),
            bytes: bytemuck::cast_slice(values).to_vec(),
        }
    }

    /// Values between -1 and 1 with no pattern that a codec could use.
    pub(crate) fn noise(dtype: Dtype, shape: &[usize]) -> Self {
        let hash = |at: usize| xxhash_rust::xxh3::xxh3_64(&at.to_le_bytes());
        let values = (0..shape.iter().product()).map(|at| f32::from(hash(at) as i16) / 32768.0);
        match dtype {
            Dtype::F16 => Self::of(dtype, shape, &Vec::from_iter(values.map(f16::from_f32))),
            Dtype::BF16 => Self::of(dtype, shape, &Vec::from_iter(values.map(bf16::from_f32))),
            Dtype::F64 => Self::of(dtype, shape, &Vec::from_iter(values.map(f64::from))),
            _ => Self::of(Dtype::F32, shape, &Vec::from_iter(values)),
        }
    }

    pub(crate) fn values<T: Element>(&self) -> Vec<T> {
        bytemuck::pod_collect_to_vec(&self.bytes)
    }

    /// Its values, if it has a type that the codecs take.
    pub(crate) fn floats(&self) -> Option<Vec<f64>> {
        match self.dtype {
            Dtype::F16 => Some(self.values().into_iter().map(f16::to_f64).collect()),
            Dtype::BF16 => Some(self.values().into_iter().map(bf16::to_f64).collect()),
            Dtype::F32 => Some(self.values::<f32>().into_iter().map(f64::from).collect()),
            Dtype::F64 => Some(self.values()),
            _ => None,
        }
    }
}

/// Squared error over squared norm.
pub(crate) fn error(original: &[f64], decoded: &[f64]) -> f64 {
    assert_eq!(original.len(), decoded.len());
    let error: f64 = original
        .iter()
        .zip(decoded)
        .map(|(a, b)| (a - b).powi(2))
        .sum();
    error
        / original
            .iter()
            .map(|a| a * a)
            .sum::<f64>()
            .max(f64::MIN_POSITIVE)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Model {
    pub(crate) tensors: BTreeMap<String, Tensor>,
    pub(crate) metadata: Option<HashMap<String, String>>,
}

impl Model {
    pub(crate) fn of<'a>(tensors: impl IntoIterator<Item = (&'a str, Tensor)>) -> Self {
        let tensors = tensors
            .into_iter()
            .map(|(name, tensor)| (name.to_owned(), tensor));
        Self {
            tensors: tensors.collect(),
            metadata: None,
        }
    }

    /// A little of all that real files hold.
    pub(crate) fn mixed() -> Self {
        let tensors = Self::of([
            ("weight", Tensor::noise(Dtype::F32, &[3, 1100])),
            ("half", Tensor::noise(Dtype::F16, &[1025])),
            ("brain", Tensor::noise(Dtype::BF16, &[2, 3, 65])),
            ("double", Tensor::noise(Dtype::F64, &[5, 70])),
            ("scalar", Tensor::noise(Dtype::F32, &[])),
            ("no rows", Tensor::noise(Dtype::F32, &[0, 10])),
            ("no columns", Tensor::noise(Dtype::F16, &[10, 0])),
            ("zeros", Tensor::of(Dtype::F32, &[256], &[0.0_f32; 256])),
            ("\u{1b}[2J\n\"größe\\", Tensor::noise(Dtype::F32, &[100])),
            ("", Tensor::of(Dtype::I64, &[], &[i64::MIN])),
            ("mask", Tensor::of(Dtype::BOOL, &[3], &[1_u8, 0, 1])),
            ("bytes", Tensor::of(Dtype::U8, &[516], &[7_u8; 516])),
            (
                "eighth",
                Tensor::of(Dtype::F8_E4M3, &[1, 3], &[0x7f_u8, 1, 2]),
            ),
            ("nibbles", Tensor::of(Dtype::F4, &[2], &[0x21_u8])),
            ("complex", Tensor::of(Dtype::C64, &[1], &[1.0_f32, -2.0])),
        ]);
        let metadata = [
            ("format", "pt"),
            ("gradwire.version", "1"),
            ("gradwire.seed", "\"\n"),
        ];
        let metadata = metadata.map(|(key, value)| (key.into(), value.into()));
        Self {
            metadata: Some(metadata.into()),
            ..tensors
        }
    }

    pub(crate) fn parse(bytes: &[u8]) -> Self {
        let file = SafeTensors::deserialize(bytes).unwrap();
        let tensors = file
            .iter()
            .map(|(name, view)| (name, Tensor::of(view.dtype(), view.shape(), view.data())));
        let metadata = SafeTensors::read_metadata(bytes)
            .unwrap()
            .1
            .metadata()
            .clone();
        Self {
            metadata,
            ..Self::of(tensors)
        }
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let views = self.tensors.iter().map(|(name, tensor)| {
            (
                name,
                TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap(),
            )
        });
        safetensors::serialize(views, self.metadata.clone()).unwrap()
    }
}

/// The codecs that take every floating-point type.
pub(crate) fn general_codecs() -> impl Iterator<Item = Codec> {
    Codec::ALL
        .iter()
        .copied()
        .filter(|&codec| codec != Codec::Cntk64)
}

pub(crate) struct Sandbox {
    program: PathBuf,
    work: TempDir,
    /// For all else, so that the work folder holds only what a test and the command put there.
    pub(crate) system: TempDir,
    variables: Vec<(&'static str, PathBuf)>,
}

impl Sandbox {
    pub(crate) fn of(program: impl Into<PathBuf>) -> Self {
        let [work, system] = [(); 2].map(|()| TempDir::new().unwrap());
        let variables = vec![("GPU_SELECT_LOCK_DIR", system.path().join("locks"))];
        Self {
            program: program.into(),
            work,
            system,
            variables,
        }
    }

    pub(crate) fn set(&mut self, variable: &'static str, value: impl Into<PathBuf>) {
        self.variables.push((variable, value.into()));
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.work.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn save(&self, name: &str, model: &Model) {
        self.write(name, model.to_bytes());
    }

    pub(crate) fn load(&self, name: &str) -> Model {
        Model::parse(&self.read(name))
    }

    /// Each file's name and, unless it is huge, its bytes.
    pub(crate) fn files(&self) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
        let small = |path: &Path| {
            path.metadata()
                .is_ok_and(|file| file.is_file() && file.len() < 1 << 24)
        };
        let paths = fs::read_dir(self.work.path())
            .unwrap()
            .map(|entry| entry.unwrap().path());
        paths
            .map(|path| (path.clone(), small(&path).then(|| fs::read(path).unwrap())))
            .collect()
    }

    /// Any program, in this sandbox.
    pub(crate) fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(self.work.path())
            .envs(self.variables.clone());
        command
    }

    /// `gradwire`, with arguments separated by blanks.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(&self.program);
        command.args(arguments.split_whitespace());
        command
    }

    /// `gradwire` under the shell's `ulimit`.
    pub(crate) fn limited(&self, limit: &str, arguments: &str) -> Command {
        let mut command = self.program("sh");
        command
            .arg("-c")
            .arg(format!("ulimit {limit} && exec \"$0\" {arguments}"))
            .arg(&self.program);
        // The threads' stacks count towards the limit on memory, so their number is fixed.
        command.env("RAYON_NUM_THREADS", "2");
        command
    }

    /// Runs a command that must succeed, and returns all that it printed.
    #[track_caller]
    pub(crate) fn run(&self, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        assert!(output.status.success(), "{arguments}: {}", text(&output));
        text(&output)
    }

    #[track_caller]
    pub(crate) fn refuses(&self, arguments: &str, cause: &str) {
        self.assert_refused(self.command(arguments), cause);
    }

    /// The command must fail with one line that names the cause, and change no file.
    #[track_caller]
    pub(crate) fn assert_refused(&self, mut command: Command, cause: &str) {
        let before = self.files();
        let output = command.output().unwrap();
        let message = text(&output);
        assert_eq!(output.status.code(), Some(1), "{command:?}: {message}");
        assert!(
            message.contains(cause),
            "{command:?}: no {cause:?} in {message}"
        );
        assert_eq!(message.matches(char::is_control).count(), 1, "{message:?}");
        assert!(self.files() == before, "{command:?} changed files");
    }
}

pub(crate) fn text(output: &Output) -> String {
    String::from_utf8([&output.stdout[..], &output.stderr].concat()).unwrap()
}
