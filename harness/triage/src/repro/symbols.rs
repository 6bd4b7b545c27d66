//! Made-up results for calls that are only printed, and the C variables that stand for them.
//!
//! Each result is a number far from every other, so an address that the model derives from one can
//! be written as that variable and an offset.

use std::collections::{BTreeMap, HashMap};

use hsa_stress_model::ADDRESS_SPACE_BYTES;

use super::code::Identifiers;
use super::fold::term;

/// The distance between results, which is also their alignment.
const GAP: u64 = 1 << 40;
/// Stands for the offset of an exported block in its dma-buf, which only the program will know.
pub const DMABUF_OFFSET: u64 = GAP / 4;

/// The C type of a variable.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CType {
    #[default]
    Pointer,
    Handle,
    Descriptor,
    IpcHandle,
    Signal,
    Size,
    /// Whether a call that makes nothing has worked.
    Flag,
}

/// One result of a call.
#[derive(Debug, Clone, Default)]
pub struct Symbol {
    pub c_type: CType,
    /// The element of an array that holds it.
    pub value: String,
    /// The same as a number, which is 0 if the call made nothing.
    pub word: String,
    /// The conditions under which there is such an object.
    pub guards: Vec<String>,
    pub bytes: u64,
    /// For a dma-buf and its imports, the variable that [`DMABUF_OFFSET`] stands for.
    pub offset: Option<String>,
    /// For a dma-buf, how far that variable is past the start of the exported block.
    pub part_start: u64,
}

impl Symbol {
    /// Where in a dma-buf its block starts.
    pub fn block_offset(self) -> Option<String> {
        self.offset.map(|variable| match self.part_start {
            0 => variable,
            start => format!("{variable} - {start}"),
        })
    }
}

#[derive(Default)]
pub struct Symbols {
    identifiers: Identifiers,
    /// The name and the length of the array for what each line makes.
    arrays: BTreeMap<(u32, CType), (String, i64)>,
    by_result: BTreeMap<u64, Symbol>,
    next: u64,
    /// The end, the handle and the guards of each mapping, by its start.
    mappings: BTreeMap<u64, (u64, u64, Vec<String>)>,
    /// The variables that hold sizes which depend on the machine, by their value on this one.
    pub sizes: HashMap<u64, String>,
}

impl Symbols {
    /// A new element of the array for a line, which is named after `name`.
    pub fn declare<'n>(
        &mut self,
        line: u32,
        c_type: CType,
        name: impl FnOnce() -> &'n str,
    ) -> Symbol {
        let array = self.arrays.entry((line, c_type));
        let (name, length) = array.or_insert_with(|| (self.identifiers.like(name()), 0));
        let value = format!("{name}[{}]", term(*length));
        *length += 1;
        Symbol {
            c_type,
            word: match c_type {
                CType::Handle | CType::Signal => format!("{value}.handle"),
                CType::IpcHandle => format!("*(uint64_t *){value}.handle"),
                _ => value.clone(),
            },
            value,
            ..Symbol::default()
        }
    }

    /// A result for an object of `bytes`. Taken as a descriptor, `result + 1` is a valid one.
    pub fn bind(&mut self, symbol: Symbol, bytes: u64) -> u64 {
        let result = self.next.wrapping_add(GAP);
        self.next = result.wrapping_add(bytes.min(ADDRESS_SPACE_BYTES).next_multiple_of(GAP));
        self.by_result.insert(result, Symbol { bytes, ..symbol });
        result
    }

    /// The result that a number was derived from, and how far from it that is.
    pub fn find(&self, number: u64) -> Option<(&Symbol, i64)> {
        let (&start, symbol) = self
            .by_result
            .range(..number.saturating_add(GAP / 2))
            .next_back()?;
        Some((symbol, number.wrapping_sub(start) as i64))
    }

    pub fn map(&mut self, range: std::ops::Range<u64>, handle: u64, guards: Vec<String>) {
        self.mappings
            .insert(range.start, (range.end, handle, guards));
    }

    pub fn unmap(&mut self, range: std::ops::Range<u64>) {
        self.mappings.extract_if(range, |_, _| true).count();
    }

    /// The handle that is mapped at an address, and the conditions under which it is.
    pub fn mapping_at(&self, address: u64) -> Option<(u64, &[String])> {
        let (_, (end, handle, guards)) = self.mappings.range(..=address).next_back()?;
        (address < *end).then_some((*handle, guards))
    }

    /// The name of every variable.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.arrays.values().map(|(name, _)| name.as_str())
    }

    /// The declarations, and `code` with each array of one element made a plain variable.
    pub fn finish(&self, mut code: String) -> (String, String) {
        let mut declarations = String::new();
        for ((_, c_type), (name, length)) in &self.arrays {
            let c_type = match c_type {
                CType::Pointer => "void *",
                CType::Handle => "hsa_amd_vmem_alloc_handle_t ",
                CType::Descriptor | CType::Flag => "int ",
                CType::IpcHandle => "hsa_amd_ipc_memory_t ",
                CType::Signal => "hsa_signal_t ",
                CType::Size => "size_t ",
            };
            declarations += &if *length == 1 {
                code = replace_word(&code, &format!("{name}[0]"), name);
                format!("static {c_type}{name};\n")
            } else {
                format!("static {c_type}{name}[{length}];\n")
            };
        }
        (declarations, code)
    }
}

/// Replaces `old` wherever it is not the end of a longer name.
fn replace_word(code: &str, old: &str, new: &str) -> String {
    let pieces = code
        .split_inclusive(old)
        .map(|piece| match piece.strip_suffix(old) {
            Some(before) if !before.ends_with(char::is_alphabetic) => format!("{before}{new}"),
            _ => piece.to_owned(),
        });
    pieces.collect()
}
