//! What all of a worker's threads share. No lock in here is held across an HSA call.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use hsa_stress_model::allowance::{Allowance, Cost};
use hsa_stress_model::ledger::Ledger;
use hsa_stress_model::machine::{AgentId, Machine, MemoryId};
use hsa_stress_model::object::{Backing, Reservation};
use hsa_stress_model::plan::Demand;
use hsa_stress_model::release::Contract;
use hsa_stress_model::tally::Tally;
use hsa_stress_protocol::Job;
use hsa_stress_replay::OpenStream;
use hsa_stress_scenario::{Check, Scenario, Tuning, TuningValue};

use super::board::Board;
use super::budget::Budget;
use super::cpu::Prober;
use super::hooks::Hooks;
use super::hsa::Hsa;
use super::lock;
use super::outbox::Outbox;
use super::resources::Host;

/// A switch that any thread may set.
#[derive(Default)]
pub struct Flag(AtomicBool);

impl Flag {
    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub fn set(&self, to: bool) {
        self.0.store(to, Relaxed);
    }

    /// Clears it, and returns whether it was set.
    pub fn take(&self) -> bool {
        self.is_set() && self.0.swap(false, Relaxed)
    }
}

/// Gives a value that threads write at every call a cache line of its own, so that they can still
/// read its neighbours cheaply.
#[derive(Default)]
#[repr(align(128))]
pub struct Apart<T>(T);

impl<T> std::ops::Deref for Apart<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// What refers to one vmem handle.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Uses {
    pub references: u32,
    pub mappings: u32,
}

/// What changes as the steps run.
#[derive(Default)]
pub struct State {
    /// Blocks and reservations.
    pub ledger: Apart<Mutex<Ledger>>,
    /// Reservations, by address.
    pub reservations: Mutex<BTreeMap<u64, Reservation>>,
    /// vmem mappings, which lie inside reservations.
    pub mapped: Mutex<Ledger>,
    pub handles: Mutex<HashMap<u64, Uses>>,
    /// Where a CPU mapping has left a reservation in several pieces.
    pub seams: Mutex<BTreeSet<u64>>,
    pub reserved_bytes: AtomicU64,
    /// The most that a pass's unregistered reservations are padded by, on both sides, to align them.
    pub padding: Mutex<Cost>,
    /// Reservations have been seen to be memory that the CPU can use, and not mere addresses.
    pub backed_reservations: Flag,
    /// A mapping has ended, or memory that was mapped has lost its last user, since the last step.
    pub vmem_returned: Flag,
    pub allowance: Mutex<Allowance>,
    pub tally: Mutex<Tally>,
    pub last_correlation_id: AtomicU64,
    /// References to the runtime that `init` steps hold.
    pub extra_references: AtomicU64,
    /// The steps are running again, to look at a counter.
    pub rerun: Flag,
    /// A step has armed a fault.
    pub armed: Flag,
    /// A call that was allowed to fail did, so later steps may lack their access.
    pub refused: Flag,
    /// A call that was to succeed did not, so later steps may not meet the errors they expect.
    pub derailed: Flag,
    /// Something has run that sets things up at its first use, and keeps them.
    pub first_use: Flag,
    /// One thread has stopped, and the others should.
    pub stopping: Flag,
}

pub struct World<'s> {
    pub hsa: Hsa,
    pub machine: &'s Machine,
    pub contract: Contract,
    pub scenario: &'s Scenario,
    /// What runs in place of the scenario's steps, if they only outline a trace.
    pub trace: Option<OpenStream>,
    pub demand: Demand,
    pub job: &'s Job,
    pub board: &'static Board,
    pub outbox: &'static Outbox,
    pub hooks: Option<Hooks>,
    pub budget: Budget,
    pub prober: Prober,
    pub host: Host,
    /// The first CPU, and its usual pool.
    pub cpu: (AgentId, MemoryId),
    /// A bit for each check that runs.
    pub checks: u32,
    /// Whether small VRAM requests share blocks.
    pub fragments: bool,
    pub state: State,
}

/// The bits of [`World::checks`].
pub fn checks_of(scenario: &Scenario) -> u32 {
    Check::ALL
        .iter()
        .filter(|&&check| scenario.runs(check))
        .map(|&check| 1 << check as u32)
        .sum()
}

/// Whether ROCr's fragment allocator is on. Only the exact value 1 turns it off.
pub fn has_fragments() -> bool {
    std::env::var(Tuning::DisableFragmentAllocator.word()) != Ok(TuningValue(1).to_string())
}

impl World<'_> {
    #[inline]
    pub fn runs(&self, check: Check) -> bool {
        self.checks >> check as u32 & 1 == 1
    }

    /// Whether resources are counted.
    #[inline]
    pub fn counts(&self) -> bool {
        self.runs(Check::Leak) || self.runs(Check::Cost)
    }

    /// Whether any check needs to know which addresses are live.
    #[inline]
    pub fn keeps_ledger(&self) -> bool {
        self.runs(Check::Overlap) || self.runs(Check::Content) || self.runs(Check::Query)
    }

    /// Whether any check looks at a block itself, and not only at the call's result.
    #[inline]
    pub fn inspects(&self) -> bool {
        self.runs(Check::Content) || self.runs(Check::Query) || self.runs(Check::Access)
    }

    pub fn not_checked(&self, check: Check, why: impl FnOnce() -> String) {
        if self.runs(check) {
            self.outbox.not_checked(check, why);
        }
    }

    /// The GPU that owns a memory; none for the host's.
    #[inline]
    pub fn gpu_of(&self, memory: MemoryId) -> Option<AgentId> {
        let owner = self.machine.memories[memory].owner;
        self.machine.agents[owner].is_gpu().then_some(owner)
    }

    /// The live reservation that holds an address.
    pub fn reservation_at(&self, address: u64) -> Option<Reservation> {
        let reservations = lock(&self.state.reservations);
        let (_, &below) = reservations.range(..=address).next_back()?;
        (address < below.extent.end()).then_some(below)
    }

    /// Changes the allowance, if resources are counted.
    #[inline(always)]
    pub fn account(&self, change: impl FnOnce(&mut Allowance)) {
        if self.counts() {
            change(&mut lock(&self.state.allowance));
        }
    }

    /// Adds to what a piece of shared memory may cost for as long as it lives.
    pub fn charge_backing(&self, backing: &Backing, cost: Cost) {
        let mut state = backing.state();
        state.cost = state.cost.plus(cost);
        self.account(|allowance| allowance.charge(cost));
    }

    /// Drops a reference to shared memory. With the last one, all of it is due back.
    pub fn let_go(&self, backing: Arc<Backing>) {
        if let Some(last) = Arc::into_inner(backing) {
            let state = *last.state();
            if state.was_mapped {
                self.state.vmem_returned.set(true);
            }
            self.account(|allowance| allowance.refund(state.cost));
            self.budget.give_back(last.memory, last.bytes);
            self.budget.touch(last.memory, state.stamp.bytes(), 0);
        }
    }

    /// Changes what refers to a vmem handle, and returns what did before. A use is added after the
    /// call that makes it and removed before the call that ends it, as in the ledger.
    pub fn use_handle(&self, handle: u64, change: impl FnOnce(&mut Uses)) -> Uses {
        let mut handles = lock(&self.state.handles);
        let uses = handles.entry(handle).or_default();
        let before = *uses;
        change(uses);
        if *uses == Uses::default() {
            handles.remove(&handle);
        }
        before
    }
}
