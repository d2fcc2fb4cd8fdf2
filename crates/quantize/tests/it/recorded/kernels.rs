//! Stand-ins for the codecs' kernels, written from their sources in `kernels/quantize`.
//!
//! They do no arithmetic. Each checks that its launch covers its tensors, uses the bytes that the
//! real kernel uses, and fills every unit of its outputs with a hash of that unit of its inputs.
//! So a result changes if any input is stale, and not with addresses or with how a call is cut up.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::recorder::{Access, Launch};

const BLOCK: usize = 1024;
const TALL_THREADS: usize = 256;
const TALL_SUMS_BYTES: usize = 24;

/// Reads the fields of an argument in order.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn take(&mut self, size: usize) -> usize {
        let field = self.0.split_off(..size).expect("an argument is too short");
        (field.iter().rev()).fold(0, |value, &byte| value << 8 | usize::from(byte))
    }

    fn all<const N: usize>(mut self, sizes: [usize; N]) -> [usize; N] {
        let values = sizes.map(|size| self.take(size));
        assert!(
            self.0.len() < 8,
            "a kernel's struct has a field that is not modelled"
        );
        values
    }
}

/// The sizes of the fields of an `Inputs`.
const INPUTS: [usize; 10] = [8, 8, 8, 8, 8, 8, 8, 4, 4, 8];

/// Bytes that are cut into units of `unit` bytes, of which the last may be short.
#[derive(Clone, Copy)]
struct Area {
    address: usize,
    len: usize,
    unit: usize,
}

/// One tensor, as a kernel is told of it.
#[derive(Clone, Copy)]
struct Tensor {
    len: usize,
    unit_len: usize,
    /// Where it starts: in bytes among the values, in values in a residual, and in a packed buffer.
    starts: [usize; 3],
    packed_len: usize,
    packed_unit: usize,
    /// Where its entries start in a table of column factors, and how many it has.
    factors: Option<[usize; 2]>,
}

struct Kernel<'a, 'm> {
    launch: &'a Launch,
    memory: &'a mut Access<'m>,
    /// The size of a value, and that of a residual's value and of CNTK's words.
    element: usize,
    wide: usize,
}

pub(crate) fn run(launch: &Launch, memory: &mut Access<'_>) {
    let element = element_size(&launch.ptx);
    let wide = element.max(4);
    Kernel {
        launch,
        memory,
        element,
        wide,
    }
    .run();
}

fn factors_len(row_len: usize) -> usize {
    2 * (row_len.next_multiple_of(4) + BLOCK)
}

/// Only the name of a module's file tells the type of its values. Each module is looked up once.
fn element_size(ptx: &Arc<str>) -> usize {
    static KNOWN: Mutex<Vec<(Arc<str>, usize)>> = Mutex::new(Vec::new());
    let mut known = KNOWN.lock().unwrap();
    if let Some((_, size)) = known.iter().find(|(text, _)| Arc::ptr_eq(text, ptx)) {
        return *size;
    }
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../quantize/ptx");
    // A module's first line has its hash.
    let file = folder.read_dir().unwrap().map(Result::unwrap).find(|file| {
        let mut lines = BufReader::new(File::open(file.path()).unwrap()).lines();
        ptx.starts_with(&lines.next().unwrap().unwrap())
    });
    let name = file.unwrap().file_name().into_string().unwrap();
    let sizes = [("f16", 2), ("f32", 4), ("f64", 8), ("lossless", 1)];
    let (_, size) = sizes
        .into_iter()
        .find(|size| name.contains(size.0))
        .unwrap();
    known.push((ptx.clone(), size));
    size
}

impl Kernel<'_, '_> {
    /// The numbers are positions in each kernel's list of parameters.
    fn run(&mut self) {
        match self.launch.kernel.as_str() {
            "encode_blocks" | "encode_blocks_residual" => {
                for tensor in self.table(0) {
                    self.read_context((3, 0), tensor);
                    self.encode(vec![self.values(1, tensor)], tensor, 2, 4);
                }
            }
            "decode_blocks"
            | "sum_blocks"
            | "sum_blocks_in_teams"
            | "sum_blocks_with_own_tables"
            | "decode_tiles"
            | "sum_tiles" => {
                for tensor in self.table(0) {
                    self.read_context((1, 16), tensor);
                    self.decode(tensor, 1, 2);
                }
            }
            "recode_blocks" | "recode_blocks_residual" => {
                for (from, to) in self.table(0).into_iter().zip(self.table(2)) {
                    self.read_context((1, 16), from);
                    self.read_context((4, 0), to);
                    self.encode(self.inputs(1, from).0, to, 3, 5);
                }
            }
            "encode_tiles" => {
                for tensor in self.table(0) {
                    self.encode(vec![self.values(1, tensor)], tensor, 2, 3);
                }
            }
            "recode_tiles" => {
                for (from, to) in self.table(0).into_iter().zip(self.table(2)) {
                    self.encode(self.inputs(1, from).0, to, 3, 4);
                }
            }
            "measure_spans" => {
                let tensor = self.spans(TALL_THREADS * 8 * self.wide, 0);
                let mut inputs = vec![self.values(3, tensor)];
                inputs.extend(self.residuals(4, tensor)[0]);
                self.hash(&inputs, &[self.sums(6, tensor)]);
            }
            "bound_columns" => {
                let tensor = self.matrix(self.argument(0));
                assert_eq!(self.launch.thread_blocks, tensor.len / tensor.unit_len);
                self.hash(&[self.sums(3, tensor)], &[self.packed(4, tensor)]);
            }
            "encode_spans" => {
                let tensor = self.spans(TALL_THREADS * 8 * self.wide, 0);
                self.encode(
                    vec![self.values(2, tensor), self.packed(4, tensor)],
                    tensor,
                    3,
                    4,
                );
            }
            "decode_spans" | "accumulate_spans" | "sum_spans" => {
                self.decode(self.spans(TALL_THREADS * 128 / self.wide, 32), 2, 3);
            }
            "measure_columns" => {
                let [values, levels] = [1, 2].map(|index| self.argument(index).take(8));
                for [start, stride, shard_rows, rows, len, first_level, ..] in self.matrices() {
                    for shard in 0..rows / shard_rows {
                        let address = values + (start + shard * stride) * self.element;
                        self.memory.read(address, shard_rows * len * self.element);
                    }
                    self.memory
                        .write(levels + first_level, &vec![0; len.div_ceil(8) * 4]);
                }
            }
            "merge_levels" => {
                let [inputs, len, levels] = [0, 1, 3].map(|index| self.argument(index).take(8));
                self.memory.read(inputs, len * self.argument(2).take(4));
                self.memory.write(levels, &vec![0; len]);
            }
            "column_factors" => {
                let [inputs, stride, table] = [1, 2, 4].map(|index| self.argument(index).take(8));
                self.memory.read(inputs, stride * self.argument(3).take(4));
                for [.., len, _, first_factor, _] in self.matrices() {
                    self.memory
                        .write(table + 4 * first_factor, &vec![0; 4 * factors_len(len)]);
                }
            }
            "plan_lossless" => {
                let plan = self.read_lossless();
                self.memory
                    .write(plan, &vec![0; 8 + 16 * self.launch.thread_blocks]);
            }
            "encode_lossless" => {
                let plan = self.read_lossless();
                self.memory.read(plan, 8 + 16 * self.launch.thread_blocks);
                let [packed, words] = [5, 6].map(|index| self.argument(index).take(8));
                self.memory.write(packed, &vec![0; 4 * words]);
            }
            "decode_lossless" => {
                let [packed, len, values, count, refused] =
                    [1, 2, 3, 4, 6].map(|index| self.argument(index).take(8));
                assert!(len >= 4 * self.launch.thread_blocks);
                self.memory.read(packed, len);
                self.memory
                    .write(values, &vec![0; count * self.argument(0).take(4)]);
                self.memory.write(refused, &[0; 4]);
            }
            other => panic!("the kernel {other} has no stand-in"),
        }
    }

    fn argument(&self, index: usize) -> Fields<'_> {
        Fields(&self.launch.arguments[index])
    }

    /// Reads the values and the base of a lossless encode, and gives the address of its plan.
    fn read_lossless(&mut self) -> usize {
        let [values, base, count, plan] = [1, 2, 3, 4].map(|index| self.argument(index).take(8));
        assert_eq!(
            count.div_ceil(64 * self.launch.threads),
            self.launch.thread_blocks
        );
        for address in [values, base].into_iter().filter(|&address| address != 0) {
            self.memory.read(address, count * self.argument(0).take(4));
        }
        plan
    }

    /// Uses what the `Context` at this byte of an argument points to.
    fn read_context(&mut self, (index, at): (usize, usize), tensor: Tensor) {
        let [_, _, steps, table] = Fields(&self.launch.arguments[index][at..at + 32]).all([8; 4]);
        if steps != 0 {
            self.memory.read(steps, 8);
        }
        if let Some([first, len]) = tensor.factors.filter(|_| table != 0) {
            // Only in an `Inputs` does a `Context` come after other fields.
            let [.., count, _, stride] = match at {
                0 => [1; 10],
                _ => self.argument(index).all(INPUTS),
            };
            for input in 0..count {
                self.memory
                    .read(table + 4 * (first + input * stride), 4 * len);
            }
        }
    }

    /// The fields of each matrix whose columns have scales. Every span of 256 columns needs a thread block.
    fn matrices(&self) -> Vec<[usize; 8]> {
        let all = self.launch.arguments[0]
            .chunks(48)
            .map(|bytes| Fields(bytes).all([8, 8, 8, 8, 4, 4, 4, 4]));
        let used = Vec::from_iter(all.filter(|matrix| matrix[4] > 0));
        let spans = self.launch.thread_blocks / used.len();
        assert!(used.iter().all(|matrix| matrix[4] <= 256 * spans));
        used
    }

    /// The tensors of a `Table`. Every run of blocks, or every tile, needs a worker.
    fn table(&mut self, index: usize) -> Vec<Tensor> {
        let table = &self.launch.arguments[index];
        let (only, rest) = table.split_at(table.len() - 32);
        let [list, count, workers, run] = Fields(rest).all([8; 4]);
        let entries = match count {
            1 => only.to_vec(),
            _ => self.memory.read(list, count * only.len()),
        };
        let (launch, mut next_worker) = (self.launch, 0);
        let has_tiles = launch.kernel.ends_with("_tiles");
        let tensors = entries.chunks(only.len()).map(|entry| {
            let (head, format) = entry.split_at(40);
            let [first_worker, address, offset, len, packed_offset] = Fields(head).all([8; 5]);
            let (tensor, each) = match has_tiles {
                true => self.tiles(format),
                false => (self.blocks(len, format), BLOCK * run),
            };
            assert_eq!((first_worker, len), (next_worker, tensor.len));
            next_worker += len.div_ceil(each);
            let starts = [address, offset, packed_offset];
            Tensor { starts, ..tensor }
        });
        let tensors = tensors.collect();
        assert_eq!(workers, next_worker);
        if launch.kernel.ends_with("_in_teams") {
            // Each quad of a block needs a thread, and each warp a slot for its transpose and its term.
            assert!(run == 1 && (BLOCK / 4..=2 * BLOCK / self.wide).contains(&launch.threads));
            assert_eq!(
                launch.shared_bytes,
                launch.threads / 32 * (BLOCK * self.wide).max(32 * 36 * 4)
            );
        }
        if has_tiles || launch.kernel.ends_with("_in_teams") {
            assert_eq!(launch.thread_blocks, workers);
        } else {
            assert_eq!(
                (launch.thread_blocks, launch.threads),
                (workers.div_ceil(4), 128)
            );
        }
        tensors
    }

    fn blocks(&self, len: usize, format: &[u8]) -> Tensor {
        let [_, bits, _, row_bytes, first_factor, row_len, ..] =
            Fields(format).all([8, 4, 4, 4, 4, 8, 8, 8]);
        let block = row_bytes + 4 + BLOCK / 8 * bits;
        let (packed_len, packed_unit) = match bits == 8 * self.wide {
            true => (len * self.wide, BLOCK * self.wide),
            false => (len.div_ceil(BLOCK) * block, block),
        };
        Tensor {
            len,
            unit_len: BLOCK,
            starts: [0; 3],
            packed_len,
            packed_unit,
            factors: (first_factor != u32::MAX as usize)
                .then_some([first_factor, factors_len(row_len)]),
        }
    }

    fn matrix(&self, fields: Fields<'_>) -> Tensor {
        let [rows, columns, words, ..] = fields.all([8, 8, 8, 4, 4]);
        let packed_unit = (2 + words) * self.wide;
        Tensor {
            len: rows * columns,
            unit_len: rows,
            starts: [0; 3],
            packed_len: columns * packed_unit,
            packed_unit,
            factors: None,
        }
    }

    /// A `Matrix` and the `Tiling` after it, which must fit the threads, and the shared memory as
    /// `tile_of` cuts it. The number is that of a tile's values.
    fn tiles(&self, format: &[u8]) -> (Tensor, usize) {
        let (matrix, tiling) = format.split_at(32);
        let (tensor, [columns, team, _]) =
            (self.matrix(Fields(matrix)), Fields(tiling).all([4; 3]));
        assert!(columns.max(team) <= self.launch.threads);
        let slots = 4 * (columns + columns.max(32)) + 31 + columns * tensor.unit_len;
        assert!(
            slots.next_multiple_of(4) * self.wide <= self.launch.shared_bytes,
            "a tile leaves shared memory"
        );
        (tensor, columns * tensor.unit_len)
    }

    /// A `Matrix` whose columns are cut into spans of `span_len` values, which may start up to
    /// `margin` words early and are then kept in shared memory.
    fn spans(&self, span_len: usize, margin: usize) -> Tensor {
        let [_, columns, words, bits, _] = self.argument(0).all([8, 8, 8, 4, 4]);
        let (spans, span_words) = (self.argument(1).take(4), span_len * bits / (8 * self.wide));
        assert_eq!(
            (self.launch.thread_blocks, self.launch.threads),
            (spans * columns, TALL_THREADS)
        );
        assert!(
            spans * span_words >= words + margin.saturating_sub(1),
            "some words have no span"
        );
        assert!(
            margin == 0 || (margin + span_words) * self.wide <= self.launch.shared_bytes,
            "a span leaves shared memory"
        );
        self.matrix(self.argument(0))
    }

    fn values(&self, index: usize, tensor: Tensor) -> Area {
        Area {
            address: self.argument(index).take(8) + tensor.starts[0],
            len: tensor.len * self.element,
            unit: tensor.unit_len * self.element,
        }
    }

    /// The old and the new residual.
    fn residuals(&self, index: usize, tensor: Tensor) -> [Option<Area>; 2] {
        self.argument(index).all([8; 2]).map(|base| {
            (base != 0).then_some(Area {
                address: base + tensor.starts[1] * self.wide,
                len: tensor.len * self.wide,
                unit: tensor.unit_len * self.wide,
            })
        })
    }

    fn packed(&self, index: usize, tensor: Tensor) -> Area {
        let address = self.argument(index).take(8) + tensor.starts[2];
        assert!(address.is_multiple_of(4), "packed words are not aligned");
        Area {
            address,
            len: tensor.packed_len,
            unit: tensor.packed_unit,
        }
    }

    /// The packed buffers of an `Inputs`, and whether their sum is added to the output.
    fn inputs(&self, index: usize, tensor: Tensor) -> (Vec<Area>, bool) {
        let [_, stride, .., count, accumulate, _] = self.argument(index).all(INPUTS);
        let first = self.packed(index, tensor);
        let input = |input| Area {
            address: first.address + input * stride,
            ..first
        };
        // These kernels ignore what their names do not promise.
        let (count, accumulate) = match self.launch.kernel.as_str() {
            "decode_blocks" | "decode_spans" => (1, 0),
            "accumulate_spans" => (1, 1),
            "decode_tiles" => (1, accumulate),
            _ => (count, accumulate),
        };
        ((0..count).map(input).collect(), accumulate != 0)
    }

    /// The scratch in which each span of a tall column leaves its sums.
    fn sums(&self, index: usize, tensor: Tensor) -> Area {
        let unit = self.argument(1).take(4) * TALL_SUMS_BYTES;
        let (address, len) = (
            self.argument(index).take(8),
            tensor.len / tensor.unit_len * unit,
        );
        Area { address, len, unit }
    }

    fn encode(&mut self, mut inputs: Vec<Area>, tensor: Tensor, residuals: usize, packed: usize) {
        let mut outputs = vec![self.packed(packed, tensor)];
        if !self.launch.kernel.ends_with("_blocks") {
            let [old, new] = self.residuals(residuals, tensor);
            inputs.extend(old);
            outputs.extend(new);
        }
        self.hash(&inputs, &outputs);
    }

    fn decode(&mut self, tensor: Tensor, inputs: usize, values: usize) {
        let ((mut inputs, accumulate), values) =
            (self.inputs(inputs, tensor), self.values(values, tensor));
        inputs.extend(accumulate.then_some(values));
        self.hash(&inputs, &[values]);
    }

    fn hash(&mut self, inputs: &[Area], outputs: &[Area]) {
        let mut units = vec![DefaultHasher::new(); inputs[0].len.div_ceil(inputs[0].unit)];
        for input in inputs {
            let bytes = self.memory.read(input.address, input.len);
            (bytes.chunks(input.unit).zip(&mut units)).for_each(|(bytes, unit)| bytes.hash(unit));
        }
        for output in outputs {
            let pattern =
                |unit: &DefaultHasher| unit.finish().to_le_bytes().repeat(output.unit.div_ceil(8));
            let units: Vec<_> = units.iter().map(pattern).collect();
            let units: Vec<_> = units.iter().map(|bytes| &bytes[..output.unit]).collect();
            self.memory
                .write(output.address, &units.concat()[..output.len]);
        }
    }
}
