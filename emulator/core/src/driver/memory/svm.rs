//! Shared virtual memory: attributes on ranges of the program's own memory.
//!
//! The runtime uses it to lock host memory, and for managed memory. Pages never leave the host: a
//! prefetch is recorded, and reported back, but moves nothing.

use std::ops::Range;

use super::page_table::Pte;
use crate::Errno;
use crate::driver::abi::Layout;
use crate::driver::abi::kfd::svm_attribute::{
    ACCESS, ACCESS_IN_PLACE, CLR_FLAGS, GRANULARITY, NO_ACCESS, PREFERRED_LOC, PREFETCH_LOC,
    SET_FLAGS,
};
use crate::driver::abi::kfd::svm_location::{SYSMEM, UNDEFINED};
use crate::driver::abi::kfd::{Svm, SvmAttribute, svm_flags, svm_op};
use crate::driver::kernel::{GpuIndex, Kernel};
use crate::driver::{Location, PAGE, Result};

/// The attributes of some pages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::driver) struct SvmRange {
    preferred: u32,
    prefetch: u32,
    /// The set of GPUs with access.
    access: u32,
    /// The set of GPUs with access that causes no migration.
    in_place: u32,
    /// The set of GPUs that have it mapped. Linux leaves it mapped on one that loses access.
    mapped: u32,
    flags: u32,
    granularity: u32,
}

impl SvmRange {
    fn is_accessible(self, gpu: GpuIndex) -> bool {
        (self.access | self.in_place | self.mapped) & gpu.bit() != 0
    }
}

/// An attribute that has been checked, as a change to a range.
type Change = Box<dyn Fn(&mut SvmRange)>;

impl Kernel {
    /// The attributes follow the argument, at `address`, in at most `room` bytes.
    pub fn svm(&mut self, args: &mut Svm, address: u64, room: usize) -> Result {
        let fits = args.attributes as usize <= room / SvmAttribute::BYTES;
        if !fits
            || args.start == 0
            || args.size == 0
            || !(args.start | args.size).is_multiple_of(PAGE)
        {
            return Err(Errno::EINVAL);
        }
        let mut attributes: Vec<SvmAttribute> = self.read_array(address, args.attributes)?;
        let range = args.start..args.start.checked_add(args.size).ok_or(Errno::EOVERFLOW)?;
        match args.op {
            svm_op::SET_ATTR => self.set_svm(range, &attributes),
            svm_op::GET_ATTR => {
                self.get_svm(range, &mut attributes)?;
                self.write_array(address, &attributes)
            }
            _ => Err(Errno::EINVAL),
        }
    }

    /// What pages have before anything is set. With XNACK every GPU can fault them in.
    fn default_svm(&self) -> SvmRange {
        SvmRange {
            preferred: UNDEFINED,
            prefetch: UNDEFINED,
            access: if self.xnack { u32::MAX } else { 0 },
            in_place: 0,
            mapped: 0,
            flags: svm_flags::HOST_ACCESS | svm_flags::COHERENT,
            granularity: 9,
        }
    }

    /// Only ordinary memory qualifies, and only where no GPU has a buffer.
    fn check_svm_range(&self, range: &Range<u64>) -> Result {
        if self.cpu_mappings.overlaps(range.clone()) || !self.host.is_mapped(range.clone()) {
            return Err(Errno::EFAULT);
        }
        let mut vms = self.gpus.iter().filter_map(|gpu| gpu.vm);
        if vms.any(|vm| self.clients[&vm].page_table.overlaps(range.clone())) {
            return Err(Errno::EADDRINUSE);
        }
        Ok(())
    }

    fn svm_change(&self, SvmAttribute { kind, value }: SvmAttribute) -> Result<Change> {
        let gpu = self.gpu(value).map(GpuIndex::bit);
        let is_place = value == SYSMEM || gpu.is_ok();
        Ok(match kind {
            PREFERRED_LOC if is_place || value == UNDEFINED => {
                Box::new(move |range| range.preferred = value)
            }
            PREFETCH_LOC if is_place => Box::new(move |range| range.prefetch = value),
            ACCESS | ACCESS_IN_PLACE | NO_ACCESS => {
                let gpu = gpu?;
                let only_for = move |wanted| if kind == wanted { gpu } else { 0 };
                Box::new(move |range| {
                    range.access = range.access & !gpu | only_for(ACCESS);
                    range.in_place = range.in_place & !gpu | only_for(ACCESS_IN_PLACE);
                })
            }
            SET_FLAGS => Box::new(move |range| range.flags |= value),
            CLR_FLAGS => Box::new(move |range| range.flags &= !value),
            GRANULARITY => Box::new(move |range| range.granularity = value.min(63)),
            _ => return Err(Errno::EINVAL),
        })
    }

    fn set_svm(&mut self, range: Range<u64>, attributes: &[SvmAttribute]) -> Result {
        let changes = attributes
            .iter()
            .map(|&attribute| self.svm_change(attribute));
        let changes = changes.collect::<Result<Vec<_>>>()?;
        if self.gpus.iter().all(|gpu| gpu.vm.is_none()) {
            return Err(Errno::EINVAL);
        }
        self.check_svm_range(&range)?;
        if !self.xnack {
            self.retrying_without_vanished_svm(|kernel| {
                let bytes = range.end - range.start - kernel.svm_bytes(&range);
                (kernel.device).transaction(|shared| shared.reserve_svm(bytes))
            })?;
            self.observe_usage(GpuIndex(0));
        }
        let mut known = self.svm.take(range.clone()).into_iter().peekable();
        let mut at = range.start;
        while at < range.end {
            let (piece, mut state) = known
                .next_if(|(piece, _)| piece.start == at)
                .unwrap_or_else(|| {
                    (
                        at..known.peek().map_or(range.end, |(next, _)| next.start),
                        self.default_svm(),
                    )
                });
            changes.iter().for_each(|change| change(&mut state));
            at = piece.end;
            if !self.xnack {
                self.map_svm(&piece, &mut state);
            }
            self.svm.insert_merged(piece, state);
        }
        Ok(())
    }

    /// Without XNACK, a range is mapped at once on each GPU that has access to it.
    fn map_svm(&mut self, range: &Range<u64>, state: &mut SvmRange) {
        state.mapped |= state.access | state.in_place;
        for gpu in GpuIndex::all(&self.profile) {
            if state.is_accessible(gpu)
                && let Ok(vm) = self.vm(gpu)
            {
                self.client_mut(vm)
                    .page_table
                    .make_svm_tables(range.clone());
            }
        }
    }

    /// Reports what all the known pages of `range` have in common.
    fn get_svm(&self, range: Range<u64>, attributes: &mut [SvmAttribute]) -> Result {
        self.check_svm_range(&range)?;
        let mut states: Vec<_> = self
            .svm
            .overlapping(range)
            .map(|(_, state)| *state)
            .collect();
        if states.is_empty() {
            states.push(self.default_svm());
        }
        let fold = |field: fn(&SvmRange) -> u32, join: fn(u32, u32) -> u32| {
            states.iter().map(field).reduce(join).unwrap_or_default()
        };
        let agree = |a, b| if a == b { a } else { UNDEFINED };
        for SvmAttribute { kind, value } in attributes {
            match *kind {
                PREFERRED_LOC => *value = fold(|state| state.preferred, agree),
                PREFETCH_LOC => *value = fold(|state| state.prefetch, agree),
                SET_FLAGS => *value = fold(|state| state.flags, |a, b| a & b),
                CLR_FLAGS => *value = !fold(|state| state.flags, |a, b| a | b),
                GRANULARITY => *value = fold(|state| state.granularity, u32::min),
                ACCESS => {
                    let gpu = self.gpu(*value)?.bit();
                    if fold(|state| state.access, |a, b| a & b) & gpu == 0 {
                        let in_place = fold(|state| state.in_place, |a, b| a & b) & gpu != 0;
                        *kind = if in_place { ACCESS_IN_PLACE } else { NO_ACCESS };
                    }
                }
                _ => return Err(Errno::EINVAL),
            }
        }
        Ok(())
    }

    /// How much of `range` has attributes.
    fn svm_bytes(&self, range: &Range<u64>) -> u64 {
        let known = self.svm.overlapping(range.clone());
        known
            .map(|(piece, _)| piece.end.min(range.end) - piece.start.max(range.start))
            .sum()
    }

    /// Attributes last until their pages are unmapped.
    pub(super) fn drop_svm(&mut self, range: Range<u64>) {
        let bytes = self
            .svm
            .take(range)
            .iter()
            .map(|(piece, _)| piece.end - piece.start)
            .sum();
        if bytes > 0 && !self.xnack {
            self.device.transaction(|shared| shared.release_svm(bytes));
        }
    }

    /// Runs `reserve`, and again if it may have failed for the sake of ranges that are gone.
    pub(super) fn retrying_without_vanished_svm<T>(
        &mut self,
        reserve: impl Fn(&mut Self) -> Result<T>,
    ) -> Result<T> {
        reserve(self).or_else(|_| {
            self.drop_vanished_svm();
            reserve(self)
        })
    }

    /// Catches up with pages that went unannounced, as when `free` unmaps a large block.
    fn drop_vanished_svm(&mut self) {
        let mut suspects: Vec<_> = self
            .svm
            .overlapping(0..u64::MAX)
            .map(|(range, _)| range)
            .collect();
        suspects.retain(|range| !self.host.is_mapped(range.clone()));
        for page in suspects
            .into_iter()
            .flat_map(|range| range.step_by(PAGE as usize))
        {
            if !self.host.is_mapped(page..page + PAGE) {
                self.drop_svm(page..page + PAGE);
            }
        }
    }

    /// Ranges are charged to the system budget only while XNACK is off.
    pub fn switch_xnack(&mut self, enabled: bool) -> Result {
        self.drop_vanished_svm();
        let bytes = self.svm_bytes(&(0..u64::MAX));
        if enabled {
            self.device.transaction(|shared| shared.release_svm(bytes));
        } else {
            self.device
                .transaction(|shared| shared.reserve_svm(bytes))?;
        }
        self.xnack = enabled;
        Ok(())
    }

    /// The pages around `va` that `gpu` reaches through shared virtual memory.
    pub fn svm_mapping(&self, gpu: GpuIndex, va: u64) -> Option<(Range<u64>, Pte)> {
        let page = va / PAGE * PAGE;
        let (range, state) = match self.svm.get(va) {
            Some((range, state)) => (range, *state),
            None if self.cpu_mappings.get(va).is_some() => return None,
            None => (page..page.checked_add(PAGE)?, self.default_svm()),
        };
        let writable = state.flags & svm_flags::GPU_RO == 0;
        let pte = Pte {
            location: Location::Process(range.start),
            readable: true,
            writable,
        };
        state.is_accessible(gpu).then_some((range, pte))
    }
}
