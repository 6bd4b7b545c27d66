//! One thread's way through the steps. It judges the status of each call.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use hsa_stress_scenario::{Call, Check, Status, Step};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::action::{Action, Checkpoint, Executor, Position, Reply, Report, Site, Value};
use crate::allowance::{Allowance, Cost};
use crate::backing::Backing;
use crate::checks::gone::Postponed;
use crate::circumstance::Circumstance;
use crate::groups::Groups;
use crate::inheritance::Inheritance;
use crate::plan::{Context, Planned};
use crate::signature::Flaw;
use crate::world::{State, World};
use crate::{Discrepancy, Flow, Stop, lower};

/// Runs a plan once, with the same random choices each time, and gives back what it leaves.
pub fn plan(world: &World, executor: &mut impl Executor, plan: &[Planned]) -> Flow {
    let (mut run, mut groups) = (Run::start(world, executor), Groups::default());
    plan.iter()
        .for_each(|step| step.visit(&mut |step| groups.admit(step)));
    let done = lower::steps(&mut run, &mut groups, plan);
    run.perform(Action::Recover);
    done.map(|()| lower::tear_down(&mut run, &mut groups))
}

/// The same for the body of a step that starts processes, in one of those. `inheritance` is left as
/// the body leaves the memory that it describes.
pub fn child(
    world: &World,
    executor: &mut impl Executor,
    step: &Planned,
    inheritance: &mut Inheritance,
) -> Flow {
    lower::child(&mut Run::start(world, executor), step, inheritance)
}

/// The same for steps that are too many to plan beforehand.
pub fn stream(
    world: &World,
    executor: &mut impl Executor,
    mut steps: impl Iterator<Item = Flow<Step>>,
) -> Flow {
    lower::stream(&mut Run::start(world, executor), Context::default(), |_| {
        steps.next()
    })
}

pub(crate) struct Run<'r, E> {
    pub world: &'r World<'r>,
    pub executor: &'r mut E,
    pub thread: Option<u32>,
    pub position: Position,
    /// The latest call of the step, if a check may need it.
    pub site: Option<Site>,
    pub rng: ChaCha8Rng,
    /// What was given back while other threads ran, to ask about once they have stopped.
    pub postponed: Postponed,
    /// How many `random` workloads and threads this one has started.
    pub spawned: u64,
    /// What the step asks for that the headers forbid, though it expects success.
    pub mistake: Option<Stop>,
    /// A thread that is alone keeps the state locked, and so pays nothing to use it.
    held: Option<MutexGuard<'r, State>>,
    /// What [`World::unguarded_frees`] was as the latest call beside other threads began.
    unguarded_frees_before_call: u64,
    last_identity: u64,
    keeps_site: bool,
}

/// The shared state, for as long as one statement or a few need it. It borrows the [`Run`], so no
/// call can be made meanwhile, which would hide the runtime's races.
pub(crate) enum StateRef<'a> {
    Held(&'a mut State),
    Locked(MutexGuard<'a, State>),
}

impl Deref for StateRef<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        match self {
            Self::Held(state) => state,
            Self::Locked(state) => state,
        }
    }
}

impl DerefMut for StateRef<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        match self {
            Self::Held(state) => state,
            Self::Locked(state) => state,
        }
    }
}

impl<'r, E: Executor> Run<'r, E> {
    /// A thread's run, beside others.
    pub fn new(world: &'r World<'r>, executor: &'r mut E, thread: Option<u32>) -> Self {
        Self {
            world,
            executor,
            thread,
            position: Position::default(),
            site: None,
            rng: ChaCha8Rng::seed_from_u64(world.seed),
            postponed: Postponed::default(),
            spawned: 0,
            mistake: None,
            held: None,
            keeps_site: world.counts() || world.inspects(),
            unguarded_frees_before_call: 0,
            last_identity: world.next_identity.fetch_add(1 << 32, Relaxed),
        }
    }

    fn start(world: &'r World<'r>, executor: &'r mut E) -> Self {
        let mut state = world.state();
        (state.refused, state.call_failed) = Default::default();
        state.bounds.push(Default::default());
        Self {
            held: Some(state),
            ..Self::new(world, executor, None)
        }
    }

    /// Whether no other thread is running steps. Some things can be checked only then.
    #[inline]
    pub fn is_alone(&self) -> bool {
        self.held.is_some()
    }

    /// The same for a check of `what`, which another thread could change. If not, says so.
    pub fn may_check(&mut self, check: Check, what: &'static str) -> bool {
        let is_alone = self.is_alone();
        if !is_alone {
            self.executor.report(Report::LeftOut(check, what));
        }
        is_alone
    }

    pub fn set_alone(&mut self, alone: bool) {
        self.held = alone.then(|| self.world.state());
        if let Some(state) = &mut self.held {
            state.freed_ends.clear();
        }
    }

    #[inline(always)]
    pub fn state(&mut self) -> StateRef<'_> {
        match &mut self.held {
            Some(state) => StateRef::Held(state),
            None => StateRef::Locked(self.world.state()),
        }
    }

    /// Starts on the step at `line`.
    #[inline(always)]
    pub fn enter(&mut self, line: u32) {
        (self.position.line, self.site) = (line, None);
        self.executor.enter(self.position);
    }

    /// Ends a step. Only the main thread counts resources.
    #[inline(always)]
    pub fn checkpoint(&mut self, context: &Context, releases: bool, settles: bool) {
        if let (true, None, Some(state)) = (self.world.counts(), self.thread, &mut self.held) {
            let site = self.site;
            let checkpoint = Checkpoint {
                context,
                site,
                releases,
                settles,
            };
            self.executor.perform(Action::Checkpoint(checkpoint, state));
        }
    }

    /// A number that no other object has.
    #[inline]
    pub fn identity(&mut self) -> u64 {
        self.last_identity += 1;
        self.last_identity
    }

    #[inline(always)]
    pub fn perform(&mut self, action: Action) -> bool {
        self.executor.perform(action)
    }

    #[inline(always)]
    fn timed_call(&mut self, context: &Context, site: &Site, values: &[Value]) -> Reply {
        if self.keeps_site || context.expect.is_some() {
            self.site = Some(*site);
        }
        if !self.is_alone() {
            self.unguarded_frees_before_call = self.world.unguarded_frees.load(Relaxed);
        }
        if site.call.skips_handle_lock() && !self.is_alone() {
            self.note(Circumstance::RacingHandles);
            if matches!(site.call, Call::Retain | Call::ImportHandle) {
                self.note(Circumstance::RacingUpdates);
            }
            if site.call == Call::Retain {
                self.note(Circumstance::RacingRetains);
            }
        }
        let reply = self.executor.call(Some(context), site, values);
        // A first transfer makes a queue. Where resources are counted, the warm-up has made those.
        if site.call.transfers() && (!self.world.counts() || self.state().has_pulled_from_peer) {
            self.world.end_epoch();
        }
        reply
    }

    /// Makes one of a step's calls, and holds its status to what the step expects.
    #[inline(always)]
    pub fn call(&mut self, context: &Context, site: &Site, values: &[Value]) -> Reply {
        let reply = self.timed_call(context, site, values);
        if reply.is_err() || context.expect.is_some() {
            self.judge(context, *site, values, status_of(&reply));
        }
        reply
    }

    /// The same for a call that makes nothing. Returns whether it succeeded.
    #[inline(always)]
    pub fn attempt(&mut self, context: &Context, site: Site, values: &[Value]) -> bool {
        self.call(context, &site, values).is_ok()
    }

    /// The same for a call that returns an address or a handle. Success with 0 is a failure.
    #[inline(always)]
    pub fn make(
        &mut self,
        context: &Context,
        site: &Site,
        values: &[Value],
    ) -> Result<u64, Status> {
        let reply = self.timed_call(context, site, values);
        if let Ok([0, _]) = reply {
            let (expected, actual) = ("an error, or a usable result", "SUCCESS, and a result of 0");
            self.flag(Check::Status, *site, Flaw::NullResult, expected, actual);
            self.state().refused = true;
            self.note_missing(context);
            return Err(Status::SUCCESS);
        } else if reply.is_err() || context.expect.is_some() {
            self.judge(context, *site, values, status_of(&reply));
        }
        reply
            .map(|[result, _]| result)
            .inspect_err(|_| self.note_missing(context))
    }

    /// Says that later steps lack an object, unless the scenario allows for that.
    #[cold]
    fn note_missing(&mut self, context: &Context) {
        if context.must_succeed() && !self.executor.was_injected() {
            let line = context.line;
            let why = || {
                format!(
                    "line {line} failed to make an object, so the steps on that were passed over"
                )
            };
            self.not_checked(Check::Status, why);
        }
    }

    #[inline(never)]
    fn judge(&mut self, context: &Context, site: Site, values: &[Value], status: Status) {
        let broken_rule = context
            .broken_rule
            .filter(|_| status != Status::SUCCESS && !self.executor.was_injected());
        if broken_rule.is_some_and(|rule| self.is_mistake(context, rule)) {
            return;
        }
        let allowed = context.expect.unwrap_or(&[Status::SUCCESS]);
        if allowed.contains(&status) {
            if status != Status::SUCCESS && context.may_succeed() {
                self.state().refused = true;
            }
            return;
        }
        let excused = if context.may_succeed() {
            self.state().call_failed = true;
            self.executor.was_injected()
        } else {
            self.rests_on_failure(context, site, allowed)
        };
        if !excused {
            let is_past = self.was_past_reservation(site.call, values);
            let site = Site {
                under: site
                    .under
                    .or(is_past.then_some(Circumstance::AfterReservation)),
                ..site
            };
            self.executor
                .report(Report::WrongStatus(site, status, allowed));
        }
    }

    /// Whether the latest call was given the first byte past a reservation that may have existed while it ran.
    fn was_past_reservation(&mut self, call: Call, values: &[Value]) -> bool {
        // The thread of such a call may hold the lock below, and no known failure needs the answer for one.
        if matches!(call, Call::Reserve | Call::ReserveAligned | Call::Unreserve) {
            return false;
        }
        let _settled = (!self.is_alone()).then(|| self.world.reserving.write());
        let frees_before = self.unguarded_frees_before_call;
        let state = self.state();
        let was_freed_since = |at| {
            state
                .freed_ends
                .get(&at)
                .is_some_and(|&it| it >= frees_before)
        };
        values.iter().any(
            |it| matches!(*it, Value::Address(at) if state.follows_reservation(at) || was_freed_since(at)),
        )
    }

    /// Whether a call may have missed the error that it was to meet, since an earlier call failed. A
    /// request with a wrong size must be refused whatever went before.
    fn rests_on_failure(&mut self, context: &Context, site: Site, allowed: &[Status]) -> bool {
        let stands_alone = site.call.allocates() && !allowed.contains(&Status::OUT_OF_RESOURCES);
        let rests = self.state().call_failed && (!stands_alone || self.executor.was_injected());
        if rests {
            let line = context.line;
            let why = || {
                format!("line {line} did not meet its error, perhaps since an earlier call failed")
            };
            self.not_checked(Check::Status, why);
        }
        rests
    }

    #[cold]
    pub fn flag(&mut self, check: Check, site: Site, flaw: Flaw, expected: &str, actual: &str) {
        let wrong = Discrepancy::new(flaw, expected, actual);
        self.executor.report(Report::Finding(check, site, wrong));
    }

    pub fn not_checked(&mut self, check: Check, why: impl Fn() -> String) {
        self.executor.report(Report::NotChecked(check, &why));
    }

    pub fn note(&mut self, circumstance: Circumstance) {
        self.executor.report(Report::Circumstance(circumstance));
    }

    /// Whether this is the control run that leaves out calls which bring `circumstance` about. Later
    /// steps then go on as after a failed call.
    pub fn omits(&mut self, circumstance: Circumstance) -> bool {
        let omits = self.world.without.contains(&circumstance);
        if omits {
            self.state().call_failed = true;
        }
        omits
    }

    /// Whether to make a call that brings `circumstance` about, as all but its control do. If so, notes it.
    pub fn admits(&mut self, circumstance: Circumstance) -> bool {
        let admits = !self.omits(circumstance);
        if admits {
            self.note(circumstance);
        }
        admits
    }

    /// The end of a scenario that asks for something impossible.
    pub fn invalid(&self, why: impl std::fmt::Display) -> Stop {
        Stop::Invalid(format!("line {}: {why}", self.position.line))
    }

    /// Whether a call that breaks a rule of the headers is the author's mistake, as it is unless the
    /// step says what it expects. The scenario then ends after this step, and the call is no finding.
    #[cold]
    pub fn is_mistake(&mut self, context: &Context, rule: &str) -> bool {
        let unmeant = context.expect.is_none() && context.is_written();
        if unmeant && self.state().all_succeeded() {
            let why =
                format!("{rule}; to test that the call is refused, give the error in `expect`");
            self.mistake = Some(self.invalid(why));
        } else if unmeant {
            // After a refusal, objects may be otherwise than the author had in mind.
            let line = self.position.line;
            let why = || {
                format!(
                    "line {line} breaks a rule, perhaps since an earlier call was refused: {rule}"
                )
            };
            self.not_checked(Check::Status, why);
        }
        unmeant
    }

    /// Says that the step has left a call out, and why. `check` was to follow that call, whose status
    /// goes unchecked too.
    #[cold]
    pub fn left_out(&mut self, check: Check, why: &str) {
        let line = self.position.line;
        let why = || format!("line {line} left out a call, since {why}");
        self.not_checked(Check::Status, why);
        if check != Check::Status {
            self.not_checked(check, why);
        }
    }

    /// Changes the allowance, if resources are counted.
    #[inline(always)]
    pub fn account(&mut self, change: impl FnOnce(&mut Allowance)) {
        if self.world.counts() {
            change(&mut self.state().allowance);
        }
    }

    pub fn charge(&mut self, cost: Cost) {
        self.account(|allowance| allowance.charge(cost));
    }

    pub fn refund(&mut self, cost: Cost) {
        self.account(|allowance| allowance.refund(cost));
    }

    /// Drops a reference to shared memory. With the last one, its cost is due back.
    pub fn drop_backing(&mut self, backing: Arc<Backing>) {
        if let Some(last) = Arc::into_inner(backing) {
            let state = *last.state();
            self.state().vmem_returned |= state.was_mapped;
            self.refund(last.cost);
            if let Some(exporter) = last.exporter {
                return self.drop_backing(exporter);
            }
            self.world.budget.release(last.memory, last.bytes);
            self.world.budget.touch(last.memory, state.stamp.bytes(), 0);
        }
    }
}

#[inline]
pub(crate) fn status_of<T>(reply: &Result<T, Status>) -> Status {
    reply.as_ref().err().copied().unwrap_or(Status::SUCCESS)
}
