//! Times a step's calls, counts their statuses, and records those that allocate and free.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hsa_stress_leak::wipe_time;
use hsa_stress_model::action::{Reply, Site};
use hsa_stress_model::allowance::VRAM_BLOCK_BYTES;
use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::machine::AgentId;
use hsa_stress_model::plan::Context;
use hsa_stress_model::signature::{Flaw, MemoryKind};
use hsa_stress_model::tally::CallRecord;
use hsa_stress_model::{Discrepancy, lock};
use hsa_stress_protocol::{Event, Measurements, Timing};
use hsa_stress_scenario::{Call, Check, Status};

use super::Thread;
use crate::stopwatch::{Stopwatch, awake_ns, now_ns};

/// How long any call may take, before its size and the number of threads add to that.
const DEFAULT_LATENCY_NS: u64 = Context::DEFAULT_LATENCY.as_nanos() as u64;
/// What each byte adds: pinning or clearing memory may be as slow as 256 MB a second.
const LATENCY_NS_PER_BYTE: u64 = 4;
/// How many call records go to the supervisor at once.
const RECORD_BATCH: usize = 1024;

/// What a thread has measured.
#[derive(Default)]
pub struct Measures {
    pub stopwatch: Stopwatch,
    pub calls: u64,
    /// Successful calls, by step.
    successes: Vec<u64>,
    failures: BTreeMap<(u32, Status), u64>,
    /// When the latest call began and returned, if it was timed precisely.
    latest_ns: (u64, u64),
    records: Vec<CallRecord>,
}

impl Measures {
    pub(super) fn new(steps: usize) -> Self {
        Self {
            successes: vec![0; steps],
            ..Self::default()
        }
    }

    pub fn steps(&self) -> usize {
        self.successes.len()
    }

    /// How often a step's calls returned each status.
    pub fn statuses(&self, index: u32) -> BTreeMap<Status, u64> {
        let failures = self
            .failures
            .range((index, Status::SUCCESS)..(index + 1, Status::SUCCESS));
        let failures = failures.map(|(&(_, status), &count)| (status, count));
        let all = failures.chain([(Status::SUCCESS, self.successes[index as usize])]);
        all.filter(|&(_, count)| count > 0).collect()
    }

    #[inline(always)]
    fn count(&mut self, step: u32, reply: &Reply) {
        self.calls += 1;
        match (reply, self.successes.get_mut(step as usize)) {
            (Ok(_), Some(count)) => *count += 1,
            (Err(status), Some(_)) => self.count_failure(step, *status),
            (_, None) => {}
        }
    }

    #[cold]
    fn count_failure(&mut self, step: u32, status: Status) {
        *self.failures.entry((step, status)).or_default() += 1;
    }

    /// Takes in the calls of a process that this thread started.
    pub fn absorb_child(&mut self, child: &Measurements) {
        self.calls += child.calls;
        for (step, successes) in child.steps.iter().zip(&mut self.successes) {
            for (&status, count) in &step.statuses {
                *match status {
                    Status::SUCCESS => &mut *successes,
                    _ => self.failures.entry((step.index, status)).or_default(),
                } += count;
            }
        }
    }

    pub(super) fn absorb(&mut self, other: Self) {
        self.stopwatch.absorb(other.stopwatch);
        self.calls += other.calls;
        for (own, more) in self.successes.iter_mut().zip(other.successes) {
            *own += more;
        }
        for (key, more) in other.failures {
            *self.failures.entry(key).or_default() += more;
        }
    }
}

impl Thread<'_> {
    /// Makes the call whose arguments have been set.
    #[inline(always)]
    pub(super) fn invoke(&mut self, site: &Site) -> Reply {
        let (hsa, arguments) = (self.session.hsa, &mut self.arguments);
        let mut call = || hsa.invoke(site.call, arguments);
        self.slot.during(site, self.position, || match site.call {
            Call::Fill | Call::Copy if let Some(hooks) = &self.session.hooks => {
                hooks.spinning(call)
            }
            _ => call(),
        })
    }

    /// The same, telling the driver which step the call belongs to, and if a control run spares it.
    pub(super) fn invoke_labelled(&mut self, context: Option<&Context>, site: &Site) -> Reply {
        let (session, line) = (self.session, self.position.line);
        let hooks = &session.hooks;
        let step = context.filter(|step| step.is_written());
        let mut call = || match (hooks, step) {
            (Some(hooks), Some(step)) if hooks.is_active() => {
                hooks.within(step.index, step.line, || self.invoke(site))
            }
            _ => self.invoke(site),
        };
        session.sparing(site.call, || match &session.explainer {
            Some(explainer) => explainer.watch(session, *site, (line, step.is_none()), call),
            None => call(),
        })
    }

    #[inline(always)]
    pub(super) fn timed_call(&mut self, context: &Context, site: &Site) -> Reply {
        let is_due = self.measures.stopwatch.is_due(self.measures.calls);

        let reply = if is_due || self.needs_care || context.max_latency.is_some() {
            self.careful_call(context, *site, is_due)
        } else {
            self.measures.stopwatch.start();
            let reply = self.invoke(site);
            let elapsed_ns = self.measures.stopwatch.rough_ns();
            if elapsed_ns > DEFAULT_LATENCY_NS {
                self.judge_latency(context, *site, elapsed_ns);
            }
            self.injected = reply.is_err() && self.note_injection(*site);
            reply
        };
        if site.bytes >= VRAM_BLOCK_BYTES {
            self.count_wipe(*site);
        }
        self.measures.count(context.index, &reply);
        reply
    }

    /// Makes a call that is timed precisely, recorded, labelled for the driver, or made in turn.
    #[inline(never)]
    fn careful_call(&mut self, context: &Context, site: Site, is_due: bool) -> Reply {
        let session = self.session;
        let sampled = match session.job.timing {
            Timing::Sampled => is_due,
            Timing::Marked => context.max_latency.is_some(),
        };
        if is_due {
            self.measures.stopwatch.count_sample(self.measures.calls);
        }
        let without = |circumstance| session.world.without.contains(&circumstance);
        let is_exclusive = without(Circumstance::Threads)
            || (site.call.skips_handle_lock() && without(Circumstance::RacingHandles));
        let _alone = is_exclusive.then(|| session.turn.write());
        let _beside_others =
            (!is_exclusive && without(Circumstance::RacingHandles)).then(|| session.turn.read());
        let _seen_by_sanitizer = (is_exclusive || without(Circumstance::RacingHandles))
            .then(|| crate::sanitizer::Turn::take(is_exclusive));

        self.measures.stopwatch.start();
        let hooks = session.hooks.as_ref().filter(|hooks| hooks.is_active());
        let start = now_ns();
        let reply = self.invoke_labelled(Some(context), &site);
        let end = now_ns();
        self.measures.latest_ns = (start, end);
        if sampled && !session.rerun.load(Relaxed) {
            self.measures.stopwatch.record(site, end - start);
        }
        if Duration::from_nanos(end - start)
            > context.max_latency.unwrap_or(Context::DEFAULT_LATENCY)
        {
            self.judge_latency(context, site, end - start);
        }
        self.injected = (hooks.is_some() || reply.is_err()) && self.note_injection(site);
        reply
    }

    #[cold]
    fn judge_latency(&self, context: &Context, site: Site, elapsed_ns: u64) {
        let starts = matches!(site.call, Call::Init | Call::ShutDown);
        let generous = (site.bytes.saturating_mul(LATENCY_NS_PER_BYTE))
            .saturating_add(DEFAULT_LATENCY_NS)
            .saturating_mul(u64::from(self.threads) * if starts { 30 } else { 1 });
        let generous = Duration::from_nanos(generous) + self.wait_for_wipes(site, elapsed_ns);
        let limit = context.max_latency.unwrap_or(generous);
        let stopwatch = &self.measures.stopwatch;
        let own_share = Duration::from_nanos(stopwatch.own_share_ns(elapsed_ns));
        if own_share <= limit {
            return;
        }
        let elapsed = Duration::from_nanos(elapsed_ns);
        if own_share - limit <= stopwatch.starvation_of_others(elapsed_ns) {
            return self.session.not_checked(Check::Latency, || {
                let line = self.position.line;
                format!(
                    "a call on line {line} took {elapsed:.1?}, but other threads waited long for a CPU, \
                     and it may have waited for them"
                )
            });
        }
        let actual = format!("it took {elapsed:.1?}");
        let wrong = Discrepancy::new(Flaw::Slow, format!("at most {limit:?}"), actual);
        self.flag(Check::Latency, site, wrong);
    }

    /// If a call has freed VRAM, adds that to what the driver has yet to wipe.
    #[inline(never)]
    fn count_wipe(&self, site: Site) {
        let frees = matches!(site.call, Call::PoolFree | Call::RegionFree | Call::Release);
        if frees && site.memory.is_some_and(MemoryKind::is_on_gpu) {
            let (now, wipe_ns) = (awake_ns(), wipe_time(site.bytes).as_nanos() as u64);
            self.session
                .wiped_at_ns
                .update(Relaxed, Relaxed, |at| at.max(now) + wipe_ns);
        }
    }

    /// How long a call that has just ended may have waited for room, while freed VRAM was wiped.
    fn wait_for_wipes(&self, site: Site, elapsed_ns: u64) -> Duration {
        if !site.call.allocates() || !site.memory.is_some_and(MemoryKind::is_on_gpu) {
            return Duration::ZERO;
        }
        let backlog_ns = self
            .session
            .wiped_at_ns
            .load(Relaxed)
            .saturating_sub(awake_ns().saturating_sub(elapsed_ns));
        let machine = self.session.world.machine;
        let gpus = machine
            .memories
            .iter()
            .filter(|it| machine.agents[it.owner].is_gpu());
        let largest = gpus.map(|it| it.size_bytes).max();
        Duration::from_nanos(backlog_ns).min(wipe_time(largest.unwrap_or(0)))
    }

    /// Whether injection has failed a driver call of this thread since this was last asked.
    fn is_newly_injected(&mut self) -> bool {
        let count = self.session.hooks.as_ref().map_or(0, |it| it.injected());
        let is_new = std::mem::replace(&mut self.injections, count) != count;
        if is_new {
            self.session.board.record(Circumstance::InjectedFault);
        }
        is_new
    }

    #[inline(never)]
    fn note_injection(&mut self, site: Site) -> bool {
        let injected = self.is_newly_injected();
        if injected && let Some(circumstance) = Circumstance::of_fault_in(site.call) {
            self.session.board.record(circumstance);
        }
        injected
    }

    /// Reports a failure that injection does not explain.
    pub(super) fn require_success<T>(
        &mut self,
        site: Site,
        reply: Result<T, Status>,
    ) -> Result<T, Status> {
        reply.inspect_err(|&status| {
            if !self.is_newly_injected() {
                self.wrong_status(site, status, &[Status::SUCCESS]);
            }
        })
    }

    /// Records the latest call, which allocated on `agent` or else freed `address`.
    pub(super) fn record(
        &mut self,
        site: Site,
        agent: Option<AgentId>,
        address: u64,
        status: Status,
    ) {
        let (session, (start_ns, end_ns)) = (self.session, self.measures.latest_ns);
        let agent = agent.map(|id| &session.world.machine.agents[id]);
        let record = CallRecord {
            call: site.call,
            agent: agent.map(|agent| (agent.label, agent.node)),
            size_bytes: agent.map_or(0, |_| site.bytes),
            address,
            status,
            correlation_id: session.last_correlation_id.fetch_add(1, Relaxed) + 1,
            start_ns,
            end_ns,
        };
        if session.world.scenario.expect.is_some() {
            lock(&session.tally).add(&record);
        }
        self.measures
            .records
            .extend(session.job.record_calls.then_some(record));
        if self.measures.records.len() == RECORD_BATCH {
            self.send_records();
        }
    }

    pub fn send_records(&mut self) {
        if !self.measures.records.is_empty() {
            let records = std::mem::take(&mut self.measures.records);
            self.session.outbox.send(&Event::Calls(records));
        }
    }
}
