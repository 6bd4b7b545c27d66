//! What the kernel and the C library count for this process. The files are opened once, so that
//! they can still be read when no descriptor is left.

#![allow(unsafe_code, reason = "asks the C library about its heap")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hsa_stress_leak::THREAD_TIMEOUT;
use hsa_stress_model::lock;
use rustix::fs::Dir;

pub struct Host {
    stat: File,
    statm: File,
    maps: File,
    descriptors: Mutex<Dir>,
    pub most_mappings: Option<u64>,
}

/// Reads a short kernel file afresh, and parses its `index`th word after the last `)`.
pub fn word(file: &File, index: usize) -> Option<u64> {
    let mut buffer = [0; 1024];
    let count = file.read_at(&mut buffer, 0).ok()?;
    let after_name = buffer[..count].rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name)
        .ok()?
        .split_ascii_whitespace()
        .nth(index)?
        .parse()
        .ok()
}

impl Host {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            stat: File::open("/proc/self/stat")?,
            statm: File::open("/proc/self/statm")?,
            maps: File::open("/proc/self/maps")?,
            descriptors: Mutex::new(Dir::new(File::open("/proc/self/fd")?)?),
            most_mappings: File::open("/proc/sys/vm/max_map_count")
                .ok()
                .and_then(|file| word(&file, 0)),
        })
    }

    pub fn threads(&self) -> Option<u64> {
        word(&self.stat, 17)
    }

    /// Waits until the process has at most so many threads, or for as long as one may take to exit.
    pub fn await_threads(&self, most: u64) {
        let started = Instant::now();
        while self.threads() > Some(most) && started.elapsed() < THREAD_TIMEOUT {
            std::thread::sleep(Duration::from_micros(20));
        }
    }

    pub fn address_bytes(&self) -> Option<u64> {
        word(&self.stat, 20)
    }

    /// Its private, writable memory, which `ulimit -d` limits.
    pub fn data_bytes(&self) -> Option<u64> {
        Some(word(&self.statm, 5)? * rustix::param::page_size() as u64)
    }

    /// Has `visit` see each line of the list of mappings, and returns how many there are.
    fn list_mappings(&self, mut visit: impl FnMut(&[u8])) -> Option<u64> {
        let (mut buffer, mut offset, mut lines) = ([0; 16 << 10], 0, 0);
        loop {
            let count = self.maps.read_at(&mut buffer, offset).ok()?;
            if count == 0 {
                return Some(lines);
            }
            let whole = buffer[..count].iter().rposition(|&byte| byte == b'\n')?;
            for line in buffer[..whole].split(|&byte| byte == b'\n') {
                visit(line);
                lines += 1;
            }
            offset += whole as u64 + 1;
        }
    }

    pub fn mappings(&self) -> Option<u64> {
        self.list_mappings(|_| ())
    }

    /// The same count, and the address ranges that are mapped with `MAP_SHARED`.
    pub fn shared_mappings(&self) -> (Option<u64>, Vec<Range<u64>>) {
        let shared = |line: &[u8]| {
            let mut fields = line.split(|&byte| byte == b' ');
            let range = fields.next()?;
            fields.next().filter(|rights| rights.ends_with(b"s"))?;
            let (start, end) = str::from_utf8(range).ok()?.split_once('-')?;
            let address = |hex| u64::from_str_radix(hex, 16).ok();
            Some(address(start)?..address(end)?)
        };
        let mut ranges = Vec::new();
        (
            self.list_mappings(|line| ranges.extend(shared(line))),
            ranges,
        )
    }

    pub fn descriptors(&self) -> Option<u64> {
        let mut listing = lock(&self.descriptors);
        listing.rewind();
        (listing.by_ref().count() as u64).checked_sub([".", ".."].len() as u64)
    }

    /// The most RAM that the process has held, without what it now has of files and shared memory.
    pub fn peak_rss_bytes(&self) -> Option<u64> {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let kib = |key| {
            status.lines().find_map(|line| {
                line.strip_prefix(key)?
                    .trim()
                    .strip_suffix(" kB")?
                    .parse::<u64>()
                    .ok()
            })
        };
        Some(kib("VmHWM:")?.saturating_sub(kib("RssFile:")? + kib("RssShmem:")?) << 10)
    }
}

/// Whether the driver lists a GPU whose firmware cannot serve a debugger.
pub fn lacks_debug_firmware() -> bool {
    const TRAP_DEBUG_FIRMWARE_SUPPORTED: u64 = 0x2000_0000;
    let lacks = |node: std::fs::DirEntry| {
        let text = std::fs::read_to_string(node.path().join("properties")).ok()?;
        let property = |name| {
            let value = text.lines().find_map(|line| line.strip_prefix(name))?;
            value.parse::<u64>().ok()
        };
        let serves = property("capability ")? & TRAP_DEBUG_FIRMWARE_SUPPORTED != 0;
        Some(property("simd_count ")? > 0 && !serves)
    };
    let nodes = std::fs::read_dir("/sys/class/kfd/kfd/topology/nodes");
    nodes.is_ok_and(|nodes| nodes.flatten().any(|node| lacks(node) == Some(true)))
}

/// Whether the driver is Linux's own. The one that AMD ships has a version.
pub fn is_mainline_driver() -> bool {
    !std::path::Path::new("/sys/module/amdgpu/version").exists()
}

/// The C heap, which Rust's allocations and the runtime's share.
pub struct Heap {
    pub used_bytes: u64,
    /// The address space of the one arena and of large allocations, plus a constant.
    pub held_bytes: u64,
    /// Allocations large enough to have a mapping of their own.
    pub mappings: u64,
}

impl Heap {
    /// `mallinfo2` is too new for old cluster nodes. These figures are right up to 4 GiB.
    pub fn read() -> Self {
        // SAFETY: it takes no arguments, and locks each arena as it reads it.
        let info = unsafe { libc::mallinfo() };
        // SAFETY: moving the break by 0 only reads it.
        let program_break = unsafe { libc::sbrk(0) }.addr() as u64;
        let [used, mapped, count] =
            [info.uordblks, info.hblkhd, info.hblks].map(|n| u64::from(n as u32));
        Self {
            used_bytes: used + mapped,
            held_bytes: program_break + mapped,
            mappings: count,
        }
    }
}
