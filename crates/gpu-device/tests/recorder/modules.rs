//! A linker that compiles nothing. It reads from the PTX what a launch needs.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use super::Kernels;

/// One launch, with the bytes of each argument.
pub(crate) struct Launch {
    pub(crate) ptx: Arc<str>,
    pub(crate) kernel: String,
    pub(crate) thread_blocks: usize,
    pub(crate) threads: usize,
    pub(crate) shared_bytes: usize,
    pub(crate) arguments: Vec<Vec<u8>>,
}

#[derive(Clone)]
pub(super) struct Function {
    pub(super) ptx: Arc<str>,
    pub(super) name: String,
    pub(super) parameter_bytes: Vec<usize>,
    pub(super) most_threads: i32,
}

/// Handles of links, modules and functions are their positions in these lists, from 1.
#[derive(Default)]
pub(super) struct Linker {
    pub(super) links: Vec<(Arc<str>, Vec<u8>)>,
    pub(super) functions: Vec<Function>,
    pub(super) kernels: Option<Kernels>,
    pub(super) launches_before_refusal: Option<usize>,
}

pub(super) fn linker() -> MutexGuard<'static, Linker> {
    static LINKER: LazyLock<Mutex<Linker>> = LazyLock::new(Mutex::default);
    LINKER.lock().unwrap()
}

/// Each kernel's name, and its text between the parameters' opening bracket and its body.
fn entries(ptx: &str) -> impl Iterator<Item = (&str, &str)> {
    let heads = ptx.split(".entry ").skip(1);
    heads.map(|text| text.split_once('{').unwrap().0.split_once('(').unwrap())
}

impl Function {
    pub(super) fn find(ptx: &Arc<str>, name: &str) -> Self {
        let (_, head) = entries(ptx).find(|entry| entry.0 == name).unwrap();
        let number = |text: &str| -> usize {
            let mut numbers = text.split(|letter: char| !letter.is_ascii_digit());
            numbers.find_map(|digits| digits.parse().ok()).unwrap()
        };
        // A parameter is either `.u64 name` or `.align 8 .b8 name[120]`.
        let bytes = |parameter: &str| match parameter.split_once('[') {
            Some((_, len)) => number(len),
            None => number(parameter) / 8,
        };
        Self {
            ptx: ptx.clone(),
            name: name.to_owned(),
            parameter_bytes: head.split(".param ").skip(1).map(bytes).collect(),
            most_threads: head.split(".maxntid").nth(1).map_or(1024, number) as i32,
        }
    }
}

/// Where [`cubin`] keeps the link's handle: in the ELF header's entry point.
pub(super) const HANDLE_OFFSET: usize = 24;

/// An ELF file for `sm_90` that has nothing but a symbol for each kernel.
pub(super) fn cubin(ptx: &str, handle: usize) -> Vec<u8> {
    const HEADER: usize = 64;
    const SYMBOL: usize = 24;
    // Each field is a value and its size in bytes.
    let pack = |fields: &[(usize, usize)]| -> Vec<u8> {
        let bytes = |&(value, size): &(usize, usize)| value.to_le_bytes().into_iter().take(size);
        fields.iter().flat_map(bytes).collect()
    };
    let (mut symbols, mut names) = (vec![0; SYMBOL], vec![0]);
    for (name, _) in entries(ptx) {
        // A global function, marked as a kernel, in section 1.
        symbols.extend(pack(&[(names.len(), 4), (0x12, 1), (0x10, 1), (1, 2)]));
        symbols.extend([0; 16]);
        names.extend(name.bytes().chain([0]));
    }
    let section = |kind, offset, len, link, entry| {
        let place = pack(&[(0, 4), (kind, 4), (0, 8), (0, 8), (offset, 8), (len, 8)]);
        [place, pack(&[(link, 4), (0, 4), (1, 8), (entry, 8)])].concat()
    };
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec(),
        // An executable for CUDA, whose three section headers follow this header.
        pack(&[(2, 2), (190, 2), (1, 4), (handle, 8), (0, 8), (HEADER, 8)]),
        pack(&[(90, 4), (HEADER, 2), (0, 4), (HEADER, 2), (3, 2), (0, 2)]),
        vec![0; HEADER],
        section(2, 4 * HEADER, symbols.len(), 2, SYMBOL),
        section(3, 4 * HEADER + symbols.len(), names.len(), 0, 0),
        symbols,
        names,
    ]
    .concat()
}
