//! A host for tests: sparse memory, numbered descriptors and a clock that stands still.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use crate::Errno;
use crate::driver::{CopyFault, Fd, Host, Location, NewFile, Result, Token};

/// The addresses that the process has mapped.
const MAPPED: Range<u64> = 0x1_0000..1 << 47;

/// Room for some hundreds of buffers.
const SHARED_WORDS: usize = 1 << 15;

/// An open token, as a descriptor or a message refers to it.
pub type OpenToken = Arc<Token>;

/// What the processes of a test share.
pub struct Machine {
    words: Vec<AtomicU64>,
    state: Mutex<MachineState>,
}

#[derive(Default)]
pub struct MachineState {
    pub storage: BTreeMap<u64, u8>,
    tokens: Vec<Weak<Token>>,
    pub discarded: Vec<Range<u64>>,
    pub now: Duration,
    processes: u32,
}

impl Machine {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            words: (0..SHARED_WORDS).map(|_| AtomicU64::new(0)).collect(),
            state: Mutex::default(),
        })
    }

    pub fn state(&self) -> MutexGuard<'_, MachineState> {
        self.state.lock().unwrap()
    }
}

/// What one process has.
#[derive(Default)]
pub struct State {
    pid: u32,
    memory: BTreeMap<u64, u8>,
    /// Every descriptor that it has ever had.
    pub texts: BTreeMap<Fd, String>,
    pub tokens: BTreeMap<Fd, OpenToken>,
    pub life: Option<OpenToken>,
    pub read_lengths: Vec<usize>,
    pub log: String,
}

pub struct FakeHost {
    pub machine: Arc<Machine>,
    state: Mutex<State>,
}

impl FakeHost {
    pub fn new(machine: &Arc<Machine>) -> Arc<Self> {
        let host = Self {
            machine: Arc::clone(machine),
            state: Mutex::default(),
        };
        host.take_new_pid();
        Arc::new(host)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn take_new_pid(&self) {
        self.machine.state().processes += 1;
        self.state().pid = 76 + self.machine.state().processes;
    }

    /// Gives the process a descriptor, without telling its driver.
    pub fn receive(&self, token: OpenToken) -> Fd {
        let fd = self.create("", NewFile::Empty, true).unwrap();
        self.state().tokens.insert(fd, token);
        fd
    }

    fn with_bytes<T>(&self, stored: bool, work: impl FnOnce(&mut BTreeMap<u64, u8>) -> T) -> T {
        if stored {
            work(&mut self.machine.state().storage)
        } else {
            work(&mut self.state().memory)
        }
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
        self.with_bytes(stored, |all| {
            for (at, byte) in all.range(start..end) {
                bytes[(at - start) as usize] = *byte;
            }
        });
        Ok(())
    }

    fn write(&self, to: Location, bytes: &[u8]) -> Result {
        let (stored, range) = self.span(to, bytes.len())?;
        self.with_bytes(stored, |all| all.extend(range.zip(bytes.iter().copied())));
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
        let mut machine = self.machine.state();
        machine.storage.retain(|at, _| !offsets.contains(at));
        machine.discarded.push(offsets);
    }

    fn shared_memory(&self) -> &[AtomicU64] {
        &self.machine.words
    }

    fn open_token(&self, token: Token, _: bool) -> Result<Fd> {
        let token = Arc::new(token);
        self.machine.state().tokens.push(Arc::downgrade(&token));
        Ok(self.receive(token))
    }

    fn token_of(&self, fd: Fd) -> Option<Token> {
        self.state().tokens.get(&fd).map(|token| **token)
    }

    fn is_token_open(&self, token: Token) -> bool {
        let machine = self.machine.state();
        (machine.tokens.iter().filter_map(Weak::upgrade)).any(|open| *open == token)
    }

    fn keep_for_life(&self, fd: Fd) -> Result {
        let mut state = self.state();
        state.life = state.tokens.remove(&fd);
        Ok(())
    }

    fn close(&self, fd: Fd) {
        self.state().tokens.remove(&fd);
    }

    fn keep_from_children(&self, _: Range<u64>) {}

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
        self.machine.state().now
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
        self.state().pid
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
