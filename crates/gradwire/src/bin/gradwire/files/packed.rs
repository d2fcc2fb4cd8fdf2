//! The metadata of a packed file, which `docs/file-formats.md` defines.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use gradwire::quantize::{Codec, Layout};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::{Checksum, Format, Hasher, Metadata, Tensor, TensorFile, Tensors};

/// Every version that is read. The last is the one that is written.
const VERSIONS: [&str; 3] = ["1", "1.1", "1.2"];
/// The keys of the metadata, in the order in which its checksum covers their values.
const KEYS: [&str; 6] = [
    "gradwire.version",
    "gradwire.codec",
    "gradwire.seed",
    "gradwire.source",
    "gradwire.tensors",
    "gradwire.metadata",
];
const CHECKSUM_KEY: &str = "gradwire.checksum";

/// A file's codec.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    /// Its sizes depend on the values.
    Lossless,
    Fixed(Codec),
}

impl FromStr for Packing {
    type Err = gradwire::quantize::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.eq_ignore_ascii_case("lossless") {
            true => Ok(Self::Lossless),
            false => name.parse().map(Self::Fixed),
        }
    }
}

impl fmt::Display for Packing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lossless => f.write_str("lossless"),
            Self::Fixed(codec) => codec.fmt(f),
        }
    }
}

/// All that is needed to get a file back from its packed tensors.
#[derive(Debug)]
pub(crate) struct Manifest {
    pub(crate) codec: Packing,
    pub(crate) seed: u64,
    pub(crate) source: Format,
    /// The input's tensors.
    pub(crate) tensors: Tensors,
    /// The checksum of each tensor's bytes in the packed file.
    pub(crate) checksums: BTreeMap<String, Checksum>,
    /// For each tensor that is stored as its changes, the checksum of its base.
    pub(crate) bases: BTreeMap<String, Checksum>,
    /// The input's metadata, which is stored under one key so that it cannot collide with ours.
    pub(crate) metadata: Option<Metadata>,
    /// The tensors that the packed file holds in their own type and shape, and not as a codec's bytes.
    pub(crate) unchanged: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    dtype: Dtype,
    shape: Vec<usize>,
    xxh3: Checksum,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    base: Option<Checksum>,
}

impl Manifest {
    /// For packing `input`. The checksums are yet to be filled in.
    pub(crate) fn new(input: &TensorFile, codec: Packing, seed: u64) -> Self {
        // The bytes of `exact` are those of f32, so it would double a tensor of 16 bits.
        let would_widen = |name: &&String| {
            codec == Packing::Fixed(Codec::Exact)
                && matches!(input.tensors[*name].dtype(), Dtype::F16 | Dtype::BF16)
        };
        Self {
            unchanged: input.tensors.keys().filter(would_widen).cloned().collect(),
            codec,
            seed,
            source: input.format,
            tensors: input.tensors.clone(),
            checksums: BTreeMap::new(),
            bases: BTreeMap::new(),
            metadata: input.metadata.clone(),
        }
    }

    /// Reads it from a packed file, and checks it against its checksum and the file's tensors.
    pub(crate) fn read(file: &TensorFile) -> Result<Self> {
        let version = file
            .value(KEYS[0])
            .context("it is not a packed file: `gradwire pack` makes those")?;
        ensure!(
            VERSIONS.contains(&version),
            "it has version {version:?} of the packed format, and this gradwire reads versions {}",
            VERSIONS.join(", ")
        );
        let expected = Checksum::try_from(required(file, CHECKSUM_KEY)?.to_owned());
        ensure!(
            expected.ok() == Some(checksum(values(file)?)),
            "it is corrupt: its metadata does not match its checksum"
        );
        Self::parse(file).context("it is corrupt")
    }

    /// Like [`read`](Self::read), but takes the version and the checksum on trust.
    pub(crate) fn parse(file: &TensorFile) -> Result<Self> {
        let [_version, codec, seed, source, entries, metadata] = values(file)?;
        let mut manifest = Self {
            unchanged: BTreeSet::new(),
            codec: codec.parse()?,
            seed: seed.parse().context("its seed is invalid")?,
            source: Format::named(source).context("its source format is unknown")?,
            tensors: Tensors::new(),
            checksums: BTreeMap::new(),
            bases: BTreeMap::new(),
            metadata: serde_json::from_str(metadata).context("the input's metadata is invalid")?,
        };
        let entries: BTreeMap<String, Entry> =
            serde_json::from_str(entries).context("its list of tensors is invalid")?;
        for (name, entry) in entries {
            let tensor = Tensor::new(entry.dtype, &entry.shape)
                .with_context(|| format!("tensor {name:?}"))?;
            if (file.tensors.get(&name)).is_some_and(|stored| stored.dtype() == entry.dtype) {
                manifest.unchanged.insert(name.clone());
            }
            manifest.checksums.insert(name.clone(), entry.xxh3);
            manifest
                .bases
                .extend(entry.base.map(|base| (name.clone(), base)));
            manifest.tensors.insert(name, tensor);
        }
        let expected = manifest.stored_tensors()?;
        for (name, expected) in &expected {
            let stored = file
                .tensors
                .get(name)
                .with_context(|| format!("tensor {name:?} is missing"))?;
            let may_be_shorter = manifest.codec == Packing::Lossless;
            let is_shorter = stored.dtype() == Dtype::U8
                && (manifest.tensors[name].table_len()..expected.size()).contains(&stored.size());
            ensure!(
                stored.is_like(expected) || (may_be_shorter && is_shorter),
                "tensor {name:?} is {stored}, and should be {expected}"
            );
        }
        for name in file.tensors.keys() {
            ensure!(
                expected.contains_key(name),
                "its metadata does not list tensor {name:?}"
            );
        }
        Ok(manifest)
    }

    /// How the file encodes one of the input's tensors, unless it holds it in its own type.
    fn layout(&self, name: &str) -> Result<Option<Layout>> {
        match self.codec {
            Packing::Fixed(codec) if !self.unchanged.contains(name) => {
                self.tensors[name].layout(codec)
            }
            _ => Ok(None),
        }
    }

    /// The same, unless the stored bytes are the tensor's own. Those are copied and not coded,
    /// since a device's arithmetic may change the bits of a NaN.
    pub(crate) fn coding(&self, name: &str) -> Result<Option<Layout>> {
        let is_copy = |layout: &Layout| {
            self.codec == Packing::Fixed(Codec::Exact)
                && layout.packed_len() == self.tensors[name].size()
        };
        Ok(self.layout(name)?.filter(|layout| !is_copy(layout)))
    }

    /// The tensors as the packed file holds them. Those of the lossless codec may be shorter.
    pub(crate) fn stored_tensors(&self) -> Result<Tensors> {
        let stored = |(name, tensor): (&String, &Tensor)| {
            let layout = self
                .layout(name)
                .with_context(|| format!("tensor {name:?}"))?;
            let stored = match layout {
                Some(layout) => Tensor::new(Dtype::U8, &[layout.packed_len()])?,
                None if self.codec == Packing::Lossless => {
                    Tensor::new(Dtype::U8, &[tensor.table_len() + tensor.size()])?
                }
                None => tensor.clone(),
            };
            Ok((name.clone(), stored))
        };
        self.tensors.iter().map(stored).collect()
    }

    pub(crate) fn to_metadata(&self) -> Result<Metadata> {
        let entries = self.tensors.iter().map(|(name, tensor)| {
            let entry = Entry {
                dtype: tensor.dtype(),
                shape: tensor.shape().to_vec(),
                xxh3: self.checksums.get(name).copied().unwrap_or_default(),
                base: self.bases.get(name).copied(),
            };
            (name, entry)
        });
        let values = [
            VERSIONS[VERSIONS.len() - 1],
            &self.codec.to_string(),
            &self.seed.to_string(),
            self.source.name(),
            &serde_json::to_string(&BTreeMap::from_iter(entries))?,
            &serde_json::to_string(&self.metadata)?,
        ];
        let mut metadata = Metadata::from([(CHECKSUM_KEY.into(), checksum(values).into())]);
        metadata.extend(
            KEYS.map(String::from)
                .into_iter()
                .zip(values.map(String::from)),
        );
        Ok(metadata)
    }
}

/// Refuses a file that `pack` made. A file that merely has some of our keys is accepted.
pub(crate) fn refuse_packed(file: &TensorFile) -> Result<()> {
    ensure!(
        Manifest::read(file).is_err(),
        "it is packed already; `gradwire unpack` restores it"
    );
    Ok(())
}

fn required<'a>(file: &'a TensorFile, key: &str) -> Result<&'a str> {
    file.value(key)
        .with_context(|| format!("it is corrupt: its metadata lacks {key}"))
}

fn values(file: &TensorFile) -> Result<[&str; KEYS.len()]> {
    let mut values = KEYS;
    for value in &mut values {
        *value = required(file, value)?;
    }
    Ok(values)
}

fn checksum(values: [&str; KEYS.len()]) -> Checksum {
    let mut hasher = Hasher::default();
    for value in values {
        hasher.update(value.as_bytes());
        hasher.update(b"\n");
    }
    hasher.checksum()
}
