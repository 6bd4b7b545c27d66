//! Sync objects, on which the newest runtimes wait for a change to a page table.
//!
//! Our page tables change at once, so a fence is signalled as soon as it exists. All that a wait
//! can wait for is that some thread adds the fence.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::ClientId;
use crate::Errno;
use crate::driver::abi::drm::{SyncobjCreate, TimelineWait, syncobj_flags, wait_flags};
use crate::driver::abi::kfd::Id;
use crate::driver::kernel::Kernel;
use crate::driver::numbers::Numbers;
use crate::driver::{Driver, Result, sleep};

/// The latest point of a timeline, if it has a fence. A fence outside any timeline is at point 0.
///
/// A wait holds its sync objects, so they can outlive their handles.
#[derive(Clone)]
pub(super) struct Syncobj(Arc<Mutex<Option<u64>>>);

impl Syncobj {
    fn latest(&self) -> MutexGuard<'_, Option<u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has_reached(&self, point: u64) -> bool {
        *self.latest() >= Some(point)
    }

    /// A timeline never goes back, but point 0 replaces it.
    pub fn signal(&self, point: u64) {
        let mut latest = self.latest();
        *latest = Some(point).max(latest.filter(|_| point != 0));
    }
}

/// A client's sync objects.
pub(super) struct Syncobjs {
    by_handle: BTreeMap<u32, Syncobj>,
    handle_numbers: Numbers,
}

impl Default for Syncobjs {
    fn default() -> Self {
        Self {
            by_handle: BTreeMap::new(),
            handle_numbers: Numbers::starting_at(1),
        }
    }
}

impl Syncobjs {
    pub fn find(&self, handle: u32) -> Result<Syncobj> {
        self.by_handle.get(&handle).cloned().ok_or(Errno::ENOENT)
    }
}

impl Kernel {
    pub fn syncobj_create(&mut self, id: ClientId, args: &mut SyncobjCreate) -> Result {
        let latest = match args.flags {
            0 => None,
            syncobj_flags::SIGNALED => Some(0),
            _ => return Err(Errno::EINVAL),
        };
        let syncobjs = &mut self.client_mut(id).syncobjs;
        args.handle = syncobjs.handle_numbers.take();
        let syncobj = Syncobj(Arc::new(Mutex::new(latest)));
        syncobjs.by_handle.insert(args.handle, syncobj);
        Ok(())
    }

    pub fn syncobj_destroy(&mut self, id: ClientId, args: &mut Id) -> Result {
        let syncobjs = &mut self.client_mut(id).syncobjs;
        if args.pad != 0 || syncobjs.by_handle.remove(&args.id).is_none() {
            return Err(Errno::EINVAL);
        }
        syncobjs.handle_numbers.give_back(args.id);
        Ok(())
    }

    /// Checks a wait, and gives each sync object with the point that it must reach.
    fn awaited_points(&self, id: ClientId, args: &TimelineWait) -> Result<Vec<(Syncobj, u64)>> {
        use wait_flags::{WAIT_ALL, WAIT_AVAILABLE, WAIT_DEADLINE, WAIT_FOR_SUBMIT};
        if args.flags & !(WAIT_ALL | WAIT_FOR_SUBMIT | WAIT_AVAILABLE | WAIT_DEADLINE) != 0 {
            return Err(Errno::EINVAL);
        }
        let handles = self.read_array(args.handles_pointer, args.count)?;
        let syncobjs = (handles.into_iter())
            .map(|handle| self.clients[&id].syncobjs.find(handle))
            .collect::<Result<Vec<_>>>()?;
        let points = match args.points_pointer {
            0 => vec![0; syncobjs.len()],
            pointer => self.read_array(pointer, args.count)?,
        };
        let awaited: Vec<_> = syncobjs.into_iter().zip(points).collect();
        let may_lack_fences = args.flags & (WAIT_FOR_SUBMIT | WAIT_AVAILABLE) != 0;
        if may_lack_fences
            || awaited
                .iter()
                .all(|(syncobj, point)| syncobj.has_reached(*point))
        {
            Ok(awaited)
        } else {
            Err(Errno::EINVAL)
        }
    }
}

impl Driver {
    pub(in crate::driver) fn timeline_wait<'a>(
        &'a self,
        mut kernel: MutexGuard<'a, Kernel>,
        id: ClientId,
        args: &mut TimelineWait,
    ) -> (MutexGuard<'a, Kernel>, Result) {
        let awaited = match kernel.awaited_points(id, args) {
            Ok(awaited) if !awaited.is_empty() => awaited,
            nothing_to_wait_for => return (kernel, nothing_to_wait_for.map(drop)),
        };
        let deadline = Duration::from_nanos(args.timeout_nanos.cast_signed().max(0) as u64);
        let is_reached = |(syncobj, point): &(Syncobj, u64)| syncobj.has_reached(*point);
        loop {
            if let Some(first) = awaited.iter().position(is_reached)
                && (args.flags & wait_flags::WAIT_ALL == 0 || awaited.iter().all(is_reached))
            {
                args.first_signaled = first as u32;
                return (kernel, Ok(()));
            }
            let left = deadline.saturating_sub(kernel.host.monotonic_now());
            if left.is_zero() {
                return (kernel, Err(Errno::ETIME));
            }
            kernel = sleep(&self.fences, kernel, Some(left));
        }
    }
}
