//! Makes any call from its list of arguments.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

use hsa_stress_model::action::{Reply, Value};
use hsa_stress_scenario::{Call, Status};
use libloading::os::unix::Library;

use super::Hsa;
use super::callbacks::on_free;

/// No call has more arguments.
const MOST_ARGUMENTS: usize = 8;
const SCRATCH_WORDS: usize = 16;
/// The size of the largest result.
const IPC_HANDLE_WORDS: usize = 4;

/// Where in [`Arguments::memory`] each thing that an argument can point at lies.
const RESULT: usize = 0;
const DETAIL: usize = RESULT + IPC_HANDLE_WORDS;
const SCRATCH: usize = DETAIL + 1;

/// Every HSA call takes only integers, pointers and one-word handles, which the C ABI passes alike,
/// and ignores any further argument.
type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64) -> u32;

/// The address of the function of each of [`Call::ALL`], or null if the library lacks it.
pub(super) fn look_up(library: &Library) -> impl Iterator<Item = *mut ()> {
    // SAFETY: only the address is taken.
    let find = |call: &Call| unsafe {
        library
            .get(call.word())
            .map_or(null_mut(), |symbol| *symbol)
    };
    Call::ALL.iter().map(find)
}

extern "C" fn do_nothing() -> u32 {
    0
}

/// The arguments of one thread's next call, with the memory that they point at.
pub struct Arguments {
    words: [u64; MOST_ARGUMENTS],
    count: usize,
    memory: Box<[u64; SCRATCH + MOST_ARGUMENTS * SCRATCH_WORDS]>,
    /// No call takes more than one list.
    list: Vec<u64>,
}

impl Default for Arguments {
    fn default() -> Self {
        Self {
            words: [0; MOST_ARGUMENTS],
            count: 0,
            memory: Box::new([0; _]),
            list: Vec::new(),
        }
    }
}

impl Arguments {
    /// Turns values into words. `dma` is the thread's signal and the address of its staging buffer.
    #[inline(always)]
    pub fn set(&mut self, hsa: &Hsa, values: &[Value], dma: impl Fn() -> (u64, u64)) {
        (self.memory[RESULT], self.count) = (0, values.len());
        for (place, &value) in values.iter().enumerate() {
            self.words[place] = match value {
                Value::Number(word)
                | Value::Bytes(word)
                | Value::Literal(_, word)
                | Value::Token(word)
                | Value::Address(word)
                | Value::Handle(word)
                | Value::MadeSignal(word)
                | Value::Descriptor(word) => word,
                Value::Agent(agent) => hsa.agent(agent).0,
                Value::Pool(memory) | Value::Region(memory) => hsa.pool(memory).0,
                Value::Result(_) => self.pointer(RESULT),
                Value::Detail(_) => {
                    self.memory[DETAIL] = 0;
                    self.pointer(DETAIL)
                }
                Value::IpcHandle(words) => {
                    let start = SCRATCH + place * SCRATCH_WORDS;
                    self.memory[start..][..IPC_HANDLE_WORDS].copy_from_slice(words);
                    self.pointer(start)
                }
                Value::Dependency(signal) => self.list([signal].into_iter()),
                Value::Scratch(first) => {
                    let start = SCRATCH + place * SCRATCH_WORDS;
                    self.memory[start..][..SCRATCH_WORDS].fill(0);
                    self.memory[start] = first;
                    self.pointer(start)
                }
                Value::Agents(agents) => self.list(agents.iter().map(|&id| hsa.agent(id).0)),
                Value::Grants(grants) => self.list(
                    grants
                        .iter()
                        .flat_map(|&(id, may)| [may as u64, hsa.agent(id).0]),
                ),
                Value::SvmAttributes(list) => {
                    self.list(list.iter().flat_map(|it| hsa.svm_words(it.pair())))
                }
                Value::FreeCallback => on_free as extern "C" fn(_, _) as usize as u64,
                Value::EmptyCallback => do_nothing as extern "C" fn() -> u32 as usize as u64,
                Value::Signal => dma().0,
                Value::Staging => dma().1,
            };
        }
    }

    /// The IPC handle that the latest call has made.
    pub fn ipc_handle(&self) -> [u64; IPC_HANDLE_WORDS] {
        std::array::from_fn(|index| self.memory[RESULT + index])
    }

    /// A call with these arguments, each as it was passed.
    pub fn describe(&self, call: Call) -> String {
        let word = |&word: &u64| match word {
            ..=0xffff => word.to_string(),
            _ => format!("{word:#x}"),
        };
        let words = Vec::from_iter(self.words[..self.count].iter().map(word));
        format!("{call}({})", words.join(", "))
    }

    #[inline(always)]
    fn pointer(&mut self, index: usize) -> u64 {
        let pointer = self.memory.as_mut_ptr().wrapping_add(index);
        pointer.expose_provenance() as u64
    }

    fn list(&mut self, words: impl Iterator<Item = u64>) -> u64 {
        self.list.clear();
        self.list.extend(words);
        match self.list.is_empty() {
            true => 0,
            false => self.list.as_mut_ptr().expose_provenance() as u64,
        }
    }
}

/// These calls can take little longer than the poison would.
#[inline(always)]
fn is_too_quick_to_poison(call: Call) -> bool {
    use Call::{PoolAllocate, PoolFree, RegionAllocate, RegionFree};
    matches!(call, PoolAllocate | PoolFree | RegionAllocate | RegionFree)
}

/// Fills the stack that the next call will use, so that a variable which the runtime never sets is
/// wrong each time and not by chance.
#[inline(never)]
fn poison_stack() {
    std::hint::black_box(&mut [0x5a_u8; 4096]);
}

impl Hsa {
    /// A function that the release lacks is never planned, so it can pass as a plain error.
    #[inline(always)]
    pub fn invoke(&self, call: Call, arguments: &mut Arguments) -> Reply {
        let address = self.functions[call as usize].load(Relaxed);
        // SAFETY: it is null, or a function of the loaded library; see `Function`.
        let function = unsafe { std::mem::transmute::<*mut (), Option<Function>>(address) };
        let function = function.ok_or(Status::ERROR)?;
        let [a, b, c, d, e, f, g, h] = arguments.words;
        if !is_too_quick_to_poison(call) {
            poison_stack();
        }
        // SAFETY: the model lists each call's arguments as its header declares them, which a test
        // holds it to by compiling them as C. They point into `arguments`, which has room for any
        // result, or at memory where no Rust value lives. Passing more words than a function takes is
        // harmless in the C ABIs of x86-64 and AArch64, where the caller owns them.
        match Status(unsafe { function(a, b, c, d, e, f, g, h) }) {
            Status::SUCCESS => Ok([arguments.memory[RESULT], arguments.memory[DETAIL]]),
            status => Err(status),
        }
    }
}
