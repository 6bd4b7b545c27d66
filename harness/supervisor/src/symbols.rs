//! Turns an address within a library or a program into a frame, with the name of its function.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use elf::note::Note;
use elf::{ElfStream, abi};
use hsa_stress_protocol::results::Frame;

type Elf = ElfStream<AnyEndian, File>;

/// The files that frames lie in, each opened once.
#[derive(Default)]
pub struct Symbols(HashMap<PathBuf, Option<Elf>>);

impl Symbols {
    fn open(&mut self, path: &Path) -> Option<&mut Elf> {
        let open = || Elf::open_stream(File::open(path).ok()?).ok();
        self.0.entry(path.to_owned()).or_insert_with(open).as_mut()
    }

    /// The address that the linker gave to the byte at `position` of a file.
    pub fn address_of(&mut self, path: &Path, position: u64) -> Option<u64> {
        let mut segments = self.open(path)?.segments().iter();
        segments.find_map(|it| {
            let within = position.checked_sub(it.p_offset)?;
            (it.p_type == abi::PT_LOAD && within < it.p_filesz).then(|| it.p_vaddr + within)
        })
    }

    /// The frames at such addresses, from the innermost. They end where the program `caller`, if
    /// any, made its call.
    pub fn frames(&mut self, places: &[(&Path, u64)], caller: Option<&Path>) -> Vec<Frame> {
        let caller = caller.and_then(|path| path.canonicalize().ok());
        let is_callers = |(path, _): (&Path, u64)| Some(path) == caller.as_deref();
        // The innermost frames may be the program's too, in a callback.
        let is_call = |pair: &[_]| !is_callers(pair[0]) && is_callers(pair[1]);
        let last = places.windows(2).position(is_call);
        let kept = places.iter().take(last.map_or(usize::MAX, |last| last + 1));
        kept.map(|&(path, offset)| self.frame(path, offset))
            .collect()
    }

    /// Of a file that cannot be read, a frame has only the name.
    pub fn frame(&mut self, path: &Path, offset: u64) -> Frame {
        let name = path.file_name().unwrap_or(path.as_os_str());
        Frame {
            library: name.to_string_lossy().into_owned(),
            build_id: self.open(path).and_then(build_id),
            offset,
            function: self.open(path).and_then(|elf| function(elf, offset)),
        }
    }
}

fn build_id(elf: &mut Elf) -> Option<String> {
    let segments = elf.segments().clone();
    let mut notes = segments.iter().filter(|it| it.p_type == abi::PT_NOTE);
    notes.find_map(|segment| {
        (elf.segment_data_as_notes(segment).ok()?).find_map(|note| match note {
            Note::GnuBuildId(id) => Some(id.0.iter().map(|byte| format!("{byte:02x}")).collect()),
            _ => None,
        })
    })
}

/// The function whose code holds `address`. In a stripped library the nearest symbol is usually
/// that of another function, so being near is not enough.
fn function(elf: &mut Elf, address: u64) -> Option<String> {
    [Elf::symbol_table, Elf::dynamic_symbol_table]
        .into_iter()
        .find_map(|table| {
            let (symbols, names) = table(elf).ok()??;
            let holding = symbols.iter().filter(|it| {
                let within = address.checked_sub(it.st_value);
                it.st_symtype() == abi::STT_FUNC && within.is_some_and(|n| n < it.st_size)
            });
            // Of several names for one function, the public one is the shortest.
            let names = holding.filter_map(|it| names.get(it.st_name as usize).ok());
            names.min_by_key(|name| name.len()).map(demangle)
        })
}

fn demangle(symbol: &str) -> String {
    // A full symbol table keeps the version in the name.
    let symbol = symbol.split('@').next().unwrap_or(symbol);
    // Rust's older names are valid in C++ too, and are told apart by the hash that ends them.
    let rust = rustc_demangle::try_demangle(symbol).ok();
    let rust = rust.map(|name| (format!("{name:#}"), name.to_string()));
    let rust = rust.filter(|(short, with_hash)| short != with_hash || symbol.starts_with("_R"));
    let cpp = || {
        // Without this prefix, a C function called `f` would pass for the type `float`.
        let mangled = symbol.starts_with("_Z").then_some(symbol)?;
        cpp_demangle::Symbol::new(mangled).ok()?.demangle().ok()
    };
    (rust.map(|(short, _)| short).or_else(cpp)).unwrap_or_else(|| symbol.to_owned())
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn names_are_demangled_in_their_own_language() {
        for (symbol, name) in [
            ("f", "f"),
            ("hsa_init@@ROCR_1", "hsa_init"),
            (
                "_ZN4rocr4core7Runtime10FreeMemoryEPv",
                "rocr::core::Runtime::FreeMemory(void*)",
            ),
            ("_ZN3cpu5write17h0123456789abcdefE", "cpu::write"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }
}
