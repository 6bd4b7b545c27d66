//! The table of processes that use the device.

use std::ops::Range;

use super::layout::device::{BOOT_NANOS, FIRST_PID, PROCESSES, PROCESSES_USED};
use super::layout::process::{END, PAGE_TABLE_BYTES, PID, SVM_BYTES, TOKEN, VRAM_BYTES};
use super::layout::record::HOLDERS;
use super::layout::{MOST_PROCESSES, Word};
use super::{Charge, Transaction};
use crate::Errno;
use crate::driver::kernel::GpuIndex;
use crate::driver::{Result, Token};

/// The storage that each process has for the pages that it maps from `/dev/kfd`.
const OWN_STORAGE_BYTES: u64 = 2 << 20;

/// A process, from when it joins the device until it exits or execs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::driver) struct ProcessId {
    pub(super) token: Token,
    index: usize,
}

impl ProcessId {
    /// A process that is not in the table yet.
    pub(super) fn unlisted(token: Token) -> Self {
        Self {
            token,
            index: MOST_PROCESSES,
        }
    }

    /// Its part of storage, which lies below every buffer.
    pub fn storage(self) -> Range<u64> {
        let start = self.index as u64 * OWN_STORAGE_BYTES;
        start..start + OWN_STORAGE_BYTES
    }

    /// A small number that no other live process has.
    pub fn index(self) -> u32 {
        self.index as u32
    }

    /// The field of a record, and the bit of it, that say whether the process is a holder.
    pub(super) fn holder_bit(self) -> (Word, u64) {
        (HOLDERS.plus(self.index / 64), 1 << (self.index % 64))
    }

    fn field(self, field: Word) -> Word {
        PROCESSES.plus(self.index * END.0 + field.0)
    }
}

/// What a process has on one GPU, as other processes see it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::driver) struct ProcessUsage {
    /// The figure in `vram_GPUID`.
    pub vram_bytes: u64,
    pub page_table_bytes: u64,
}

impl Transaction<'_> {
    /// Starts the device, unless another process has.
    pub(super) fn boot(&mut self) {
        if self.first_pid() == 0 {
            self.set(FIRST_PID, self.host.pid().into());
            self.set_time(BOOT_NANOS, self.now);
            for gpu in GpuIndex::all(&self.budgets.profile) {
                self.charge(Charge::Vram(gpu, self.budgets.idle_job_bytes()));
            }
        }
        self.commit();
    }

    pub fn first_pid(&self) -> u32 {
        self.get(FIRST_PID) as u32
    }

    fn entry(&self, index: usize) -> Option<ProcessId> {
        let token = Token(self.get(PROCESSES.plus(index * END.0 + TOKEN.0)));
        (token.0 != 0).then_some(ProcessId { token, index })
    }

    fn processes(&self) -> impl Iterator<Item = ProcessId> {
        (0..self.get(PROCESSES_USED) as usize).filter_map(|index| self.entry(index))
    }

    pub(super) fn add_process(&mut self, token: Token) -> Result<ProcessId> {
        self.reap();
        let index = (0..MOST_PROCESSES).find(|&index| self.entry(index).is_none());
        let index = index.ok_or(Errno::ENOSPC)?;
        let process = ProcessId { token, index };
        self.set(process.field(TOKEN), token.0);
        self.set(
            PROCESSES_USED,
            self.get(PROCESSES_USED).max(index as u64 + 1),
        );
        Ok(process)
    }

    pub(super) fn reap_processes(&mut self) {
        for index in 0..self.get(PROCESSES_USED) as usize {
            if let Some(process) = self.entry(index)
                && process != self.process
                && !self.host.is_token_open(process.token)
            {
                self.release_all(process);
                self.host.discard(process.storage());
                self.uncharge(Charge::UserPages(self.get(process.field(SVM_BYTES))));
                (0..END.0).for_each(|field| self.set(process.field(Word(field)), 0));
                self.commit();
            }
        }
    }

    /// Notes that the process has opened `/dev/kfd`.
    pub fn open_kfd(&mut self) {
        self.set(self.process.field(PID), self.host.pid().into());
    }

    /// Each process that has opened `/dev/kfd`, with its PID.
    pub fn kfd_processes(&self) -> Vec<(ProcessId, u32)> {
        let with_pid = |process: ProcessId| (process, self.get(process.field(PID)) as u32);
        let all = self.processes().map(with_pid);
        all.filter(|&(_, pid)| pid != 0).collect()
    }

    pub fn publish(&mut self, gpu: GpuIndex, usage: ProcessUsage) {
        let field = |field: Word| self.process.field(field.of(gpu));
        let (vram, page_tables) = (field(VRAM_BYTES), field(PAGE_TABLE_BYTES));
        self.set(vram, usage.vram_bytes);
        self.set(page_tables, usage.page_table_bytes);
    }

    /// `vram_GPUID`, which is 0 for a process that has ended.
    pub fn process_vram(&self, process: ProcessId, gpu: GpuIndex) -> u64 {
        (self.entry(process.index).filter(|&entry| entry == process))
            .map_or(0, |process| self.get(process.field(VRAM_BYTES.of(gpu))))
    }

    pub(super) fn page_table_bytes(&self, gpu: GpuIndex) -> u64 {
        let bytes = |process: ProcessId| self.get(process.field(PAGE_TABLE_BYTES.of(gpu)));
        self.processes().map(bytes).sum()
    }

    /// Charges the system budget for ranges of shared virtual memory.
    pub fn reserve_svm(&mut self, bytes: u64) -> Result {
        self.make_room(Charge::UserPages(bytes))?;
        self.charge(Charge::UserPages(bytes));
        self.add(self.process.field(SVM_BYTES), bytes);
        Ok(())
    }

    pub fn release_svm(&mut self, bytes: u64) {
        self.uncharge(Charge::UserPages(bytes));
        self.subtract(self.process.field(SVM_BYTES), bytes);
    }
}
