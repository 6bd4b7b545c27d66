//! Processes that share buffers, fork and die at any point charge the device for exactly what the
//! living still refer to.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::Index;

use super::host::{FakeHost, Machine, OpenToken};
use super::{MIB, Process, seeded};
use crate::driver::abi::ipc::{IpcExport, IpcImport};
use crate::driver::abi::kfd::{ImportDmabuf, Svm, alloc_flags};
use crate::driver::device::WRITES_UNTIL_KILLED;
use crate::driver::kernel::GpuIndex;
use crate::driver::{Fd, Host, Location};
use crate::{Call, Errno};

const PROFILE: &str = "driver.legacy-ipc = true\nhost.ram = '8 GiB'
    [gpu]\nchip = 'gfx1030'\nvram = '128 MiB'\n[untidy]\npage-tables = false\n";
const SLOW: &str = "late-free = '10 ms'\nwipe-rate = '1 TiB/s'";
const VRAM_LIMIT: u64 = 116 * MIB;
const PINNED: u64 = 4 * MIB;

#[derive(Debug, Clone)]
enum Step {
    Spawn,
    Fork,
    Allocate {
        mebibytes: u64,
        is_vram: bool,
    },
    Managed,
    /// Takes one more reference, in the way that the second index picks.
    Share(Index, Index),
    /// Takes a dmabuf out of a socket.
    Receive(Index),
    /// Imports by a share handle, which may be stale.
    Attach(Index),
    Drop(Index),
    Read,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        2 => Just(Step::Spawn),
        1 => Just(Step::Fork),
        4 => (1..40u64, any::<bool>()).prop_map(|(mebibytes, is_vram)| Step::Allocate { mebibytes, is_vram }),
        1 => Just(Step::Managed),
        12 => any::<(Index, Index)>().prop_map(|(which, how)| Step::Share(which, how)),
        3 => any::<Index>().prop_map(Step::Receive),
        3 => any::<Index>().prop_map(Step::Attach),
        5 => any::<Index>().prop_map(Step::Drop),
        2 => Just(Step::Read),
    ]
}

/// Its first word holds its serial number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Buffer {
    serial: u64,
    bytes: u64,
    is_vram: bool,
}

type ShareHandle = (u64, u64);

#[derive(Clone, Copy)]
enum Reference {
    Kfd(u64, Option<ShareHandle>),
    Descriptor(Fd),
    Cpu { start: u64, is_inherited: bool },
}

/// What a process is charged for.
#[derive(Clone, Default)]
struct Holdings {
    references: Vec<(Buffer, Reference)>,
    managed_bytes: u64,
}

struct Model {
    profile: String,
    /// It never dies, and holds nothing.
    monitor: Process,
    running: Vec<(Process, Holdings)>,
    /// A fake process cannot be copied, so at a fork it becomes the child. Its parent sleeps here.
    parents: Vec<(Vec<OpenToken>, Holdings)>,
    in_flight: Vec<(Buffer, OpenToken)>,
    share_handles: Vec<ShareHandle>,
    next_va: u64,
}

impl Model {
    fn holdings(&self) -> impl Iterator<Item = &Holdings> {
        let running = self.running.iter().map(|(_, holdings)| holdings);
        running.chain(self.parents.iter().map(|(_, holdings)| holdings))
    }

    fn live(&self) -> BTreeSet<Buffer> {
        let held = self.holdings().flat_map(|it| &it.references).map(|it| it.0);
        held.chain(self.in_flight.iter().map(|it| it.0)).collect()
    }

    fn bytes(&self, is_vram: bool) -> u64 {
        let live = self.live().into_iter().filter(|it| it.is_vram == is_vram);
        live.map(|it| it.bytes).sum()
    }

    fn shared_by(&self, wanted: ShareHandle) -> Option<Buffer> {
        let mut all = self.holdings().flat_map(|it| &it.references);
        all.find(|it| matches!(it.1, Reference::Kfd(_, share) if share == Some(wanted)))
            .map(|it| it.0)
    }

    fn spawn(&mut self) {
        let process = Process::join(&self.profile, FakeHost::new(&self.monitor.host.machine));
        self.running.push((process, Holdings::default()));
    }

    fn run(&mut self, who: usize, step: &Step) {
        self.next_va += 1 << 30;
        let (va, gpu_id, vram_used) = (self.next_va, GpuIndex(0).id(), self.bytes(true));
        let attached = match step {
            Step::Attach(_) if self.share_handles.is_empty() => return,
            Step::Attach(which) => Some(*which.get(&self.share_handles)),
            _ => None,
        };
        let attached = attached.map(|share| (share, self.shared_by(share)));
        let (process, holdings) = &mut self.running[who];
        let references = &mut holdings.references;
        match *step {
            Step::Spawn => self.spawn(),
            Step::Fork => {
                let state = process.host.state();
                let tokens = state.tokens.values().chain(&state.life).cloned().collect();
                drop(state);
                process.driver.fork().in_child().unwrap();
                self.parents.push((tokens, holdings.clone()));
                holdings.managed_bytes = 0;
                holdings.references.retain(|it| match it.1 {
                    Reference::Kfd(..) => false,
                    Reference::Descriptor(_) => true,
                    Reference::Cpu { is_inherited, .. } => is_inherited,
                });
                assert_eq!(process.free(0), Err(Errno::EBADF));
                process.host.take_new_pid();
                process.acquire();
            }
            Step::Allocate { mebibytes, is_vram } => {
                let (serial, bytes) = (va, mebibytes * MIB);
                let flags = [alloc_flags::GTT, alloc_flags::VRAM][usize::from(is_vram)];
                let result = process.allocate(0, va, bytes, flags);
                assert_eq!(result.is_ok(), !is_vram || vram_used + bytes <= VRAM_LIMIT);
                if let Ok(args) = result {
                    let start = Location::Storage(args.mmap_offset);
                    process.host.write(start, &serial.to_le_bytes()).unwrap();
                    let buffer = Buffer {
                        serial,
                        bytes,
                        is_vram,
                    };
                    references.push((buffer, Reference::Kfd(args.handle, None)));
                }
            }
            Step::Managed => {
                let args = Svm {
                    start: va,
                    size: MIB,
                    ..Svm::default()
                };
                process.call(Call::Svm, args).unwrap();
                holdings.managed_bytes += MIB;
            }
            Step::Attach(_) => {
                let (share @ (share_low, share_high), buffer) = attached.unwrap();
                let args = IpcImport {
                    va,
                    share_low,
                    share_high,
                    gpu_id,
                    ..IpcImport::default()
                };
                let result = process.call(Call::IpcImportHandle, args);
                assert_eq!(result.err(), buffer.is_none().then_some(Errno::EINVAL));
                references.extend(
                    buffer.map(|it| (it, Reference::Kfd(result.unwrap().handle, Some(share)))),
                );
            }
            Step::Receive(which) if !self.in_flight.is_empty() => {
                let (buffer, token) = self.in_flight.remove(which.index(self.in_flight.len()));
                references.push((buffer, Reference::Descriptor(process.host.receive(token))));
            }
            Step::Read => _ = process.available(0),
            Step::Share(which, how) if !references.is_empty() => {
                let (buffer, reference) = which.get_mut(references);
                let new = match (*reference, how.index(4)) {
                    (Reference::Kfd(handle, known), 0) => {
                        let args = IpcExport {
                            handle,
                            gpu_id,
                            ..IpcExport::default()
                        };
                        let args = process.call(Call::IpcExportHandle, args).unwrap();
                        let share = (args.share_low, args.share_high);
                        assert_eq!(known.unwrap_or(share), share);
                        *reference = Reference::Kfd(handle, Some(share));
                        return self.share_handles.push(share);
                    }
                    (Reference::Kfd(handle, _), _) => {
                        Reference::Descriptor(process.export(handle).unwrap())
                    }
                    (Reference::Descriptor(fd), 0) => {
                        let args = ImportDmabuf {
                            va,
                            handle: 0,
                            gpu_id,
                            fd: fd as u32,
                        };
                        Reference::Kfd(process.call(Call::ImportDmabuf, args).unwrap().handle, None)
                    }
                    (Reference::Descriptor(fd), 1) => {
                        assert_eq!(process.map_first_word(fd, buffer.bytes, va), buffer.serial);
                        Reference::Cpu {
                            start: va,
                            is_inherited: true,
                        }
                    }
                    (Reference::Descriptor(fd), _) => {
                        let token = process.host.state().tokens[&fd].clone();
                        return self.in_flight.push((*buffer, token));
                    }
                    (Reference::Cpu { start, .. }, _) => {
                        process
                            .driver
                            .advise_fork(start..start + buffer.bytes, false)
                            .unwrap();
                        return *reference = Reference::Cpu {
                            start,
                            is_inherited: false,
                        };
                    }
                };
                let buffer = *buffer;
                references.push((buffer, new));
            }
            Step::Drop(which) if !references.is_empty() => {
                match references.remove(which.index(references.len())) {
                    (_, Reference::Kfd(handle, _)) => process.free(handle).unwrap(),
                    (_, Reference::Descriptor(fd)) => process.close(fd),
                    (buffer, Reference::Cpu { start, .. }) => {
                        process.driver.unmapped(start..start + buffer.bytes)
                    }
                }
            }
            _ => {}
        }
    }

    /// Runs a step, during or after which its process is killed.
    fn run_and_kill(&mut self, who: usize, step: &Step, writes: u32) {
        WRITES_UNTIL_KILLED.set(Some(writes));
        let outcome = catch_unwind(AssertUnwindSafe(|| self.run(who, step)));
        WRITES_UNTIL_KILLED.set(None);
        if let Err(panic) = outcome {
            assert_eq!(panic.downcast_ref(), Some(&"killed"));
        }
        self.running.remove(who);
    }

    fn check(&self) {
        let monitor = &self.monitor;
        // The first reading finds what has died, which then takes its time to return.
        for _ in 0..2 {
            monitor.available(0);
            monitor.host.machine.state().now += Duration::from_millis(20);
        }
        let (vram, gtt) = (self.bytes(true), self.bytes(false));
        let managed: u64 = self.holdings().map(|it| it.managed_bytes).sum();
        assert_eq!(monitor.card(0, "vram_used"), PINNED + vram);
        assert_eq!(monitor.card(0, "gtt_used"), gtt);
        assert_eq!(monitor.host_used(), (gtt + managed, gtt));
        let stored = monitor.host.machine.state().storage.len();
        assert_eq!(stored, 8 * self.live().len());
        let listed = monitor.process_counters().len();
        assert_eq!(listed, 1 + self.holdings().count());
    }
}

impl Process {
    /// Maps a dmabuf, and reads what the mapping would show.
    fn map_first_word(&self, fd: Fd, bytes: u64, at: u64) -> u64 {
        self.mmap(fd, 0, bytes, at).unwrap();
        let (kernel, mut word) = (&mut self.driver.lock(), [0; 8]);
        let buffer = kernel.dmabuf(fd as u32).unwrap();
        let location = kernel.buffers[buffer].location;
        assert_eq!(kernel.cpu_view(at, location), Some(at));
        self.host.read(location, &mut word).unwrap();
        u64::from_le_bytes(word)
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn charges_are_conserved(is_slow: bool, steps in prop::collection::vec(
        (any::<Index>(), step(), prop::option::weighted(0.12, 0..120u32), prop::bool::weighted(0.3)), 0..120,
    )) {
        let profile = [PROFILE, if is_slow { SLOW } else { "" }].concat();
        let mut model = Model {
            monitor: Process::join(&profile, FakeHost::new(&Machine::new())),
            profile,
            running: Vec::new(),
            parents: Vec::new(),
            in_flight: Vec::new(),
            share_handles: Vec::new(),
            next_va: 0,
        };
        for (who, step, kill, is_checked) in steps {
            if model.running.is_empty() {
                model.spawn();
            }
            let who = who.index(model.running.len());
            match kill {
                Some(writes) if writes % 4 == 0 && !model.parents.is_empty() => _ = model.parents.remove(0),
                Some(writes) => model.run_and_kill(who, &step, writes),
                None => model.run(who, &step),
            }
            // Unchecked steps leave the dead for a running process to reap, and to be killed at it.
            if is_checked {
                model.check();
            }
        }
        model.running.clear();
        model.parents.clear();
        model.check();
        model.in_flight.clear();
        model.check();
    }
}
