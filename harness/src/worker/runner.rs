//! One thread of a scenario: it makes the calls, judges their status and time, and reports.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::board::Slot;
use super::checks::Channel;
use super::hsa::{Hsa, Reply};
use super::resources::Watch;
use super::stopwatch::{Stopwatch, coarse_ns, now_ns};
use super::world::World;
use super::{Stop, lock};
use crate::machine::AgentId;
use crate::model::Discrepancy;
use crate::plan::Context;
use crate::protocol::Event;
use crate::results::{
    CallRecord, Check, Circumstance, Finding, Flaw, MemoryKind, Mismatch, Signature, Verdict,
};
use crate::supervisor::Timing;
use crate::{Call, Status};

/// How long any call may take, before its size and the number of threads add to that.
const DEFAULT_LATENCY_NS: u64 = 1_000_000_000;
/// What each byte adds: pinning or clearing memory may be as slow as 256 MB a second.
const LATENCY_NS_PER_BYTE: u64 = 4;
/// How many call records go to the supervisor at once.
const RECORD_BATCH: usize = 1024;

/// A call, and what it acts on.
#[derive(Debug, Clone, Copy)]
pub struct Site {
    pub call: Call,
    pub memory: Option<MemoryKind>,
    /// As [`Call::with_arguments`] reads them.
    pub arguments: [u64; 2],
    /// The size of the object.
    pub bytes: u64,
    /// A circumstance that holds for findings at this call alone.
    pub under: Option<Circumstance>,
}

impl Site {
    /// The same call, under a circumstance if that `holds`.
    pub fn under(self, circumstance: Circumstance, holds: bool) -> Self {
        Self {
            under: holds.then_some(circumstance),
            ..self
        }
    }

    #[inline]
    pub fn new(call: Call, memory: MemoryKind, arguments: [u64; 2], bytes: u64) -> Self {
        Self {
            call,
            memory: Some(memory),
            arguments,
            bytes,
            under: None,
        }
    }

    /// A call on an address range.
    #[inline]
    pub fn on(call: Call, memory: MemoryKind, extent: crate::model::object::Extent) -> Self {
        Self::new(call, memory, extent.arguments(), extent.bytes)
    }

    /// A call on no memory.
    pub fn bare(call: Call) -> Self {
        Self {
            call,
            memory: None,
            arguments: [0; 2],
            bytes: 0,
            under: None,
        }
    }
}

/// What a thread has measured.
#[derive(Default)]
pub struct Measures {
    pub stopwatch: Stopwatch,
    /// Successful calls, by step.
    pub successes: Vec<u64>,
    pub failures: BTreeMap<(u32, Status), u64>,
    pub calls: u64,
}

impl Measures {
    pub fn absorb(&mut self, other: Self) {
        self.stopwatch.absorb(other.stopwatch);
        self.successes
            .iter_mut()
            .zip(other.successes)
            .for_each(|(own, more)| *own += more);
        other
            .failures
            .into_iter()
            .for_each(|(key, more)| *self.failures.entry(key).or_default() += more);
        self.calls += other.calls;
    }
}

pub struct Runner<'w> {
    pub world: &'w World<'w>,
    pub thread: Option<u32>,
    /// How many threads are running steps. Some things can be checked only by one that is alone.
    pub threads: u32,
    pub rng: ChaCha8Rng,
    pub line: u32,
    pub iteration: u64,
    /// The latest call of a step.
    pub site: Option<Site>,
    /// Whether injection failed a driver call in it.
    pub injected: bool,
    pub measures: Measures,
    pub channel: Channel,
    /// The counters; only the main thread has them.
    pub watch: Option<Watch>,
    /// Addresses freed while other threads ran, to ask about once they have stopped.
    pub vacated: Vec<(u64, MemoryKind)>,
    /// How many `random` workloads and threads this one has started.
    pub spawned: u64,
    slot: Slot,
    last_identity: u64,
    injected_count: u64,
    /// When the latest call began and returned, if it was timed precisely.
    timed_ns: (u64, u64),
    records: Vec<CallRecord>,
}

impl<'w> Runner<'w> {
    /// A runner for the calling thread. `stream` sets its random choices and its patterns apart.
    pub fn new(world: &'w World<'w>, thread: Option<u32>, stream: u64, steps: usize) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(world.job.seed);
        rng.set_stream(!stream);
        Self {
            world,
            thread,
            threads: 1,
            rng,
            line: 0,
            iteration: 0,
            site: None,
            injected: false,
            measures: Measures {
                successes: vec![0; steps],
                ..Measures::default()
            },
            channel: Channel::default(),
            watch: None,
            vacated: Vec::new(),
            spawned: 0,
            slot: world.board.claim(thread),
            last_identity: now_ns().wrapping_add(stream << 40),
            injected_count: world.hooks.as_ref().map_or(0, |hooks| hooks.injected()),
            timed_ns: (0, 0),
            records: Vec::new(),
        }
    }

    #[inline]
    pub fn is_alone(&self) -> bool {
        self.threads == 1
    }

    /// A number that no other object has.
    #[inline]
    pub fn identity(&mut self) -> u64 {
        self.last_identity += 1;
        self.last_identity
    }

    /// Does something that may crash or hang, with the board showing it.
    #[inline]
    pub fn showing<T>(&self, site: Site, action: impl FnOnce(&Hsa) -> T) -> T {
        self.slot
            .during(site, self.line, self.iteration, || action(&self.world.hsa))
    }

    /// Makes a call on a check's own account. It must succeed.
    pub fn aside<T>(&mut self, site: Site, call: impl FnOnce(&Hsa) -> Reply<T>) -> Option<T> {
        let reply = self.showing(site, call);
        if let Err(status) = reply
            && !self.was_injected()
        {
            self.wrong_status(site, &[Status::SUCCESS], status);
        }
        reply.ok()
    }

    /// Makes one of a step's calls, and holds its status to what the step expects.
    #[inline]
    pub fn call<T>(
        &mut self,
        context: &Context,
        site: Site,
        call: impl FnOnce(&Hsa) -> Reply<T>,
    ) -> Reply<T> {
        let reply = self.perform(context, site, call);
        if reply.is_err() || context.expect.is_some() {
            self.judge(context, site, status_of(&reply));
        }
        reply
    }

    /// The same for a call that returns an address or a handle. Success with 0 is a failure.
    #[inline]
    pub fn call_making(
        &mut self,
        context: &Context,
        site: Site,
        call: impl FnOnce(&Hsa) -> Reply<u64>,
    ) -> Reply<u64> {
        match self.perform(context, site, call) {
            Ok(0) => {
                let wrong = Discrepancy::new(
                    Flaw::NullResult,
                    "an error, or a usable result",
                    "SUCCESS, and a result of 0",
                );
                self.flag(Check::Status, site, wrong);
                Err(Status::SUCCESS)
            }
            reply @ Ok(_) if context.expect.is_none() => reply,
            reply => {
                self.judge(context, site, status_of(&reply));
                reply
            }
        }
    }

    #[inline]
    fn perform<T>(
        &mut self,
        context: &Context,
        site: Site,
        call: impl FnOnce(&Hsa) -> Reply<T>,
    ) -> Reply<T> {
        let world = self.world;
        let sampled = match world.job.timing {
            Timing::Sampled => self.measures.stopwatch.is_due(),
            Timing::Marked => context.max_latency.is_some(),
        };
        let precise = sampled || context.max_latency.is_some() || self.is_recording();
        let hooks = world
            .hooks
            .as_ref()
            .filter(|hooks| hooks.logging || world.state.armed.is_set());
        let coarse_start = self.measures.stopwatch.start();
        let start = if precise { now_ns() } else { coarse_start };
        let reply = self.showing(site, |hsa| match hooks {
            Some(hooks) if context.is_written() => {
                hooks.within(context.index, context.line, || call(hsa))
            }
            _ => call(hsa),
        });
        let end = if precise { now_ns() } else { coarse_ns() };

        self.timed_ns = (start, end);
        if sampled && !world.state.rerun.is_set() {
            self.measures
                .stopwatch
                .record(site.call, site.memory, site.bytes, end - start);
        }
        if end - start
            > context
                .max_latency
                .map_or(DEFAULT_LATENCY_NS, |limit| limit.as_nanos() as u64)
        {
            self.judge_latency(context, site, end - start);
        }
        self.injected = (hooks.is_some() || reply.is_err()) && self.was_injected();
        if self.injected && site.call.gives_back() {
            world.board.record(Circumstance::FailedReturn);
        }
        self.site = Some(site);
        self.measures.calls += 1;
        match (
            &reply,
            self.measures.successes.get_mut(context.index as usize),
        ) {
            (Ok(_), Some(count)) => *count += 1,
            (Err(status), Some(_)) => {
                *self
                    .measures
                    .failures
                    .entry((context.index, *status))
                    .or_default() += 1
            }
            (_, None) => {}
        }
        reply
    }

    /// Whether injection has failed a driver call of this thread since this was last asked.
    fn was_injected(&mut self) -> bool {
        let count = self
            .world
            .hooks
            .as_ref()
            .map_or(0, |hooks| hooks.injected());
        let fresh = std::mem::replace(&mut self.injected_count, count) != count;
        if fresh {
            self.world.board.record(Circumstance::InjectedFault);
        }
        fresh
    }

    fn judge(&mut self, context: &Context, site: Site, status: Status) {
        let (state, allowed) = (
            &self.world.state,
            context.expect.unwrap_or(&[Status::SUCCESS]),
        );
        if allowed.contains(&status) {
            if status != Status::SUCCESS && context.may_succeed() {
                state.refused.set(true);
            }
            return;
        }
        let excused = if context.may_succeed() {
            self.injected
        } else {
            state.derailed.is_set()
        };
        if !excused {
            self.wrong_status(site, allowed, status);
        }
        if context.may_succeed() {
            state.derailed.set(true);
        }
    }

    #[cold]
    fn wrong_status(&self, site: Site, allowed: &[Status], status: Status) {
        self.report(Check::Status, site, Mismatch::Returned(status), || {
            let allowed: Vec<String> = allowed.iter().map(Status::to_string).collect();
            (allowed.join(" or "), self.explain(status, site.bytes))
        });
    }

    /// A status, and where it says that something ran out, what did.
    pub fn explain(&self, status: Status, request_bytes: u64) -> String {
        match status {
            Status::OUT_OF_RESOURCES => format!("{status}: {}", self.scarcity(request_bytes)),
            _ => status.to_string(),
        }
    }

    #[cold]
    fn judge_latency(&self, context: &Context, site: Site, elapsed_ns: u64) {
        let generous =
            DEFAULT_LATENCY_NS.saturating_add(site.bytes.saturating_mul(LATENCY_NS_PER_BYTE));
        let starts = matches!(site.call, Call::Init | Call::ShutDown);
        let generous =
            generous.saturating_mul(u64::from(self.threads) * if starts { 30 } else { 1 });
        let limit = context
            .max_latency
            .unwrap_or(Duration::from_nanos(generous));
        if Duration::from_nanos(self.measures.stopwatch.own_share_ns(elapsed_ns)) > limit {
            let actual = format!("it took {:.1?}", Duration::from_nanos(elapsed_ns));
            self.flag(
                Check::Latency,
                site,
                Discrepancy::new(Flaw::Slow, format!("at most {limit:?}"), actual),
            );
        }
    }

    /// Reports a difference from the model, if its check runs.
    pub fn flag(&self, check: Check, site: Site, wrong: Discrepancy) {
        self.report(check, site, wrong.flaw.into(), || {
            (wrong.expected, wrong.actual)
        });
    }

    fn report(
        &self,
        check: Check,
        site: Site,
        mismatch: Mismatch,
        describe: impl FnOnce() -> (String, String),
    ) {
        let signature = Signature {
            check,
            call: Some(site.call),
            memory: site.memory,
            mismatch,
        };
        self.submit(signature, self.line, || {
            let (expected, actual) = describe();
            let mut finding = Finding::new(
                signature,
                site.call.with_arguments(site.arguments),
                expected,
                actual,
            );
            finding.iteration = self.iteration;
            finding.circumstances.extend(site.under);
            finding
        });
    }

    /// Sends a finding, unless its check is off or it has been sent for this line already.
    #[cold]
    pub fn submit(&self, signature: Signature, line: u32, describe: impl FnOnce() -> Finding) {
        let world = self.world;
        if !world.runs(signature.check) || !world.outbox.is_news(signature, line) {
            return;
        }
        let mut finding = Finding {
            line,
            thread: self.thread,
            ..describe()
        };
        finding.circumstances.extend(world.board.circumstances());
        if world
            .contract
            .only_notes(signature, world.scenario.undocumented == Some(true))
        {
            let Finding {
                call,
                expected,
                actual,
                ..
            } = finding;
            let what = "this release differs from those we know";
            world.outbox.note(format!(
                "line {line}: {what}: {call}: expected {expected}, got {actual}"
            ));
        } else {
            world.outbox.finding(finding);
        }
    }

    /// The end of a scenario that asks for something impossible.
    pub fn invalid(&self, why: impl std::fmt::Display) -> Stop {
        Stop::Because(Verdict::Invalid, format!("line {}: {why}", self.line))
    }

    #[inline]
    fn is_recording(&self) -> bool {
        (self.world.job.record_calls || self.world.scenario.expect.is_some())
            && !self.world.state.rerun.is_set()
    }

    /// Records the latest call, which allocated on `agent` or else freed `address`.
    #[inline(always)]
    pub fn trace(&mut self, agent: Option<AgentId>, address: u64, status: Status) {
        let (Some(site), true) = (self.site, self.is_recording()) else {
            return;
        };
        let world = self.world;
        let record = CallRecord {
            call: site.call,
            agent: agent.map(|id| {
                (
                    world.machine.agents[id].label,
                    world.machine.agents[id].node,
                )
            }),
            size_bytes: agent.map_or(0, |_| site.bytes),
            address,
            status,
            correlation_id: world.state.last_correlation_id.fetch_add(1, Relaxed) + 1,
            start_ns: self.timed_ns.0,
            end_ns: self.timed_ns.1,
        };
        if world.scenario.expect.is_some() {
            lock(&world.state.tally).add(&record);
        }
        if world.job.record_calls {
            self.records.push(record);
        }
        if self.records.len() == RECORD_BATCH {
            self.send_records();
        }
    }

    pub fn send_records(&mut self) {
        if !self.records.is_empty() {
            self.world
                .outbox
                .send(&Event::Calls(std::mem::take(&mut self.records)));
        }
    }
}

#[inline]
pub fn status_of<T>(reply: &Reply<T>) -> Status {
    reply.as_ref().err().copied().unwrap_or(Status::SUCCESS)
}
