//! What a cubin, which is an ELF file, says about itself. Nothing here needs a GPU.

use elf::ElfBytes;
use elf::abi::{EM_CUDA, SHN_UNDEF, STT_FUNC, STT_OBJECT};
use elf::endian::LittleEndian;

use crate::Arch;

/// The flag in `st_other` that marks a kernel, as opposed to a device function.
const STO_CUDA_ENTRY: u8 = 0x10;
/// The symbol type that some linked variables have in place of `STT_OBJECT`.
const STT_CUDA_OBJECT: u8 = 13;

#[derive(Debug)]
pub(crate) struct CubinInfo {
    pub(crate) arch: Arch,
    pub(crate) kernels: Vec<String>,
    pub(crate) globals: Vec<String>,
}

impl CubinInfo {
    /// Also proves that the file is whole, which the driver cannot, as it is not told the length.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        Self::read(bytes).map_err(|error| format!("it is not a whole cubin ({error})"))
    }

    fn read(bytes: &[u8]) -> Result<Self, Box<dyn std::error::Error>> {
        let file = ElfBytes::<LittleEndian>::minimal_parse(bytes)?;
        if file.ehdr.e_machine != EM_CUDA {
            return Err("an ELF file for another processor".into());
        }
        for section in file.section_headers().into_iter().flatten() {
            // NVIDIA's own section types include some that take no room in the file.
            if section.sh_type < elf::abi::SHT_LOPROC {
                file.section_data(&section)?;
            }
        }
        // Version 8 of NVIDIA's ELF ABI moved the architecture up by one byte.
        let shift = if file.ehdr.abiversion >= 8 { 8 } else { 0 };
        let arch = Arch::sm((file.ehdr.e_flags >> shift) & 0xff);

        let (mut kernels, mut globals) = (Vec::new(), Vec::new());
        let (symbols, names) = file.symbol_table()?.ok_or("no symbol table")?;
        for symbol in symbols.iter().filter(|symbol| symbol.st_shndx != SHN_UNDEF) {
            let name = names.get(symbol.st_name as usize)?;
            match symbol.st_symtype() {
                STT_FUNC if symbol.st_other & STO_CUDA_ENTRY != 0 => kernels.push(name.to_owned()),
                STT_OBJECT | STT_CUDA_OBJECT if !is_internal(name) => globals.push(name.to_owned()),
                _ => {}
            }
        }
        kernels.sort_unstable();
        globals.sort_unstable();
        Ok(Self {
            arch,
            kernels,
            globals,
        })
    }
}

/// Whether the compiler made this variable for itself, or for the inside of a function.
fn is_internal(name: &str) -> bool {
    name.starts_with(['.', '$'])
        || name.starts_with("__nv_")
        || name.starts_with("_ZZ")
        || name.contains("_INTERNAL_")
}
