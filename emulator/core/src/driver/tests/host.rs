//! A host for tests: sparse memory, numbered descriptors and a clock that stands still.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use crate::Errno;
use crate::driver::{CopyFault, Fd, Host, Location, NewFile, Result};

/// The addresses that the process has mapped.
const MAPPED: Range<u64> = 0x1_0000..1 << 47;

#[derive(Default)]
pub struct State {
    /// By whether it is in storage, and its address.
    bytes: BTreeMap<(bool, u64), u8>,
    pub texts: BTreeMap<Fd, String>,
    pub discarded_bytes: u64,
    pub read_lengths: Vec<usize>,
    pub now: Duration,
    pub log: String,
}

#[derive(Default)]
pub struct FakeHost(Mutex<State>);

impl FakeHost {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Whether the bytes are in storage, and their addresses.
    fn span(&self, location: Location, length: usize) -> Result<(bool, Range<u64>)> {
        let (stored, start) = match location {
            Location::Storage(offset) => (true, offset),
            Location::Process(address) => (false, address),
        };
        let range = start..start.saturating_add(length as u64);
        if !stored && length > 0 && !self.is_mapped(range.clone()) {
            return Err(Errno::EFAULT);
        }
        Ok((stored, range))
    }
}

impl Host for FakeHost {
    fn read(&self, from: Location, bytes: &mut [u8]) -> Result {
        let (stored, Range { start, end }) = self.span(from, bytes.len())?;
        self.state().read_lengths.push(bytes.len());
        bytes.fill(0);
        for ((_, at), byte) in self.state().bytes.range((stored, start)..(stored, end)) {
            bytes[(at - start) as usize] = *byte;
        }
        Ok(())
    }

    fn write(&self, to: Location, bytes: &[u8]) -> Result {
        let (stored, range) = self.span(to, bytes.len())?;
        self.state()
            .bytes
            .extend(range.zip(bytes).map(|(at, byte)| ((stored, at), *byte)));
        Ok(())
    }

    fn copy(
        &self,
        to: Location,
        from: Location,
        length: u64,
    ) -> std::result::Result<(), CopyFault> {
        let mut bytes = vec![0; length as usize];
        self.read(from, &mut bytes).map_err(|_| CopyFault::Source)?;
        self.write(to, &bytes).map_err(|_| CopyFault::Destination)
    }

    fn load(&self, address: u64) -> Result<u64> {
        let mut word = [0; 8];
        self.read(Location::Process(address), &mut word)
            .map(|()| u64::from_le_bytes(word))
    }

    fn update(&self, address: u64, change: &dyn Fn(u64) -> u64) -> Result {
        self.write(
            Location::Process(address),
            &change(self.load(address)?).to_le_bytes(),
        )
    }

    fn is_mapped(&self, addresses: Range<u64>) -> bool {
        MAPPED.start <= addresses.start && addresses.end <= MAPPED.end
    }

    fn is_readable(&self, addresses: Range<u64>) -> bool {
        self.is_mapped(addresses)
    }

    fn storage(&self) -> Result<Fd> {
        Ok(0)
    }

    fn discard(&self, offsets: Range<u64>) {
        self.state().discarded_bytes += offsets.end - offsets.start;
    }

    fn create(&self, _: &str, file: NewFile<'_>, _: bool) -> Result<Fd> {
        let fd = 3 + self.state().texts.len() as Fd;
        self.rewrite(
            fd,
            if let NewFile::Text(text) = file {
                text
            } else {
                ""
            },
        );
        Ok(fd)
    }

    fn rewrite(&self, fd: Fd, text: &str) {
        self.state().texts.insert(fd, text.to_owned());
    }

    fn identity(&self, fd: Fd) -> Option<u64> {
        self.state().texts.contains_key(&fd).then_some(0)
    }

    fn watch(&self, _: Fd, _: bool) {}

    fn now(&self) -> Duration {
        self.state().now
    }

    /// Every deadline has passed, so no wait sleeps.
    fn monotonic_now(&self) -> Duration {
        Duration::MAX
    }

    fn ram_bytes(&self) -> u64 {
        16 << 30
    }

    fn cpu_count(&self) -> u32 {
        4
    }

    fn pid(&self) -> u32 {
        77
    }

    fn log(&self, line: &str) {
        self.state().log.push_str(line);
    }

    fn start_engines(&self) -> Result {
        Ok(())
    }

    fn give_up(&self, exit_code: i32, message: &str) -> ! {
        // Unlike `panic!`, this prints nothing, and tests can tell it from a real panic.
        std::panic::resume_unwind(Box::new(GaveUp(exit_code, message.to_owned())))
    }
}

pub struct GaveUp(pub i32, pub String);
