//! The stack of a thread that crashed or hung, from the raw addresses that it left.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hsa_stress_protocol::crash_record::{self, word};
use hsa_stress_protocol::results::Frame;

use crate::symbols::Symbols;

/// Stands for the library of an address that lies in none.
const NO_LIBRARY: &str = "[no library]";

/// What the first thread to receive a fatal signal [recorded](crash_record).
pub struct CrashRecord {
    pub signal: i32,
    pub thread_id: u32,
    addresses: Vec<u64>,
    maps: Vec<u8>,
}

/// A line of `/proc/PID/maps`.
struct Mapping<'m> {
    range: Range<u64>,
    /// Where it starts in its file.
    position: u64,
    path: &'m Path,
}

impl<'m> Mapping<'m> {
    fn parse(line: &'m [u8]) -> Option<Self> {
        let fields = Vec::from_iter(line.splitn(6, |&byte| byte == b' '));
        let [range, _, position, _, _, path] = fields[..] else {
            return None;
        };
        let (start, end) = str::from_utf8(range).ok()?.split_once('-')?;
        let number = |hex| u64::from_str_radix(hex, 16).ok();
        let path = Some(path.trim_ascii_start()).filter(|path| !path.is_empty())?;
        Some(Self {
            range: number(start)?..number(end)?,
            position: number(str::from_utf8(position).ok()?)?,
            path: Path::new(OsStr::from_bytes(path)),
        })
    }
}

impl CrashRecord {
    /// None, if no thread has received such a signal.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (words, maps) = bytes.split_at(crash_record::WORDS * 8);
        let words = Vec::from_iter(words.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        let addresses = words[word::FRAMES..].iter().copied();
        Some(Self {
            signal: Some(words[word::SIGNAL] as i32).filter(|&signal| signal != 0)?,
            thread_id: words[word::THREAD_ID] as u32,
            addresses: addresses.take(words[word::FRAME_COUNT] as usize).collect(),
            maps: maps.split(|&byte| byte == 0).next()?.to_vec(),
        })
    }

    /// The frames, from the innermost. They end where the program `caller`, if any, made its call.
    pub fn frames(&self, caller: Option<&Path>) -> Vec<Frame> {
        let lines = self.maps.split(|&byte| byte == b'\n');
        let mappings = Vec::from_iter(lines.filter_map(Mapping::parse));
        let mut symbols = Symbols::default();
        let places = Vec::from_iter(self.addresses.iter().map(|&address| {
            let Some(mapping) = mappings.iter().find(|it| it.range.contains(&address)) else {
                return (Path::new(NO_LIBRARY), address);
            };
            let position = address - mapping.range.start + mapping.position;
            let linked = symbols.address_of(mapping.path, position);
            (mapping.path, linked.unwrap_or(position))
        }));
        symbols.frames(&places, caller)
    }
}
