//! Has a thread that receives a fatal signal leave its stack in the shared memory, and then die.
//!
//! The heap may be corrupt and any lock held, so nothing here allocates. The signal is recorded
//! first, and the supervisor reports that one, even if a broken stack kills or hangs the unwinder.

#![allow(unsafe_code, reason = "a signal handler, and the C unwinder")]

use std::ffi::{c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU64};
use std::time::Duration;

use hsa_stress_protocol::crash_record::{MOST_FRAMES, word};
use rustix::fs::{Mode, OFlags};
use rustix::process::getpid;

use crate::board;

const SIGNALS: [c_int; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGABRT,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGTRAP,
    libc::SIGSYS,
];

/// Room for the kernel's signal frame, which grows with the CPU's registers, and for the unwinder.
const SIGNAL_STACK_BYTES: usize = 48 << 10;
/// How long the handler may take before `SIGALRM` ends the process.
const HANDLER_SECONDS: u32 = 5;

/// The worker's side of the [crash record](hsa_stress_protocol::crash_record).
pub struct CrashRecord {
    pub words: &'static [AtomicU64],
    pub maps: &'static [AtomicU8],
}

static RECORD: OnceLock<CrashRecord> = OnceLock::new();
/// A child that the runtime forks has the handler and the shared memory too, but another id.
static WORKER: AtomicI32 = AtomicI32::new(0);

type SignalStack = MaybeUninit<[u8; SIGNAL_STACK_BYTES]>;

/// Has the handler run in `room` on this thread. Returns the earlier setting.
///
/// # Safety
/// Nothing else may use `room`, and it must live, until the setting is changed.
unsafe fn use_signal_stack(room: *mut SignalStack) -> libc::stack_t {
    let stack = libc::stack_t {
        ss_sp: room.cast(),
        ss_flags: 0,
        ss_size: SIGNAL_STACK_BYTES,
    };
    let mut earlier = libc::stack_t {
        ss_flags: libc::SS_DISABLE,
        ..stack
    };
    // SAFETY: the caller's duty.
    unsafe { libc::sigaltstack(&stack, &mut earlier) };
    earlier
}

/// Has the handler record this process, as one that a step has forked must.
pub fn record_this_process() {
    WORKER.store(getpid().as_raw_pid(), Relaxed);
}

/// Installs the handler, from the main thread.
pub fn record_in(record: CrashRecord) {
    RECORD.get_or_init(|| record);
    record_this_process();
    // This thread's own stack would grow for the room, and that counts as address space.
    // SAFETY: the box is never freed, and has no other user.
    unsafe { use_signal_stack(Box::into_raw(Box::new_uninit())) };
    // SAFETY: all zeroes is a valid `sigaction`, and the handler has the form that `SA_SIGINFO` asks.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_signal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        // With these blocked, a fault inside the handler ends the process.
        for signal in SIGNALS {
            libc::sigaddset(&mut action.sa_mask, signal);
        }
        for signal in SIGNALS {
            libc::sigaction(signal, &action, ptr::null_mut());
        }
    }
}

/// Runs a thread's `work` so that the handler has room even if it overflows the stack. The room is
/// set aside on the thread's own stack, so it takes no mapping.
pub fn with_signal_stack<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(libc::stack_t);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: it is the thread's earlier setting, whose owner is further up this stack.
            unsafe { libc::sigaltstack(&self.0, ptr::null_mut()) };
        }
    }
    let mut room = SignalStack::uninit();
    // SAFETY: nothing else uses `room`, and `_earlier` withdraws it before it goes out of scope.
    let _earlier = Restore(unsafe { use_signal_stack(&mut room) });
    work()
}

extern "C" fn on_signal(signal: c_int, info: &libc::siginfo_t, context: &mut libc::ucontext_t) {
    let Some(record) = RECORD
        .get()
        .filter(|_| WORKER.load(Relaxed) == getpid().as_raw_pid())
    else {
        return die_of(signal);
    };
    let first = record.words[word::SIGNAL].compare_exchange(0, signal as u64, Relaxed, Relaxed);
    if first.is_err() {
        // Another thread is writing the record, and will end this process if it is one of its own.
        std::thread::sleep(Duration::from_secs(HANDLER_SECONDS.into()));
        return die_of(signal);
    }
    board::mark_crashed();
    record.words[word::THREAD_ID].store(board::thread_id(), Relaxed);
    // SAFETY: it takes no pointer, and is async-signal-safe.
    unsafe { libc::alarm(HANDLER_SECONDS) };
    record.copy_maps();
    record.unwind(info, context);
    die_of(signal);
}

fn die_of(signal: c_int) {
    // SAFETY: both are async-signal-safe. The signal stays pending until the handler returns.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

// The unwinder of `libgcc_s`, which Rust's standard library links.
unsafe extern "C" {
    fn _Unwind_Backtrace(visit: extern "C" fn(*mut c_void, &mut Walk) -> c_int, _: &mut Walk);
    fn _Unwind_GetIPInfo(frame: *mut c_void, was_interrupted: &mut c_int) -> usize;
}

/// A walk from the handler outwards.
#[repr(C)]
struct Walk {
    has_left_handler: bool,
}

impl CrashRecord {
    /// Adds a frame. Returns whether there was room.
    fn push(&self, address: u64) -> bool {
        let count = self.words[word::FRAME_COUNT].load(Relaxed) as usize;
        if count < MOST_FRAMES {
            self.words[word::FRAMES + count].store(address, Relaxed);
            self.words[word::FRAME_COUNT].store(count as u64 + 1, Relaxed);
        }
        count < MOST_FRAMES
    }

    fn unwind(&self, info: &libc::siginfo_t, context: &mut libc::ucontext_t) {
        extern "C" fn visit(frame: *mut c_void, walk: &mut Walk) -> c_int {
            let mut was_interrupted = 0;
            // SAFETY: `frame` is what the unwinder has just passed in.
            let address = unsafe { _Unwind_GetIPInfo(frame, &mut was_interrupted) } as u64;
            walk.has_left_handler |= was_interrupted != 0;
            // A return address lies past its call, perhaps in the next function.
            let address = address.checked_sub(u64::from(was_interrupted == 0));
            let push = |(record, address): (&CrashRecord, _)| record.push(address);
            let goes_on = !walk.has_left_handler || RECORD.get().zip(address).is_some_and(push);
            c_int::from(!goes_on)
        }
        self.leave_wild_call(info, context);
        let has_left_handler = false;
        // SAFETY: it only reads the stack, and keeps neither argument.
        unsafe { _Unwind_Backtrace(visit, &mut Walk { has_left_handler }) };
    }

    /// After a call through a bad pointer, records that and moves `context` back to the caller,
    /// since the unwinder cannot start where there is no code.
    #[cfg(target_arch = "x86_64")]
    fn leave_wild_call(&self, info: &libc::siginfo_t, context: &mut libc::ucontext_t) {
        let registers = &mut context.uc_mcontext.gregs;
        let [ip, sp] = [libc::REG_RIP, libc::REG_RSP].map(|index| index as usize);
        let is_fault = info.si_signo == libc::SIGSEGV && info.si_code > 0;
        // SAFETY: the kernel gives an address with each such fault.
        if is_fault && unsafe { info.si_addr() }.addr() as i64 == registers[ip] {
            self.push(registers[ip] as u64);
            let top = ptr::with_exposed_provenance::<i64>(registers[sp] as usize);
            // SAFETY: the call has just pushed its return address there. If it was no call and the
            // read faults, the process ends, as it was about to.
            registers[ip] = unsafe { top.read_unaligned() }.wrapping_sub(1);
            registers[sp] += 8;
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn leave_wild_call(&self, _: &libc::siginfo_t, _: &mut libc::ucontext_t) {}

    /// Copies the lines of `/proc/self/maps` that are executable. The loader's own list would not
    /// do, as it is on the heap and behind a lock.
    fn copy_maps(&self) {
        let open = || rustix::fs::open(c"/proc/self/maps", OFlags::RDONLY, Mode::empty());
        let maps = open().or_else(|_| {
            // SAFETY: no descriptor may be left, and standard input is unused once it is mapped.
            unsafe { rustix::io::close(libc::STDIN_FILENO) };
            open()
        });
        let Ok(maps) = maps else { return };
        let (mut buffer, mut kept, mut end) = ([0; 1024], 0, 0);
        // The second field is the permissions.
        let (mut field, mut is_executable) = (0, false);
        while let Ok(count @ 1..) = rustix::io::read(&maps, &mut buffer) {
            for &byte in &buffer[..count] {
                if let Some(place) = self.maps.get(end) {
                    place.store(byte, Relaxed);
                }
                end += 1;
                match byte {
                    b' ' => field += 1,
                    b'x' if field == 1 => is_executable = true,
                    b'\n' => {
                        if is_executable && end < self.maps.len() {
                            kept = end;
                        }
                        (end, field, is_executable) = (kept, 0, false);
                    }
                    _ => {}
                }
            }
        }
        self.maps[kept].store(0, Relaxed);
    }
}
