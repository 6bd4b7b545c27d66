//! KFD events: how a thread sleeps until a signal changes or the GPU faults.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, MutexGuard};
use std::time::Duration;

use super::abi::Layout;
use super::abi::kfd::limits::SIGNAL_EVENT_LIMIT;
use super::abi::kfd::{
    CreateEvent, EventData, Id, MemoryException, WaitEvents, event_type, kfd_offset, wait_result,
};
use super::kernel::Kernel;
use super::memory::EVENT_PAGE_BYTES;
use super::numbers::Numbers;
use super::{Driver, Location, Result, sleep};
use crate::Errno;

/// Signal events have the ids below [`SIGNAL_EVENT_LIMIT`], each with a slot in the event page.
const FIRST_OTHER_ID: u32 = 1 << 30;
/// What a slot holds until the GPU writes to it.
const UNSIGNALLED: u64 = u64::MAX;

struct Event {
    kind: u32,
    auto_reset: bool,
    signalled: bool,
    /// One more than the number of times that it was set.
    age: u64,
    exception: MemoryException,
    sleepers: Vec<Arc<Condvar>>,
}

impl Event {
    fn set(&mut self) {
        self.signalled = !self.auto_reset || self.sleepers.is_empty();
        self.age += 1;
        self.sleepers
            .iter()
            .for_each(|sleeper| sleeper.notify_one());
    }
}

pub(super) struct Events {
    by_id: BTreeMap<u32, Event>,
    signal_ids: Numbers,
    other_ids: Numbers,
    page: Option<Location>,
    /// The allocation that the program gave as the event page. It can never be freed.
    pub page_handle: Option<u64>,
    /// That allocation's address on the GPU, where the CPU usually has it mapped too.
    page_address: u64,
}

impl Default for Events {
    fn default() -> Self {
        Self {
            by_id: BTreeMap::new(),
            signal_ids: Numbers::starting_at(1),
            other_ids: Numbers::starting_at(FIRST_OTHER_ID),
            page: None,
            page_handle: None,
            page_address: 0,
        }
    }
}

impl Events {
    /// Tells the program of a GPU page fault.
    pub fn raise(&mut self, exception: MemoryException) {
        for event in self
            .by_id
            .values_mut()
            .filter(|event| event.kind == event_type::MEMORY)
        {
            event.exception = exception;
            event.set();
        }
    }

    /// An event that the program itself may set and reset.
    fn signal(&mut self, id: u32) -> Result<&mut Event> {
        self.by_id
            .get_mut(&id)
            .filter(|event| event.kind == event_type::SIGNAL)
            .ok_or(Errno::EINVAL)
    }
}

/// One of the events that a thread waits for.
struct Awaited {
    id: u32,
    /// The event's age when the wait began, unless it had already fired.
    pending_at_age: Option<u64>,
    wants_age: bool,
}

impl Kernel {
    pub fn create_event(&mut self, args: &mut CreateEvent) -> Result {
        if args.page != 0 {
            let allocation = self.allocations.get(&args.page).ok_or(Errno::EINVAL)?;
            let buffer = &self.buffers[allocation.buffer];
            let in_storage = matches!(buffer.location, Location::Storage(_));
            if self.events.page.is_some() || !in_storage || buffer.bytes < EVENT_PAGE_BYTES {
                return Err(Errno::EINVAL);
            }
            self.events.page_address = allocation.va;
            self.set_event_page(buffer.location)?;
            self.events.page_handle = Some(args.page);
        }
        args.page = 0;
        if [event_type::SIGNAL, event_type::DEBUG_EVENT].contains(&args.kind) {
            if self.events.page.is_none() {
                self.set_event_page(Location::Storage(self.event_page_offset()))?;
            }
            let id = self.events.signal_ids.take();
            if id >= SIGNAL_EVENT_LIMIT {
                self.events.signal_ids.give_back(id);
                return Err(Errno::ENOSPC);
            }
            (args.page, args.slot, args.id) = (kfd_offset::EVENTS, id, id);
        } else {
            args.id = self.events.other_ids.take();
        }
        args.trigger_data = args.id;
        let event = Event {
            kind: args.kind,
            auto_reset: args.auto_reset != 0,
            signalled: false,
            age: 1,
            exception: MemoryException::default(),
            sleepers: Vec::new(),
        };
        self.events.by_id.insert(args.id, event);
        Ok(())
    }

    fn set_event_page(&mut self, page: Location) -> Result {
        self.host
            .write(page, &vec![0xff; EVENT_PAGE_BYTES as usize])?;
        self.events.page = Some(page);
        Ok(())
    }

    pub fn destroy_event(&mut self, args: &mut Id) -> Result {
        let events = &mut self.events;
        events.by_id.remove(&args.id).ok_or(Errno::EINVAL)?.set();
        let ids = if args.id < SIGNAL_EVENT_LIMIT {
            &mut events.signal_ids
        } else {
            &mut events.other_ids
        };
        ids.give_back(args.id);
        Ok(())
    }

    pub fn set_event(&mut self, args: &mut Id) -> Result {
        self.events.signal(args.id).map(Event::set)
    }

    pub fn reset_event(&mut self, args: &mut Id) -> Result {
        self.events
            .signal(args.id)
            .map(|event| event.signalled = false)
    }

    /// An interrupt from the GPU, which has written to some event's slot: probably that of `hint`.
    pub fn interrupt(&mut self, hint: u32) {
        let Some(page) = self.events.page else { return };
        let mut events = std::mem::take(&mut self.events.by_id);
        let acknowledge = |(&id, event): (&u32, &mut Event)| {
            let offset = 8 * u64::from(id);
            let written = self.clear_slot(page.after(offset), self.events.page_address + offset);
            if written {
                event.set();
            }
            written
        };
        if hint >= SIGNAL_EVENT_LIMIT || !events.range_mut(hint..=hint).any(acknowledge) {
            events
                .range_mut(..SIGNAL_EVENT_LIMIT)
                .for_each(|event| _ = acknowledge(event));
        }
        self.events.by_id = events;
    }

    /// Resets a slot of the event page, and says whether it had been written. Through the CPU's own
    /// mapping that takes no system call.
    fn clear_slot(&self, slot: Location, likely_address: u64) -> bool {
        let before = Cell::new(UNSIGNALLED);
        let clear = |word| {
            before.set(word);
            UNSIGNALLED
        };
        let view = self.cpu_view(likely_address, slot);
        if view.is_some_and(|address| self.host.update(address, &clear).is_ok()) {
            return before.get() != UNSIGNALLED;
        }
        let mut word = [0; 8];
        self.host.read(slot, &mut word).is_ok()
            && u64::decode(&word) != UNSIGNALLED
            && self.host.write(slot, &UNSIGNALLED.to_le_bytes()).is_ok()
    }

    /// Reads what the program waits for, and joins the sleepers of each event yet to fire.
    fn begin_wait(
        &mut self,
        args: &WaitEvents,
        me: &Arc<Condvar>,
        awaited: &mut Vec<Awaited>,
    ) -> Result {
        for EventData { id, last_age, .. } in self.read_array(args.events_pointer, args.events)? {
            let event = self.events.by_id.get_mut(&id).ok_or(Errno::EINVAL)?;
            let wants_age =
                self.profile.kfd_minor >= 14 && event.kind == event_type::SIGNAL && last_age != 0;
            let fired = event.signalled || (wants_age && last_age != event.age);
            event.signalled &= !event.auto_reset;
            if !fired {
                event.sleepers.push(Arc::clone(me));
            }
            awaited.push(Awaited {
                id,
                pending_at_age: (!fired).then_some(event.age),
                wants_age,
            });
        }
        Ok(())
    }

    /// The event, if it has fired. Fails if it was destroyed meanwhile.
    fn fired(&self, awaited: &Awaited, me: &Arc<Condvar>) -> Result<Option<&Event>> {
        let event = self.events.by_id.get(&awaited.id).ok_or(Errno::EIO)?;
        let Some(age) = awaited.pending_at_age else {
            return Ok(Some(event));
        };
        if !event
            .sleepers
            .iter()
            .any(|sleeper| Arc::ptr_eq(sleeper, me))
        {
            return Err(Errno::EIO);
        }
        Ok((event.age != age).then_some(event))
    }

    /// If the wait is over, tells the program of each event that fired.
    fn try_finish_wait(
        &self,
        args: &WaitEvents,
        me: &Arc<Condvar>,
        awaited: &[Awaited],
    ) -> Result<bool> {
        let mut count = 0;
        for one in awaited {
            count += usize::from(self.fired(one, me)?.is_some());
        }
        if count < awaited.len() && (args.all != 0 || count == 0) {
            return Ok(false);
        }
        for (index, one) in awaited.iter().enumerate() {
            let record =
                Location::Process(args.events_pointer).after((index * EventData::BYTES) as u64);
            match self.fired(one, me)? {
                Some(event) if event.kind == event_type::MEMORY => {
                    self.host.write(record, &event.exception.to_bytes())?;
                }
                Some(event) if one.wants_age => {
                    self.host.write(record, &event.age.to_le_bytes())?
                }
                _ => {}
            }
        }
        Ok(true)
    }
}

impl Driver {
    pub(super) fn wait_events<'a>(
        &'a self,
        mut kernel: MutexGuard<'a, Kernel>,
        args: &mut WaitEvents,
    ) -> (MutexGuard<'a, Kernel>, Result) {
        let (me, mut awaited) = (Arc::new(Condvar::new()), Vec::new());
        let deadline = (args.timeout_ms != u32::MAX)
            .then(|| kernel.host.now() + Duration::from_millis(args.timeout_ms.into()));
        let mut finished = kernel.begin_wait(args, &me, &mut awaited).map(|()| false);
        // Ringing a doorbell makes no system call, so this may be the first we hear of new work.
        if kernel.run_queues() {
            self.engines.notify_one();
        }
        while finished == Ok(false) {
            finished = kernel.try_finish_wait(args, &me, &awaited);
            let left = deadline.map(|deadline| deadline.saturating_sub(kernel.host.now()));
            if finished != Ok(false) || left == Some(Duration::ZERO) {
                break;
            }
            kernel = sleep(&me, kernel, left);
        }
        for one in &awaited {
            if let Some(event) = kernel.events.by_id.get_mut(&one.id) {
                event.sleepers.retain(|sleeper| !Arc::ptr_eq(sleeper, &me));
            }
        }
        args.result = match finished {
            Ok(true) => wait_result::COMPLETE,
            Ok(false) => wait_result::TIMEOUT,
            Err(_) => wait_result::FAIL,
        };
        (kernel, finished.map(drop))
    }
}
