//! Looks for the causes of an earlier run's findings, in a run of its own.
//!
//! For a wrong status that is the driver calls beneath it. For a leak it is the references that hold
//! the resource, which a `census` follows with the help of `driver`, `proc` and `heap`. That is far too
//! slow for a trial, and would hide its races, so it never decides a verdict.

mod census;
mod culprits;
mod driver;
mod heap;
mod proc;

use std::collections::BTreeSet;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use hsa_stress_leak::{Metric, Source};
use hsa_stress_model::action::{Checkpoint, Site};
use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::signature::{MemoryKind, Resource, Signature};
use hsa_stress_model::world::State;
use hsa_stress_model::{Flow, lock};
use hsa_stress_protocol::results::{Cause, Finding, Origin, Reference};
use hsa_stress_protocol::{Event, Job};
use hsa_stress_scenario::{Call, Need};

use self::census::Census;
use self::culprits::Culprits;
use crate::board::Board;
use crate::executor::Thread;
use crate::hooks::Hooks;
use crate::resources::{Files, allowed, stale_mappings};
use crate::session::Session;
use crate::stopwatch::cpu_ns;
use crate::{cpu, process};

/// After this much CPU time, a pass that follows each call ends its loops early.
const PASS_NS: u64 = 5_000_000_000;

/// References, grouped by their kind and the call that made them.
type Holdings = hsa_stress_leak::Holdings<(Reference, Origin), Origin>;

/// One time that a call was made.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Invocation {
    origin: Origin,
    number: u64,
}

impl Invocation {
    fn source(self, kind: Reference) -> Source<(Reference, Origin)> {
        ((kind, self.origin), self.number)
    }
}

pub struct Explainer {
    /// The findings that have no cause yet.
    sought: Mutex<BTreeSet<Signature>>,
    /// The leaked resources. With none, the findings are wrong statuses.
    resources: BTreeSet<Resource>,
    /// Whether the leaks are those of stale mappings. If not, any such mapping is removed, as in the
    /// trial.
    seeks_stale: bool,
    /// There is none until the steps begin.
    census: Mutex<Option<Census>>,
    invocations: AtomicU64,
    has_restarted: AtomicBool,
    /// When this pass is to end, by [`cpu_ns`].
    deadline_ns: AtomicU64,
}

impl Explainer {
    /// There is one only if the job has findings to explain, and they are of this process.
    pub fn new(job: &Job, board: &Board, hooks: Option<&Hooks>) -> Option<Self> {
        if job.explain.is_empty() || job.explain_in != board.process.map(|it| it.line) {
            return None;
        }
        let resources = BTreeSet::from_iter(job.explain.iter().filter_map(|it| it.resource()));
        if let Some(hooks) = hooks.filter(|_| resources.is_empty()) {
            hooks.observe(driver::note_call);
        }
        Some(Self {
            sought: Mutex::new(job.explain.clone()),
            resources,
            seeks_stale: !job.without.contains(&Circumstance::StaleMapping),
            census: Mutex::default(),
            invocations: AtomicU64::new(1),
            has_restarted: AtomicBool::new(false),
            deadline_ns: AtomicU64::new(u64::MAX),
        })
    }

    pub fn seeks_holders(&self) -> bool {
        !self.resources.is_empty()
    }

    /// Makes a call, and puts what changes meanwhile down to it.
    #[cold]
    pub fn watch<T>(
        &self,
        Session { host, world, .. }: &Session,
        site: Site,
        (line, is_implicit): (u32, bool),
        call: impl FnOnce() -> T,
    ) -> T {
        let origin = origin(site, line, is_implicit);
        if cpu_ns() > self.deadline_ns.load(Relaxed) {
            world.stop();
        }
        self.has_restarted
            .fetch_or(site.call == Call::ShutDown, Relaxed);
        let mut turn = lock(&self.census);
        let number = self.invocations.fetch_add(1, Relaxed);
        let invocation = Invocation { origin, number };
        let Some(census) = turn.as_mut().filter(|census| census.needs_turns()) else {
            drop(turn);
            return driver::during(invocation, call);
        };
        census.look(None, host.address_bytes(), false);
        let heap_bytes = || Files::default().read(host, Metric::Heap, None).unwrap_or(0) as i64;
        let before = census.heap.is_some().then(heap_bytes);
        let result = driver::during(invocation, call);
        if site.call == Call::IpcAttach {
            // ROCr's server of IPC handles closes its descriptors only after the call has returned.
            proc::await_other_threads();
        }
        if let Some((heap, before)) = census.heap.as_mut().zip(before) {
            heap.charge(origin, heap_bytes() - before);
        }
        // These calls map over what is there, which leaves the address space its size.
        let may_remap = site.memory == Some(MemoryKind::Vmem)
            && matches!(site.call, Call::Map | Call::Unmap | Call::SetAccess);
        census.look(Some(invocation), host.address_bytes(), may_remap);
        result
    }

    /// Makes a call that comes before there is a session, and returns the driver calls beneath it too.
    pub fn beneath<T>(&self, site: Site, line: u32, call: impl FnOnce() -> T) -> (T, Cause) {
        let origin = origin(site, line, true);
        let result = driver::during(Invocation { origin, number: 0 }, call);
        (result, Cause::DriverCalls(driver::latest_calls()))
    }

    /// Sends a wrong status with the driver calls beneath it, if it is sought. After the last, the
    /// worker ends.
    pub fn wrong_status(&self, thread: &Thread, signature: Signature) {
        let mut sought = lock(&self.sought);
        if !self.seeks_holders() && sought.remove(&signature) {
            send(
                thread,
                signature,
                Cause::DriverCalls(driver::latest_calls()),
            );
            if sought.is_empty() {
                thread.session.outbox.send(&Event::Finished);
                process::exit_at_once();
            }
        }
    }

    /// Ends a step, by holding each resource against its allowance.
    pub fn checkpoint(&self, thread: &Thread, step: Checkpoint, state: &mut State) {
        let mut census = lock(&self.census);
        let Some(census) = census.as_mut() else {
            return;
        };
        let (host, world) = (&thread.session.host, &thread.session.world);
        let stale = match world.demand.has(Need::Vmem) {
            true => stale_mappings(thread, state).0,
            false => Vec::new(),
        };
        if !self.seeks_stale {
            stale.iter().copied().for_each(cpu::cover);
        }
        census.look(None, host.address_bytes(), !stale.is_empty());
        let gpus = Vec::from_iter(world.demand.gpus.iter().copied());
        let call =
            (step.site).map(|site| origin(site, thread.position.line, !step.context.is_written()));
        for (&resource, account) in &mut census.accounts {
            let metric = metric(resource);
            let level = match &account.buffers {
                Some(buffers) => Some(buffers.bytes),
                None => (Files::default().read(host, metric, None))
                    .and_then(|now| now.checked_sub(account.baseline?)),
            };
            let over = match self.seeks_stale {
                true => stale.iter().map(|it| it.bytes as i64).sum(),
                false => (level.unwrap_or(0) as i64).saturating_sub_unsigned(allowed(
                    &state.allowance,
                    metric,
                    &gpus,
                )),
            };
            account.holdings.end_step(over, call, step.releases);
        }
    }

    /// Runs the steps, once or twice, and sends each leak with what holds it.
    pub fn find_holders(
        &self,
        thread: &mut Thread,
        mut pass: impl FnMut(&mut Thread) -> Flow,
    ) -> io::Result<Flow> {
        // This closes its files, which the baselines must not count.
        thread.leak_check = None;
        let session = thread.session;
        let hooks = session.hooks.as_ref().filter(|_| !self.seeks_stale);
        let mut census = Census::new(&self.resources, hooks.is_some())?;
        if let Some(hooks) =
            hooks.filter(|_| census.accounts.values().any(|it| it.buffers.is_some()))
        {
            hooks.observe(driver::note_reference);
        }
        census.look(None, session.host.address_bytes(), true);
        for (&resource, account) in &mut census.accounts {
            account.baseline = Files::default().read(&session.host, metric(resource), None);
        }
        *lock(&self.census) = Some(census);
        session.rerun.store(true, Relaxed);
        let mut whole = true;
        for is_first in [true, false] {
            self.deadline_ns.store(cpu_ns() + PASS_NS, Relaxed);
            if let Err(stop) = pass(thread) {
                return Ok(Err(stop));
            }
            whole &= !session.world.resume();
            let mut census = lock(&self.census);
            let Some(census) = census.as_mut() else { break };
            census.look(None, session.host.address_bytes(), true);
            // The first pass fills the heap's caches, so only the second is counted.
            let heap = census
                .heap
                .as_mut()
                .filter(|_| is_first)
                .map(std::mem::take);
            if !census.end_pass() && heap.is_none() {
                break;
            }
        }
        if let Some(mut census) = lock(&self.census).take() {
            for &resource in &self.resources {
                let mut sought = Vec::from_iter(lock(&self.sought).iter().copied());
                sought.retain(|it| it.resource() == Some(resource));
                let (causes, hidden) = match census.accounts.get(&resource) {
                    Some(account) => Culprits {
                        account,
                        resource,
                        whole,
                        has_restarted: self.has_restarted.load(Relaxed),
                    }
                    .causes(&sought),
                    None => {
                        let cause = census.heap.take().unwrap_or_default().cause();
                        (
                            sought.iter().map(|&it| (it, cause.clone())).collect(),
                            Vec::new(),
                        )
                    }
                };
                for (signature, cause) in causes {
                    send(thread, signature, cause);
                }
                // The stale mappings' own run sees only part of what holds memory.
                let counts =
                    |it: &Finding| !self.seeks_stale && session.world.runs(it.signature.check);
                for mut finding in hidden.into_iter().filter(counts) {
                    finding.circumstances = session.board.circumstances();
                    session.outbox.send(&Event::Finding(finding));
                }
            }
        }
        Ok(Ok(()))
    }
}

fn origin(site: Site, line: u32, is_implicit: bool) -> Origin {
    Origin {
        line,
        call: site.call,
        memory: site.memory,
        is_implicit,
    }
}

/// The counter whose allowance a resource has.
fn metric(resource: Resource) -> Metric {
    match resource {
        Resource::Vram => Metric::ProcessVram,
        Resource::Gtt => Metric::DeviceGtt,
        Resource::Heap => Metric::Heap,
        Resource::AddressSpace => Metric::AddressSpace,
        Resource::Mappings => Metric::Mappings,
        Resource::Descriptors => Metric::Descriptors,
        Resource::Threads => Metric::Threads,
    }
}

fn send(thread: &Thread, signature: Signature, cause: Cause) {
    let [call, expected, actual] = Default::default();
    thread.session.outbox.send(&Event::Finding(Finding {
        cause: Some(cause),
        ..Finding::new(signature, call, expected, actual)
    }));
}
