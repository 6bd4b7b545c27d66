//! Any sequence of calls keeps the budgets exact, and letting go of everything returns them to zero.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::Index;

use super::{MIB, Process, seeded};
use crate::driver::abi::drm::Prime;
use crate::driver::abi::kfd::{Id, ImportDmabuf, Svm, alloc_flags};
use crate::driver::kernel::GpuIndex;
use crate::driver::{Fd, PAGE};
use crate::{Call, Errno};

/// Small machines, with the limits that Linux would work out for them.
const DISCRETE: &str = "host.ram = '512 MiB'\n[gpu]\nchip = 'gfx1030'\ncount = 2\nvram = '128 MiB'";
const APU: &str =
    "host.ram = '512 MiB'\n[gpu]\nchip = 'gfx1035'\nvram = '64 MiB'\nvram-in-host-ram = true";
const NO_PAGE_TABLES: &str = "untidy.page-tables = false\n";
const TTM_LIMIT: u64 = 256 * MIB;
const PINNED: u64 = 4 * MIB;
const PAGE_TABLES: u64 = 8 * MIB;
const SVM_BASE: u64 = 1 << 46;

#[derive(Debug, Clone)]
enum Step {
    Allocate {
        gpu: usize,
        size: u64,
        flags: u32,
    },
    /// Takes one more reference, in the way that the second index picks.
    Share(Index, Index),
    /// Maps or unmaps a handle on a GPU.
    Toggle(Index, usize),
    /// Unmaps the first page of a CPU mapping.
    Trim(Index),
    Drop(Index),
    /// Gives attributes to some mebibytes of managed memory, or unmaps them.
    Managed {
        first: u64,
        count: u64,
        keep: bool,
    },
}

fn step() -> impl Strategy<Value = Step> {
    let flags = prop::sample::select(&[alloc_flags::VRAM, alloc_flags::GTT, alloc_flags::USERPTR]);
    let size = prop_oneof![1..3 * PAGE, 1..100 * MIB];
    prop_oneof![
        4 => (0..2usize, size, flags).prop_map(|(gpu, size, flags)| Step::Allocate { gpu, size, flags }),
        5 => any::<(Index, Index)>().prop_map(|(which, how)| Step::Share(which, how)),
        1 => (any::<Index>(), 0..2usize).prop_map(|(which, gpu)| Step::Toggle(which, gpu)),
        1 => any::<Index>().prop_map(Step::Trim),
        4 => any::<Index>().prop_map(Step::Drop),
        1 => (0..64u64, 1..32u64, any::<bool>())
            .prop_map(|(first, count, keep)| Step::Managed { first, count, keep }),
    ]
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Buffer {
    serial: u64,
    gpu: usize,
    bytes: u64,
    flags: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Reference {
    Kfd {
        handle: u64,
        imported: bool,
        mapped: [bool; 2],
    },
    Descriptor(Fd),
    Gem(u32),
    Cpu {
        start: u64,
        end: u64,
    },
}

/// What the figures should be, worked out afresh from the references that exist.
struct Model {
    process: Process,
    apu: bool,
    references: Vec<(Buffer, Reference)>,
    managed_mebibytes: BTreeSet<u64>,
    next_va: u64,
    stored_bytes: u64,
}

impl Model {
    fn gpus(&self) -> usize {
        self.process.render.len()
    }

    /// A discrete GPU's page structures take a 64th of its VRAM.
    fn system_limit(&self) -> u64 {
        (if self.apu { 252 } else { 248 }) * MIB
    }

    fn vram_limit(&self) -> u64 {
        (if self.apu { TTM_LIMIT } else { 128 * MIB }) - PAGE_TABLES - PINNED
    }

    fn sum(&self, bytes: impl Fn(Buffer) -> Option<u64>) -> u64 {
        let live: BTreeSet<_> = self.references.iter().map(|(buffer, _)| *buffer).collect();
        live.into_iter().filter_map(bytes).sum()
    }

    fn in_ttm(&self, flags: u32) -> bool {
        flags == alloc_flags::GTT || (flags == alloc_flags::VRAM && self.apu)
    }

    fn vram(&self, gpu: usize, round_to: u64) -> u64 {
        self.sum(|b| {
            (b.flags == alloc_flags::VRAM && b.gpu == gpu)
                .then(|| b.bytes.next_multiple_of(round_to))
        })
    }

    fn system_and_ttm(&self) -> (u64, u64) {
        let ttm = self.sum(|b| self.in_ttm(b.flags).then_some(b.bytes));
        let user = self.sum(|b| (b.flags == alloc_flags::USERPTR).then_some(b.bytes));
        (ttm + user + self.managed_mebibytes.len() as u64 * MIB, ttm)
    }

    fn fresh_va(&mut self) -> u64 {
        self.next_va += 1 << 30;
        self.next_va
    }

    fn allocate(&mut self, gpu: usize, size: u64, flags: u32) {
        let (va, bytes) = (self.fresh_va(), size.next_multiple_of(PAGE));
        let (system, ttm) = self.system_and_ttm();
        let fits = (flags != alloc_flags::VRAM || self.vram(gpu, 1) + bytes <= self.vram_limit())
            && (!self.in_ttm(flags) || ttm + bytes <= TTM_LIMIT)
            && ((flags == alloc_flags::VRAM && !self.apu) || system + bytes <= self.system_limit());
        let result = self.process.allocate(gpu, va, size, flags);
        assert_eq!(result.err(), (!fits).then_some(Errno::ENOMEM));
        if let Ok(args) = result {
            let handle = Reference::Kfd {
                handle: args.handle,
                imported: false,
                mapped: [false; 2],
            };
            self.references.push((
                Buffer {
                    serial: va,
                    gpu,
                    bytes,
                    flags,
                },
                handle,
            ));
            self.stored_bytes += if flags == alloc_flags::USERPTR {
                0
            } else {
                bytes
            };
        }
    }

    fn share(&mut self, index: usize, how: usize) {
        let ((buffer, reference), va) = (self.references[index], self.fresh_va());
        let process = &self.process;
        let new = match (reference, how) {
            (Reference::Kfd { handle, .. }, _) if buffer.flags == alloc_flags::USERPTR => {
                return assert_eq!(process.export(handle), Err(Errno::EPERM));
            }
            (Reference::Kfd { handle, .. }, _) => {
                Reference::Descriptor(process.export(handle).unwrap())
            }
            (Reference::Gem(handle), _) => {
                let args = process.call(
                    Call::PrimeHandleToFd,
                    Prime {
                        handle,
                        flags: 0,
                        fd: 0,
                    },
                );
                Reference::Descriptor(args.unwrap().fd as Fd)
            }
            (Reference::Descriptor(fd), 0) => {
                let args = ImportDmabuf {
                    va,
                    handle: 0,
                    gpu_id: GpuIndex(0).id(),
                    fd: fd as u32,
                };
                let handle = process.call(Call::ImportDmabuf, args).unwrap().handle;
                Reference::Kfd {
                    handle,
                    imported: true,
                    mapped: [false; 2],
                }
            }
            (Reference::Descriptor(fd), 1) => {
                let args = process.call(
                    Call::PrimeFdToHandle,
                    Prime {
                        handle: 0,
                        flags: 0,
                        fd: fd as u32,
                    },
                );
                Reference::Gem(args.unwrap().handle)
            }
            (Reference::Descriptor(fd), 2) => {
                let token = process.host.state().tokens[&fd].clone();
                let copy = process.host.receive(token);
                process.driver.duplicated(fd, copy);
                Reference::Descriptor(copy)
            }
            (Reference::Descriptor(fd), _) => {
                process.mmap(fd, 0, buffer.bytes, va).unwrap();
                Reference::Cpu {
                    start: va,
                    end: va + buffer.bytes,
                }
            }
            (Reference::Cpu { .. }, _) => return,
        };
        if !self.references.contains(&(buffer, new)) {
            self.references.push((buffer, new));
        }
    }

    fn toggle(&mut self, index: usize, gpu: usize) {
        if let Reference::Kfd { handle, mapped, .. } = &mut self.references[index].1 {
            let call = if mapped[gpu] {
                Call::UnmapMemoryFromGpu
            } else {
                Call::MapMemoryToGpu
            };
            self.process.page_table(call, *handle, gpu).unwrap();
            mapped[gpu] ^= true;
        }
    }

    fn release(&mut self, index: usize) {
        match self.references[index].1 {
            Reference::Kfd { handle, mapped, .. } => {
                for gpu in (0..2).filter(|&gpu| mapped[gpu]) {
                    assert_eq!(self.process.free(handle), Err(Errno::EBUSY));
                    self.toggle(index, gpu);
                }
                self.process.free(handle).unwrap();
            }
            Reference::Descriptor(fd) => self.process.close(fd),
            Reference::Gem(id) => {
                _ = self
                    .process
                    .call(Call::GemClose, Id { id, pad: 0 })
                    .unwrap()
            }
            Reference::Cpu { start, end } => self.process.driver.unmapped(start..end),
        }
        self.references.remove(index);
    }

    fn managed(&mut self, first: u64, count: u64, keep: bool) {
        let (start, size, wanted) = (SVM_BASE + first * MIB, count * MIB, first..first + count);
        if !keep {
            self.process.driver.unmapped(start..start + size);
            return self.managed_mebibytes.retain(|one| !wanted.contains(one));
        }
        let new = wanted
            .clone()
            .filter(|one| !self.managed_mebibytes.contains(one))
            .count() as u64;
        let fits = self.system_and_ttm().0 + new * MIB <= self.system_limit();
        let result = self.process.call(
            Call::Svm,
            Svm {
                start,
                size,
                op: 0,
                attributes: 0,
            },
        );
        assert_eq!(result.err(), (!fits).then_some(Errno::ENOMEM));
        self.managed_mebibytes.extend(wanted.filter(|_| fits));
    }

    fn run(&mut self, step: Step) {
        let count = self.references.len();
        match step {
            Step::Allocate { gpu, size, flags } => self.allocate(gpu % self.gpus(), size, flags),
            Step::Managed { first, count, keep } => self.managed(first, count, keep),
            _ if count == 0 => {}
            Step::Share(which, how) => self.share(which.index(count), how.index(4)),
            Step::Toggle(which, gpu) => self.toggle(which.index(count), gpu % self.gpus()),
            Step::Drop(which) => self.release(which.index(count)),
            Step::Trim(which) => {
                if let Reference::Cpu { start, end } = &mut self.references[which.index(count)].1
                    && *end - *start > PAGE
                {
                    self.process.driver.unmapped(*start..*start + PAGE);
                    *start += PAGE;
                }
            }
        }
    }

    fn check(&self) {
        let (system, ttm) = self.system_and_ttm();
        assert_eq!(self.process.host_used(), (system, ttm));
        for gpu in 0..self.gpus() {
            let (used, available) = if self.apu {
                (
                    0,
                    (self.vram_limit() - self.vram(gpu, 1))
                        .min(self.system_limit() - system)
                        .min(TTM_LIMIT - ttm),
                )
            } else {
                (
                    self.vram(gpu, 1),
                    self.vram_limit().saturating_sub(self.vram(gpu, 2 * MIB)),
                )
            };
            assert_eq!(self.process.card(gpu, "vram_used"), PINNED + used);
            assert_eq!(self.process.available(gpu), available);
            let gtt = self.sum(|b| (self.in_ttm(b.flags) && b.gpu == gpu).then_some(b.bytes));
            assert_eq!(self.process.card(gpu, "gtt_used"), gtt);
            let own = self.references.iter().filter(|(buffer, reference)| {
                (buffer.flags, buffer.gpu) == (alloc_flags::VRAM, gpu)
                    && matches!(
                        reference,
                        Reference::Kfd {
                            imported: false,
                            ..
                        }
                    )
            });
            assert_eq!(
                self.process.process_vram(gpu),
                Ok(own.map(|(buffer, _)| buffer.bytes).sum())
            );
        }
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn budgets_are_exact_and_return_to_zero(apu: bool, steps in prop::collection::vec(step(), 0..100)) {
        let mut model = Model {
            process: Process::on(&[NO_PAGE_TABLES, if apu { APU } else { DISCRETE }].concat()),
            apu,
            references: Vec::new(),
            managed_mebibytes: BTreeSet::new(),
            next_va: 0,
            stored_bytes: 0,
        };
        for step in steps {
            model.run(step);
            model.check();
        }
        while !model.references.is_empty() {
            model.release(0);
            model.check();
        }
        model.managed(0, 128, false);
        model.check();
        assert_eq!(model.process.host_used(), (0, 0));
        let discarded = &model.process.host.machine.state().discarded;
        assert_eq!(discarded.iter().map(|it| it.end - it.start - PAGE).sum::<u64>(), model.stored_bytes);
    }
}
