//! The metadata of a packed file, which `docs/packed-files.md` defines.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gradwire::quantize::{Codec, Layout};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::{Checksum, Format, Hasher, Metadata, Tensor, TensorFile, Tensors};

const VERSION: &str = "1";
/// Marks a file in which `exact` has left tensors of 16 bits in their own type. Other files keep
/// the first version, so that its readers still open them.
const NARROW_VERSION: &str = "1.1";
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

/// All that is needed to get a file back from its packed tensors.
#[derive(Debug)]
pub(crate) struct Manifest {
    pub(crate) codec: Codec,
    pub(crate) seed: u64,
    pub(crate) source: Format,
    /// The input's tensors.
    pub(crate) tensors: Tensors,
    /// The checksum of each tensor's bytes in the packed file.
    pub(crate) checksums: BTreeMap<String, Checksum>,
    /// The input's metadata, which is stored under one key so that it cannot collide with ours.
    pub(crate) metadata: Option<Metadata>,
    version: &'static str,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    dtype: Dtype,
    shape: Vec<usize>,
    xxh3: Checksum,
}

impl Manifest {
    /// For packing `input`. The checksums are yet to be filled in.
    pub(crate) fn new(input: &TensorFile, codec: Codec, seed: u64) -> Self {
        let mut tensors = input.tensors.values();
        let has_narrow = tensors.any(|tensor| tensor.stays_narrow_under(codec));
        Self {
            version: if has_narrow { NARROW_VERSION } else { VERSION },
            codec,
            seed,
            source: input.format,
            tensors: input.tensors.clone(),
            checksums: BTreeMap::new(),
            metadata: input.metadata.clone(),
        }
    }

    /// Reads it from a packed file, and checks it against its checksum and the file's tensors.
    pub(crate) fn read(file: &TensorFile) -> Result<Self> {
        let version = file
            .value(KEYS[0])
            .context("it is not a packed file: `gradwire pack` makes those")?;
        ensure!(
            [VERSION, NARROW_VERSION].contains(&version),
            "it has version {version:?} of the packed format, and this gradwire reads versions {VERSION} and {NARROW_VERSION}"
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
        let [version, codec, seed, source, entries, metadata] = values(file)?;
        let mut manifest = Self {
            version: if version == NARROW_VERSION {
                NARROW_VERSION
            } else {
                VERSION
            },
            codec: codec.parse()?,
            seed: seed.parse().context("its seed is invalid")?,
            source: Format::named(source).context("its source format is unknown")?,
            tensors: Tensors::new(),
            checksums: BTreeMap::new(),
            metadata: serde_json::from_str(metadata).context("the input's metadata is invalid")?,
        };
        let entries: BTreeMap<String, Entry> =
            serde_json::from_str(entries).context("its list of tensors is invalid")?;
        for (name, entry) in entries {
            let tensor = Tensor::new(entry.dtype, &entry.shape)
                .with_context(|| format!("tensor {name:?}"))?;
            manifest.checksums.insert(name.clone(), entry.xxh3);
            manifest.tensors.insert(name, tensor);
        }
        let expected = manifest.stored_tensors()?;
        for (name, expected) in &expected {
            let stored = file
                .tensors
                .get(name)
                .with_context(|| format!("tensor {name:?} is missing"))?;
            ensure!(
                stored.is_like(expected),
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
    pub(crate) fn layout(&self, tensor: &Tensor) -> Result<Option<Layout>> {
        if self.version == NARROW_VERSION && tensor.stays_narrow_under(self.codec) {
            return Ok(None);
        }
        tensor.layout(self.codec)
    }

    /// The tensors as the packed file holds them.
    pub(crate) fn stored_tensors(&self) -> Result<Tensors> {
        let stored = |(name, tensor): (&String, &Tensor)| {
            let layout = self
                .layout(tensor)
                .with_context(|| format!("tensor {name:?}"))?;
            let stored = match layout {
                Some(layout) => Tensor::new(Dtype::U8, &[layout.packed_len()])?,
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
            };
            (name, entry)
        });
        let values = [
            self.version,
            self.codec.name(),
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
