//! Finds a kernel's name and arguments in the code object that ROCr's loader has put in GPU memory.
//!
//! The loader copies an ELF file's segments whole. The first holds the file's header, its symbols,
//! its metadata and the kernels' descriptors. LLVM's "User Guide for AMDGPU Backend" gives the format.

use elf::dynamic::DynamicTable;
use elf::endian::LittleEndian;
use elf::file::{Class, FileHeader};
use elf::hash::SysVHashHeader;
use elf::note::{Note, NoteIterator};
use elf::parse::ParseAt;
use elf::segment::SegmentTable;
use elf::string_table::StringTable;
use elf::symbol::SymbolTable;
use elf::{abi, symbol};
use serde::Deserialize;

use crate::driver::PAGE;
use crate::driver::engine::bus::Bus;

const NT_AMDGPU_METADATA: u64 = 32;
/// What ends the symbol of a kernel's descriptor.
const DESCRIPTOR_SUFFIX: &str = ".kd";
/// A code object's descriptors lie within this much of its start.
const MOST_BYTES: u64 = 256 << 20;

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "amdhsa.kernels")]
    kernels: Vec<KernelMetadata>,
}

#[derive(Deserialize)]
struct KernelMetadata {
    #[serde(rename = ".symbol")]
    symbol: String,
    #[serde(rename = ".args", default)]
    arguments: Vec<Argument>,
}

#[derive(Deserialize)]
pub(super) struct Argument {
    #[serde(rename = ".offset")]
    pub offset: u32,
    #[serde(rename = ".size")]
    pub bytes: u32,
    #[serde(rename = ".value_kind")]
    kind: String,
}

/// A kernel of a loaded code object.
pub(super) struct Symbol {
    pub name: String,
    /// Those that its source declares. They are read only in a code object of HIP's own.
    pub arguments: Option<Vec<Argument>>,
    /// The addresses and bytes of its entry among the symbols, and of its name.
    evidence: [(u64, Vec<u8>); 2],
}

impl Symbol {
    /// The kernel whose descriptor is at this address.
    pub fn find(bus: &Bus<'_>, descriptor: u64) -> Option<Self> {
        let lowest = (bus.mapping(descriptor)?.start).max(descriptor.saturating_sub(MOST_BYTES));
        let pages = (lowest / PAGE..=descriptor / PAGE)
            .rev()
            .map(|it| it * PAGE);
        let magic = u32::from_le_bytes(abi::ELFMAGIC);
        let mut bases = pages.filter(|&page| bus.load_u32(page).is_ok_and(|it| it == magic));
        bases.find_map(|base| Self::in_object(bus, base, descriptor - base))
    }

    /// Another code object may have been loaded where it was.
    pub fn is_still_loaded(&self, bus: &Bus<'_>) -> bool {
        let holds = |(address, bytes): &(u64, Vec<u8>)| {
            (bus.read_vec(*address, bytes.len() as u64)).is_ok_and(|now| now == *bytes)
        };
        self.evidence.iter().all(holds)
    }

    fn in_object(bus: &Bus<'_>, base: u64, descriptor_offset: u64) -> Option<Self> {
        let (endian, class) = (LittleEndian, Class::ELF64);
        // The linker puts the tables before the descriptors.
        let image = bus.read_vec(base, descriptor_offset).ok()?;
        let from = |offset: u64| image.get(offset as usize..);
        let identity = elf::file::parse_ident(image.get(..abi::EI_NIDENT)?).ok()?;
        let header = FileHeader::<LittleEndian>::parse_tail(identity, &image[abi::EI_NIDENT..]);
        let header = header.ok().filter(|it| it.e_machine == abi::EM_AMDGPU)?;
        let segments = SegmentTable::new(endian, class, from(header.e_phoff)?);
        let segments = Vec::from_iter(segments.iter().take(header.e_phnum.into()));

        let dynamic = segments.iter().find(|it| it.p_type == abi::PT_DYNAMIC)?;
        let dynamic = bus.read_vec(
            base.wrapping_add(dynamic.p_vaddr),
            dynamic.p_filesz.min(PAGE),
        );
        let dynamic = dynamic.ok()?;
        let table = |tag| {
            let mut entries = DynamicTable::new(endian, class, &dynamic).iter();
            Some(entries.find(|it| it.d_tag == tag)?.d_ptr())
        };
        let (symbols, names) = (table(abi::DT_SYMTAB)?, table(abi::DT_STRTAB)?);
        let hashes = SysVHashHeader::parse_at(endian, class, &mut 0, from(table(abi::DT_HASH)?)?);
        let all = SymbolTable::new(endian, class, from(symbols)?).iter();
        let strings = StringTable::new(from(names)?);
        let mut all = all.take(hashes.ok()?.nchain as usize).zip(0..);
        let (name_offset, index, full_name) = all.find_map(|(it, index): (_, u64)| {
            let name = (it.st_value == descriptor_offset).then(|| strings.get(it.st_name as usize));
            let name = name?.ok().filter(|it| it.ends_with(DESCRIPTOR_SUFFIX))?;
            Some((names + u64::from(it.st_name), index, name))
        })?;

        let notes = segments.iter().filter(|it| it.p_type == abi::PT_NOTE);
        let notes = notes.filter_map(|it| from(it.p_vaddr)?.get(..it.p_filesz as usize));
        let notes = notes.flat_map(|bytes| NoteIterator::new(endian, class, 4, bytes));
        let entry_bytes = symbol::Symbol::size_for(class);
        let evidence =
            |offset: u64, bytes: usize| Some((base + offset, from(offset)?.get(..bytes)?.to_vec()));
        Some(Self {
            name: full_name.strip_suffix(DESCRIPTOR_SUFFIX)?.to_owned(),
            arguments: built_in_arguments(full_name, notes),
            evidence: [
                evidence(symbols + index * entry_bytes as u64, entry_bytes)?,
                evidence(name_offset, full_name.len() + 1)?,
            ],
        })
    }
}

/// The declared arguments of `symbol`, if the notes are those of HIP's own code object.
fn built_in_arguments<'n>(
    symbol: &str,
    mut notes: impl Iterator<Item = Note<'n>>,
) -> Option<Vec<Argument>> {
    // The metadata of a library's code object can take megabytes.
    symbol.strip_prefix(super::hip::PREFIX)?;
    let metadata: Metadata = notes.find_map(|note| match note {
        Note::Unknown(it) if it.n_type == NT_AMDGPU_METADATA => rmp_serde::from_slice(it.desc).ok(),
        _ => None,
    })?;
    let symbols = metadata.kernels.iter();
    let names = symbols.map(|it| it.symbol.trim_end_matches(DESCRIPTOR_SUFFIX));
    if !super::hip::is_whole_set(&Vec::from_iter(names)) {
        return None;
    }
    let mut kernel = (metadata.kernels.into_iter()).find(|it| it.symbol == symbol)?;
    (kernel.arguments).retain(|it| !it.kind.starts_with("hidden_"));
    Some(kernel.arguments)
}
