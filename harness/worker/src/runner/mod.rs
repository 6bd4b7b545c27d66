//! One thread of a scenario: it makes the calls, shows them on the board, and times them.

mod judge;
mod record;
mod site;

use std::collections::BTreeMap;

use hsa_stress_model::Discrepancy;
use hsa_stress_model::plan::Context;
use hsa_stress_model::signature::{Circumstance, Flaw, MemoryKind};
use hsa_stress_model::tally::CallRecord;
use hsa_stress_protocol::Timing;
use hsa_stress_scenario::{Check, Status};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use self::judge::DEFAULT_LATENCY_NS;
use super::board::Slot;
use super::checks::Channel;
use super::hsa::{Hsa, Reply};
use super::resources::Watch;
use super::stopwatch::{Stopwatch, coarse_ns, now_ns};
use super::world::World;

pub use self::site::Site;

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
    #[inline(always)]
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
    #[inline(always)]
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
    #[inline(always)]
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
                self.world.state.refused.set(true);
                Err(Status::SUCCESS)
            }
            reply @ Ok(_) if context.expect.is_none() => reply,
            reply => {
                self.judge(context, site, status_of(&reply));
                reply
            }
        }
    }

    #[inline(always)]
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
}

#[inline]
pub fn status_of<T>(reply: &Reply<T>) -> Status {
    reply.as_ref().err().copied().unwrap_or(Status::SUCCESS)
}
