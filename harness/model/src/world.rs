//! What all the threads of a scenario share.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Mutex, MutexGuard, RwLock};

use crossbeam_utils::CachePadded;
use hsa_stress_scenario::op::{End, Processes, Start};
use hsa_stress_scenario::{Check, Need, Scenario, Tuning, TuningValue, Via};

use crate::allowance::{Allowance, Cost};
use crate::budget::Budget;
use crate::circumstance::Circumstance;
use crate::inheritance::Inheritance;
use crate::ledger::Ledger;
use crate::machine::{AgentId, Machine, Place, Unmet};
use crate::object::{Epoch, Extent, Reservation};
use crate::plan::Demand;
use crate::release::Contract;

/// What refers to one vmem handle.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Uses {
    pub references: u32,
    pub mappings: u32,
}

/// What changes as the steps run.
#[derive(Debug, Default)]
pub struct State {
    /// Blocks and reservations.
    pub(crate) ledger: Ledger,
    /// Reservations, by address.
    pub(crate) reservations: BTreeMap<u64, Reservation>,
    /// The end of each reservation with no guard page that the running threads have freed, with the value of
    /// [`World::unguarded_frees`] at the latest such free.
    pub(crate) freed_ends: BTreeMap<u64, u64>,
    /// vmem mappings, which lie inside reservations.
    pub mapped: Ledger,
    handles: HashMap<u64, Uses>,
    /// The addresses that the runtime has given to memory that lives elsewhere: the buffers of
    /// imports, and the pages of locks. Two may be given the same.
    pub(crate) aliases: Vec<Extent>,
    /// Where a CPU mapping has left a reservation in several pieces.
    pub seams: BTreeSet<u64>,
    pub(crate) reserved_bytes: u64,
    /// For each pass that has begun, the most that each circumstance can account for of its leak.
    pub bounds: Vec<BTreeMap<Circumstance, Cost>>,
    pub allowance: Allowance,
    /// The address of the first fragment of which an IPC handle was made.
    pub(crate) first_exported_fragment: Option<u64>,
    /// How many threads are making an IPC handle of a fragment.
    pub(crate) fragment_exporters: u32,
    /// References to the runtime that `init` steps hold.
    pub(crate) extra_references: u64,
    /// Reservations have been seen to be memory that the CPU can use, and not mere addresses.
    pub(crate) backed_reservations: bool,
    /// A mapping has ended, or mapped memory has lost its last user. The executor clears this.
    pub vmem_returned: bool,
    /// A GPU has been given a copy from a peer's attached block into its own memory or a mapping. ROCr may
    /// make a queue for that, which no copy of ordinary blocks needs.
    pub has_pulled_from_peer: bool,
    /// A call that was allowed to fail did, so later steps may lack their objects or their access.
    pub(crate) refused: bool,
    /// A call that was to succeed did not, so later steps may not meet the errors that they expect.
    pub(crate) call_failed: bool,
}

impl State {
    /// Notes that a circumstance can account for so much more.
    pub(crate) fn bound(&mut self, circumstance: Circumstance, more: Cost) {
        if let Some(bounds) = self.bounds.last_mut() {
            let bound = bounds.entry(circumstance).or_default();
            *bound = bound.saturating_plus(more);
        }
    }

    /// Notes a new mapping. Padding that has stayed, from this pass or an earlier one, may have moved it to
    /// new addresses, with page tables of their own.
    pub(crate) fn bound_page_tables(&mut self) {
        let padding = Circumstance::AlignedUnregistered;
        if self.bounds.iter().any(|it| it.contains_key(&padding)) {
            self.bound(padding, Cost::LEFTOVER_TABLES);
        }
    }

    pub fn has_reservations(&self) -> bool {
        !self.reservations.is_empty()
    }

    /// The live reservation that holds an address.
    pub fn reservation_at(&self, address: u64) -> Option<Reservation> {
        let (_, &below) = self.reservations.range(..=address).next_back()?;
        (address < below.extent.end()).then_some(below)
    }

    /// Whether an address is the first byte past a live reservation.
    pub(crate) fn follows_reservation(&self, address: u64) -> bool {
        let below = self.reservation_at(address.wrapping_sub(1));
        below.is_some_and(|it| it.extent.end() == address)
    }

    pub(crate) fn forget_alias(&mut self, alias: Extent) {
        let place = self.aliases.iter().rposition(|&it| it == alias);
        place.map(|place| self.aliases.swap_remove(place));
    }

    /// Whether a live import or lock shares a byte with `range`.
    pub(crate) fn is_aliased(&self, range: Extent) -> bool {
        let overlaps = |it: &Extent| it.address < range.end() && range.address < it.end();
        self.aliases.iter().any(overlaps)
    }

    /// Whether every call so far that could succeed did.
    pub(crate) fn all_succeeded(&self) -> bool {
        !self.refused && !self.call_failed
    }

    /// Changes what refers to a vmem handle, and returns what did before. A use is added after the
    /// call that makes it and removed before the call that ends it, as in the ledger.
    pub(crate) fn use_handle(&mut self, handle: u64, change: impl FnOnce(&mut Uses)) -> Uses {
        let before = self.handles.remove(&handle).unwrap_or_default();
        let mut after = before;
        change(&mut after);
        self.handles
            .extend((after != Uses::default()).then_some((handle, after)));
        before
    }
}

/// A scenario on a machine.
pub struct World<'s> {
    pub machine: &'s Machine,
    pub scenario: &'s Scenario,
    pub demand: Demand,
    pub budget: Budget,
    /// The first CPU that has memory, and its usual pool.
    pub host: Place,
    /// Whether small VRAM requests share blocks.
    pub fragments: bool,
    /// Where the identities of patterns start. Memory may still hold an earlier process's.
    pub next_identity: AtomicU64,
    /// What the steps avoid, if this is a [control run](Circumstance::control).
    pub without: BTreeSet<Circumstance>,
    pub(crate) contract: Contract,
    pub(crate) seed: u64,
    pub(crate) disruptive: bool,
    /// Whether this process is a forked copy of one that had started the runtime.
    pub(crate) is_forked: bool,
    /// Whether other processes of the trial run at the same time.
    pub races: bool,
    /// A bit for each check that runs.
    checks: u32,
    stopping: AtomicBool,
    epoch: AtomicU32,
    warm_up_was_refused: AtomicBool,
    /// Held for reading from before a thread makes or frees a reservation with no guard page until the state
    /// records that. Judging a wrong status takes it for writing, so no other call may be judged under it.
    pub(crate) reserving: RwLock<()>,
    /// How many such reservations threads have freed.
    pub(crate) unguarded_frees: AtomicU64,
    state: CachePadded<Mutex<State>>,
}

impl<'s> World<'s> {
    /// A world with nothing live, on a device that offers `offered`.
    pub fn new(
        scenario: &'s Scenario,
        machine: &'s Machine,
        demand: Demand,
        offered: &BTreeSet<Need>,
        seed: u64,
    ) -> Result<Self, Unmet> {
        let mut cpus = (0..machine.agents.len()).filter(|&id| !machine.agents[id].is_gpu());
        let host = cpus.find_map(|cpu| machine.place(cpu, Via::Pool, None).ok());
        let checks = Check::ALL.iter().filter(|&&check| scenario.runs(check));
        let disruptive = offered.contains(&Need::Disruptive);
        Ok(Self {
            machine,
            scenario,
            demand,
            budget: Budget::new(machine, disruptive),
            host: host.ok_or_else(|| Unmet("a CPU agent that has a pool".into()))?,
            fragments: scenario.env.get(&Tuning::DisableFragmentAllocator) != Some(&TuningValue(1)),
            next_identity: AtomicU64::new(0),
            without: BTreeSet::new(),
            contract: machine.contract(),
            seed,
            disruptive,
            is_forked: false,
            races: false,
            checks: checks.map(|&check| 1 << check as u32).sum(),
            stopping: AtomicBool::new(false),
            epoch: AtomicU32::new(0),
            warm_up_was_refused: AtomicBool::new(false),
            reserving: RwLock::default(),
            unguarded_frees: AtomicU64::new(0),
            state: CachePadded::default(),
        })
    }

    /// The same world, for one of the processes that a step starts.
    ///
    /// One that is forked or killed gives nothing back, so it counts no resource: its parent counts
    /// the device's afterwards. A forked one has no GPU, and checks only statuses and what its CPU sees.
    pub fn for_child(mut self, how: Processes, inheritance: &Inheritance) -> Self {
        self.is_forked = how.start == Start::Fork;
        self.races = inheritance.races;
        if self.is_forked || how.end == End::Kill {
            self = self.without_counting();
        }
        if self.is_forked {
            self.checks &= !(1 << Check::Query as u32);
        }
        self.next_identity = inheritance.first_identity.into();
        self
    }

    /// The same world, with no resource counted.
    pub fn without_counting(mut self) -> Self {
        self.checks &= !(1 << Check::Leak as u32 | 1 << Check::Cost as u32);
        self
    }

    /// Whether this is a control run that makes no IPC handle.
    pub fn avoids_ipc(&self) -> bool {
        let avoids = |circumstance| self.without.contains(&circumstance);
        avoids(Circumstance::IpcExport) || avoids(Circumstance::DmabufIpc)
    }

    /// Whether the runtime leaves a guard page after what it registers with the driver.
    pub(crate) fn has_guard_pages(&self) -> bool {
        !self.scenario.turns_off(Tuning::SvmGuardPages)
    }

    /// Locks the state. While steps run, only the model may.
    pub fn state(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }

    /// Has every thread end at its loop's next round.
    pub fn stop(&self) {
        self.stopping.store(true, Relaxed);
    }

    /// Undoes [`Self::stop`] for another pass, and returns whether there was anything to undo.
    pub fn resume(&self) -> bool {
        self.stopping.swap(false, Relaxed)
    }

    #[inline]
    pub(crate) fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    /// Read before a free, and ended after a transfer, so that no thread misses another's queue.
    #[inline]
    pub(crate) fn epoch(&self) -> Epoch {
        Epoch(self.epoch.load(Relaxed))
    }

    /// Notes that the runtime may have made a buffer which the model does not know.
    pub(crate) fn end_epoch(&self) {
        self.epoch.fetch_add(1, Relaxed);
    }

    /// Whether the warm-up at the runtime's latest start was refused memory. Any later call may then make
    /// what it left out.
    pub fn warm_up_was_refused(&self) -> bool {
        self.warm_up_was_refused.load(Relaxed)
    }

    pub fn set_warm_up_was_refused(&self, was_refused: bool) {
        self.warm_up_was_refused.store(was_refused, Relaxed);
    }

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
    pub(crate) fn keeps_ledger(&self) -> bool {
        self.runs(Check::Overlap) || self.runs(Check::Content) || self.runs(Check::Query)
    }

    /// Whether any check looks at an object itself, and not only at the call's result.
    #[inline]
    pub(crate) fn inspects(&self) -> bool {
        self.runs(Check::Content) || self.runs(Check::Query) || self.runs(Check::Access)
    }

    /// The GPUs among `agents`.
    pub(crate) fn only_gpus(&self, agents: &[AgentId]) -> Vec<AgentId> {
        let all = agents.iter().copied();
        all.filter(|&id| self.machine.agents[id].is_gpu()).collect()
    }
}
