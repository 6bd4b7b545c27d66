//! The references that `/proc` shows, on any device: mappings, descriptors and threads.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::time::{Duration, Instant};

use hsa_stress_leak::THREAD_TIMEOUT;
use hsa_stress_protocol::results::Reference;
use hsa_stress_scenario::Call;
use rangemap::RangeMap;
use rustix::fs::Dir;

use super::{Holdings, Invocation};

/// Waits until every other thread sleeps, or for as long as one may take to finish.
pub fn await_other_threads() {
    let is_runnable = |task: &fs::DirEntry| {
        let status = fs::read_to_string(task.path().join("status"));
        status.is_ok_and(|it| it.contains("\nState:\tR"))
    };
    let tasks = || fs::read_dir("/proc/self/task").into_iter().flatten();
    let started = Instant::now();
    while tasks().flatten().filter(is_runnable).count() > 1 && started.elapsed() < THREAD_TIMEOUT {
        std::thread::sleep(Duration::from_micros(20));
    }
}

/// What a range of addresses shows. Its permissions are no part of that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Backing {
    kind: Reference,
    /// Whether it is a GPU's memory.
    pub is_device: bool,
    inode: u64,
    /// Its offset in the file, less its address.
    shift: u64,
}

fn is_device(path: &str) -> bool {
    path.contains("/dev/dri/") || path.contains("dmabuf")
}

/// A line of `/proc/self/maps`, unless it is the heap or the stack, which have counters of their own.
fn parse_mapping(line: &str) -> Option<(Range<u64>, Backing)> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let [range, permissions, offset, _, inode, path] = *Vec::from_iter(line.splitn(6, ' ')) else {
        return None;
    };
    let (start, end) = range.split_once('-')?;
    let (range, inode, path) = (hex(start)?..hex(end)?, inode.parse().ok()?, path.trim());
    let kind = match path {
        "[heap]" | "[stack]" => return None,
        _ if inode == 0 => Reference::AnonymousMapping,
        _ if path.starts_with("/dev/zero") && permissions.ends_with('s') => {
            Reference::SharedAnonymousMapping
        }
        _ => Reference::CpuMapping,
    };
    let shift = hex(offset)?.wrapping_sub(range.start) * u64::from(inode != 0);
    let backing = Backing {
        kind,
        is_device: is_device(path),
        inode,
        shift,
    };
    Some((range, backing))
}

/// A stretch of the memory map that has changed, as it was and as it is.
pub struct Remapped {
    before: RangeMap<u64, Backing>,
    after: RangeMap<u64, Backing>,
}

/// The process's memory map, as of the last look.
pub struct MemoryMap {
    file: File,
    text: String,
}

impl MemoryMap {
    pub fn open() -> io::Result<Self> {
        let (file, text) = (File::open("/proc/self/maps")?, String::new());
        Ok(Self { file, text })
    }

    /// What has changed since the last look.
    pub fn look(&mut self) -> Option<Remapped> {
        let mut bytes = Vec::with_capacity(self.text.len() * 2);
        self.file.rewind().ok()?;
        self.file.read_to_end(&mut bytes).ok()?;
        let old = std::mem::replace(&mut self.text, String::from_utf8_lossy(&bytes).into_owned());
        // A call changes a few of thousands of lines, and parsing them all would take the most time.
        let (old, new) = (
            Vec::from_iter(old.lines()),
            Vec::from_iter(self.text.lines()),
        );
        let (mut before, mut after) = (RangeMap::new(), RangeMap::new());
        let (mut old, mut new) = (old.into_iter().peekable(), new.into_iter().peekable());
        let start = |line: &&str| u64::from_str_radix(line.split_once('-')?.0, 16).ok();
        while old.peek().or(new.peek()).is_some() {
            if old.peek() == new.peek() {
                (_, _) = (old.next(), new.next());
            } else if new
                .peek()
                .is_none_or(|new| old.peek().is_some_and(|old| start(old) <= start(new)))
            {
                before.extend(old.next().and_then(parse_mapping));
            } else {
                after.extend(new.next().and_then(parse_mapping));
            }
        }
        Some(Remapped { before, after })
    }
}

/// Which mappings are references, and when one has gone.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// Addresses, whatever is later mapped over them.
    Addresses,
    Mappings,
    DeviceMappings,
}

/// The calls that made the mappings of one [`Scope`].
pub struct Mappings {
    scope: Scope,
    makers: RangeMap<u64, (Reference, Invocation)>,
}

impl Mappings {
    pub fn new(scope: Scope) -> Self {
        let makers = RangeMap::new();
        Self { scope, makers }
    }

    /// The parts of `these` that `those` lack, on the two sides of a call.
    fn only_in(
        &self,
        during: Option<Invocation>,
        these: &RangeMap<u64, Backing>,
        those: &RangeMap<u64, Backing>,
    ) -> Vec<(Range<u64>, Reference)> {
        // A stop gives its addresses up, so what lies there afterwards is new.
        let is_stop = during.is_some_and(|it| it.origin.call == Call::ShutDown);
        let mut only = these.clone();
        for (range, other) in those.iter() {
            for (own_range, own) in these.overlapping(range) {
                if (self.scope == Scope::Addresses && !is_stop) || own == other {
                    only.remove(common(range, own_range));
                }
            }
        }
        let counts = |it: &Backing| it.is_device || self.scope != Scope::DeviceMappings;
        let only = only.into_iter().filter(|(_, it)| counts(it));
        only.map(|(range, it)| (range, it.kind)).collect()
    }

    pub fn apply(&mut self, change: &Remapped, during: Option<Invocation>, into: &mut Holdings) {
        for (gone, _) in self.only_in(during, &change.before, &change.after) {
            for (range, (kind, maker)) in self.makers.overlapping(&gone) {
                let part = common(range, &gone);
                let by = during.map(|it| it.origin);
                into.release(maker.source(*kind), part.end - part.start, by);
            }
            self.makers.remove(gone);
        }
        let Some(maker) = during else { return };
        for (range, kind) in self.only_in(during, &change.after, &change.before) {
            into.take(maker.source(kind), range.end - range.start);
            self.makers.insert(range, (kind, maker));
        }
    }
}

fn common(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// What a folder of `/proc/self` lists by number.
#[derive(Clone, Copy, PartialEq)]
pub enum Listed {
    Threads,
    Descriptors,
    /// Only dmabufs, each counted with its size.
    Dmabufs,
}

/// The entries of such a folder, each with its kind, its amount and its maker if that is known.
pub struct Listing {
    listed: Listed,
    folder: Dir,
    entries: BTreeMap<u32, Option<(Reference, u64, Invocation)>>,
}

impl Listing {
    pub fn open(listed: Listed) -> io::Result<Self> {
        let name = match listed {
            Listed::Threads => "/proc/self/task",
            Listed::Descriptors | Listed::Dmabufs => "/proc/self/fd",
        };
        Ok(Self {
            listed,
            folder: Dir::new(File::open(name)?)?,
            entries: BTreeMap::new(),
        })
    }

    fn describe(&self, number: u32) -> Option<(Reference, u64)> {
        let path = format!("/proc/self/fd/{number}");
        let is_dmabuf =
            || fs::read_link(&path).is_ok_and(|it| it.to_string_lossy().contains("dmabuf"));
        match self.listed {
            Listed::Threads => Some((Reference::Thread, 1)),
            Listed::Descriptors if is_dmabuf() => Some((Reference::Dmabuf, 1)),
            Listed::Descriptors => Some((Reference::Descriptor, 1)),
            Listed::Dmabufs if is_dmabuf() => {
                Some((Reference::Dmabuf, fs::metadata(&path).ok()?.len()))
            }
            Listed::Dmabufs => None,
        }
    }

    pub fn look(&mut self, during: Option<Invocation>, into: &mut Holdings) {
        self.folder.rewind();
        let names = self.folder.by_ref().flatten();
        let numbers =
            Vec::from_iter(names.filter_map(|it| it.file_name().to_str().ok()?.parse().ok()));
        let mut gone = std::mem::take(&mut self.entries);
        for number in numbers {
            let entry = gone.remove(&number).unwrap_or_else(|| {
                let (maker, (kind, amount)) = (during?, self.describe(number)?);
                into.take(maker.source(kind), amount);
                Some((kind, amount, maker))
            });
            self.entries.insert(number, entry);
        }
        for (kind, amount, maker) in gone.into_values().flatten() {
            into.release(maker.source(kind), amount, during.map(|it| it.origin));
        }
    }
}
