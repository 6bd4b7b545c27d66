//! What a device tells of its driver, if it can: the calls made to it, and the references to its
//! buffers.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Mutex;

use hsa_stress_model::lock;
use hsa_stress_model::signature::Resource;
use hsa_stress_protocol::observed::{Observed, ReferenceChange};
use hsa_stress_protocol::results::{DriverCall, Origin, Reference};

use super::{Holdings, Invocation};

/// How many of an HSA call's last driver calls are kept, beside as many that failed earlier.
const KEPT_CALLS: usize = 12;

thread_local! {
    /// The HSA call that this thread is in.
    static CURRENT: Cell<Option<Invocation>> = const { Cell::new(None) };
    /// The driver calls beneath its latest one.
    static CALLS: RefCell<Vec<DriverCall>> = const { RefCell::new(Vec::new()) };
}

/// The changes that no census has taken in yet, in the order that they happened.
static CHANGES: Mutex<Vec<Change>> = Mutex::new(Vec::new());

/// A reference to a buffer has been taken or dropped, during an HSA call or outside any.
#[derive(Clone, Copy)]
pub struct Change {
    it: ReferenceChange,
    during: Option<Invocation>,
}

/// Runs an HSA call, so that what the driver does meanwhile on this thread is put down to it.
pub fn during<T>(invocation: Invocation, call: impl FnOnce() -> T) -> T {
    CALLS.with_borrow_mut(Vec::clear);
    CURRENT.set(Some(invocation));
    let result = call();
    CURRENT.set(None);
    result
}

/// An observer that keeps the calls.
pub fn note_call(line: &str) {
    if let (["call", name, arguments, error], Some(_)) =
        (&Vec::from_iter(line.split('\t'))[..], CURRENT.get())
    {
        let call = DriverCall {
            name: (*name).to_owned(),
            arguments: (*arguments).to_owned(),
            error: (!error.is_empty()).then(|| (*error).to_owned()),
        };
        CALLS.with_borrow_mut(|calls| calls.push(call));
    }
}

/// The driver calls beneath this thread's latest HSA call.
pub fn latest_calls() -> Vec<DriverCall> {
    let mut calls = CALLS.with_borrow(Vec::clone);
    let last = calls.split_off(calls.len().saturating_sub(KEPT_CALLS));
    let failed = calls.into_iter().filter(|call| call.error.is_some());
    failed.take(KEPT_CALLS).chain(last).collect()
}

/// An observer that keeps the changes to references.
pub fn note_reference(line: &str) {
    if let Some(Observed::Reference(it)) = Observed::parse(line) {
        let during = CURRENT.get();
        lock(&CHANGES).push(Change { it, during });
    }
}

pub fn take_changes() -> Vec<Change> {
    std::mem::take(&mut lock(&CHANGES))
}

/// The references that HSA calls have taken to the buffers of one kind of memory.
#[derive(Default)]
pub struct Buffers {
    /// What took each, and how much of its count is left. One can be taken again before it is dropped.
    references: HashMap<(Reference, u64, u64), VecDeque<(Invocation, u64)>>,
    /// How many of those each buffer has.
    counts: HashMap<u64, u32>,
    /// The size of those buffers together.
    pub bytes: u64,
}

impl Buffers {
    /// The buffers that references of one kind, from one call of the scenario, still hold.
    pub fn held_by(&self, (kind, made_by): (Reference, Origin)) -> BTreeSet<u64> {
        let held = self.references.iter().filter(|(id, takers)| {
            id.0 == kind && takers.iter().any(|(taker, _)| taker.origin == made_by)
        });
        held.map(|(&(_, _, buffer), _)| buffer).collect()
    }

    pub fn apply(&mut self, change: Change, resource: Resource, holdings: &mut Holdings) {
        let Change { it: change, during } = change;
        let bytes = match resource {
            Resource::Gtt => change.gtt_bytes,
            _ => change.vram_bytes,
        };
        let (kind, buffer, mut count) = (change.kind, change.buffer, change.count.unsigned_abs());
        let id = (kind, change.key, buffer);
        if let Some(taker) = during.filter(|_| change.count > 0 && bytes > 0) {
            let takers = self.references.entry(id).or_default();
            takers.push_back((taker, count));
            holdings.take(taker.source(kind), bytes);
            let references = self.counts.entry(buffer).or_default();
            self.bytes += bytes * u64::from(*references == 0);
            *references += 1;
            return;
        }
        while let Some(takers) = self.references.get_mut(&id)
            && let Some((taker, left)) = takers.front_mut().filter(|_| change.count < 0)
        {
            if *left > count {
                return *left -= count;
            }
            count -= *left;
            let by = during.map(|it| it.origin);
            holdings.release(taker.source(kind), bytes, by);
            takers.pop_front();
            let references = self.counts.entry(buffer).or_insert(1);
            *references -= 1;
            self.bytes -= bytes * u64::from(*references == 0);
        }
    }
}
