//! Performs one thread's actions on the runtime.

mod call;
mod dma;
mod findings;
mod probe;
mod scarcity;
mod warm_up;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hsa_stress_model::action::{Action, Executor, Position, Probe, Reply, Report, Site, Value};
use hsa_stress_model::attributes::same_shape;
use hsa_stress_model::inheritance::Inheritance;
use hsa_stress_model::machine::AgentId;
use hsa_stress_model::object::Extent;
use hsa_stress_model::plan::{Context, Planned};
use hsa_stress_model::{Flow, Stop};
use hsa_stress_scenario::{Call, Check};

use self::call::Measures;
use self::dma::Channel;
pub use self::scarcity::UserLimits;
use crate::board::OwnSlot;
use crate::hooks::Hooks;
use crate::hsa::{self, Arguments, Hsa};
use crate::resources::{self, LeakCheck};
use crate::session::Session;
use crate::stopwatch::coarse_ns;
use crate::{children, cpu, threads};

/// The longest that a timed step runs when the steps are run again to look at a counter.
const LONGEST_RERUN: Duration = Duration::from_secs(15);

/// One thread of a worker.
pub struct Thread<'s> {
    pub session: &'s Session<'s>,
    pub position: Position,
    pub measures: Measures,
    /// Only the main thread counts resources.
    pub leak_check: Option<Box<LeakCheck>>,
    /// Its number within a `parallel`, and how many threads that has.
    number: Option<u32>,
    threads: u32,
    slot: OwnSlot,
    channel: Channel,
    arguments: Arguments,
    /// How many of its driver calls injection has failed, and whether one was in the latest call.
    injections: u64,
    injected: bool,
    /// Whether a block for the checks' own use has been refused. [`Self::prepare`] clears and reads it.
    lacked_memory: bool,
    /// Whether calls may have to be recorded, labelled for the driver, or made in turn.
    needs_care: bool,
}

impl<'s> Thread<'s> {
    /// The executor of the calling thread, which counts the statuses of `steps` steps.
    pub fn new(session: &'s Session<'s>, number: Option<u32>, steps: usize) -> Self {
        Self {
            session,
            position: Position::default(),
            measures: Measures::new(steps),
            leak_check: None,
            number,
            threads: 1,
            slot: session.board.claim(number),
            channel: Channel::default(),
            arguments: Arguments::default(),
            injections: session.hooks.as_ref().map_or(0, |hooks| hooks.injected()),
            injected: false,
            lacked_memory: false,
            needs_care: session.is_recording()
                || session.explainer.is_some()
                || !session.world.without.is_empty()
                || session.hooks.as_ref().is_some_and(Hooks::is_active),
        }
    }

    /// Does something that may crash or hang, with the board showing it.
    #[inline(always)]
    pub fn showing<T>(&self, site: Site, action: impl FnOnce(&Hsa) -> T) -> T {
        let (session, at) = (self.session, self.position);
        let call = || self.slot.during(&site, at, || action(session.hsa));
        match &session.explainer {
            Some(explainer) => explainer.watch(session, site, (at.line, true), call),
            None => call(),
        }
    }

    /// Makes a call on a check's own account. It must succeed.
    pub fn untimed_call<T>(
        &mut self,
        site: Site,
        call: impl FnOnce(&Hsa) -> hsa::Reply<T>,
    ) -> Option<T> {
        let reply = self.showing(site, call);
        self.require_success(site, reply).ok()
    }

    fn attach(&mut self) -> bool {
        let site = Site::bare(Call::PoolInfo);
        let Some(survey) = self.untimed_call(site, Hsa::survey_again) else {
            return false;
        };
        // A start during which a driver call failed may rightly have lost a GPU.
        if !self.injected {
            self.judge_survey(&survey);
        }
        let usable = same_shape(self.session.world.machine, &survey.machine);
        usable && {
            self.session.hsa.renew(&survey);
            self.prepare().is_ok()
        }
    }

    fn reload(&mut self) -> bool {
        if !self.showing(Site::bare(Call::Unload), Hsa::unload) {
            let why = || "the library stayed loaded, so `unload` was a plain restart".into();
            self.session.not_checked(Check::Status, why);
        }
        self.showing(Site::bare(Call::Load), Hsa::load).is_ok()
    }

    /// The actions that are not on the path of every step.
    #[inline(never)]
    fn perform_rare(&mut self, action: Action) -> bool {
        let session = self.session;
        match action {
            Action::Write(surface, part, pattern) => return self.write(surface, part, pattern),
            Action::Flush => return self.finish_transfers(),
            Action::ResetSignal => return self.channel.reset_signal(session.hsa),
            Action::Signal(signal) => {
                return session.hsa.signal_lower(hsa::Signal::made(signal)).is_ok();
            }
            Action::Reload => return self.reload(),
            Action::UnmapPages(pages) => cpu::unmap_pages(pages),
            Action::Inject(keys) => {
                self.needs_care = true;
                return session
                    .hooks
                    .as_ref()
                    .is_some_and(|it| it.inject(&keys.spec()));
            }
            Action::Recover => session.hooks.iter().for_each(|hooks| hooks.disarm()),
            Action::CatchFaults => {
                let site = Site::bare(Call::EventHandler);
                return self.channel.has_staging()
                    && self.untimed_call(site, Hsa::accept_faults).is_some();
            }
            Action::Pause(time) => std::thread::sleep(time),
            Action::Detach => self.detach(),
            Action::Attach => return self.attach(),
            Action::Checkpoint(checkpoint, state) => resources::checkpoint(self, checkpoint, state),
        }
        true
    }
}

impl Executor for Thread<'_> {
    #[inline(always)]
    fn enter(&mut self, position: Position) {
        self.position = position;
    }

    #[inline(always)]
    fn call(&mut self, context: Option<&Context>, site: &Site, values: &[Value]) -> Reply {
        self.arguments
            .set(self.session.hsa, values, || self.channel.words());
        match context {
            Some(context) => self.timed_call(context, site),
            None => {
                let reply = self.invoke_labelled(None, site);
                self.require_success(*site, reply)
            }
        }
    }

    #[inline(always)]
    fn perform(&mut self, action: Action) -> bool {
        (matches!(action, Action::Flush) && self.channel.is_idle()) || self.perform_rare(action)
    }

    fn probe(&mut self, site: Site, probe: Probe) -> bool {
        probe::run(self, site, probe)
    }

    #[inline(always)]
    fn report(&mut self, report: Report) {
        match report {
            Report::Claim(..) | Report::Size(..) => {}
            Report::Allocation(..) if !self.needs_care || !self.session.is_recording() => {}
            _ => self.pass_on(report),
        }
    }

    fn map_pages(&mut self, bytes: u64) -> Option<u64> {
        cpu::map_pages(bytes).ok()
    }

    fn parallel<T: Send>(&mut self, jobs: Vec<impl FnOnce(&mut Self) -> T + Send>) -> Flow<Vec<T>> {
        let (session, threads, steps) = (self.session, jobs.len() as u32, self.measures.steps());
        // This leaves a fresh baseline of the scheduler's figures for the threads' first calls.
        self.measures.stopwatch.start();
        let on_threads = (0..).zip(jobs).map(|(number, job)| {
            let channel = self.channel.share(number, threads);
            move || {
                let mut thread = Self {
                    threads,
                    channel,
                    ..Self::new(session, Some(number), steps)
                };
                let result = job(&mut thread);
                thread.send_records();
                (result, thread.measures)
            }
        });
        let ended = threads::run_together(on_threads)
            .map_err(|error| Stop::Skipped(format!("needs {threads} threads: {error}")))?;
        let (results, measures): (_, Vec<_>) = ended.into_iter().unzip();
        measures.into_iter().for_each(|it| self.measures.absorb(it));
        Ok(results)
    }

    fn processes(&mut self, step: &Planned, all: Vec<Inheritance>) -> Flow<Vec<Inheritance>> {
        children::run(self, step, all)
    }

    fn duplicate(&mut self, fd: u64) -> Option<u64> {
        cpu::duplicate(fd)
    }

    fn take_signals(&mut self, count: usize) -> Vec<u64> {
        self.lend_signals(count)
    }

    /// They are the channel's.
    fn return_signals(&mut self, _: Vec<u64>) {}

    fn ipc_handle(&self, _first: u64) -> [u64; 4] {
        self.arguments.ipc_handle()
    }

    fn is_open(&self, fd: u64) -> bool {
        cpu::is_open(fd)
    }

    fn is_held(&self, address: u64) -> bool {
        cpu::is_held(Extent::new(address, 1))
    }

    fn start_timer(&self, time: Duration) -> u64 {
        let time = match self.session.rerun.load(Relaxed) {
            true => (time / 8).min(LONGEST_RERUN),
            false => time,
        };
        coarse_ns() + time.as_nanos() as u64
    }

    fn has_expired(&self, timer: u64, _rounds: u64) -> bool {
        coarse_ns() >= timer
    }

    fn was_injected(&self) -> bool {
        self.injected
    }

    fn cpu_can_read(&self, address: u64) -> bool {
        self.session.prober.rights(address, self.number).read
    }

    fn mapped_gpus(&mut self, site: Site, address: u64) -> Vec<AgentId> {
        let answer = self.showing(site, |hsa| hsa.pointer_info_with_gpus(address));
        answer.map(|answer| answer.gpus).unwrap_or_default()
    }

    fn gpus_reach_any_page(&self) -> bool {
        self.session.hsa.gpus_reach_any_page() == Ok(true)
    }

    fn lacks_debug_firmware(&self) -> bool {
        resources::lacks_debug_firmware()
    }

    fn runtime_free_bytes(&self, gpu: AgentId) -> Option<u64> {
        let site = Site::bare(Call::AgentInfo);
        self.showing(site, |hsa| hsa.free_bytes(gpu)).ok()
    }

    fn driver_free_bytes(&self, gpu: AgentId) -> Option<u64> {
        let sysfs = self.session.sysfs(gpu)?;
        let usage = match self.session.world.machine.agents[gpu].uses_host_ram {
            true => sysfs.gtt(),
            false => sysfs.vram(),
        };
        Some(usage.ok()?.free_bytes())
    }

    fn host_shortage(&self, bytes: u64) -> Option<String> {
        Some(self.session.host_budget.check(bytes).err()?.to_string())
    }

    #[inline(always)]
    fn user_limit(&self, bytes: u64) -> Option<String> {
        let limits = &self.session.user_limits;
        limits
            .limits_memory()
            .then(|| limits.memory_shortage(&self.session.host, bytes))?
    }

    fn process_shortage(&self, bytes: u64) -> Option<String> {
        scarcity::process_shortage(&self.session.host, bytes)
    }

    fn scarcity(&self, site: Site) -> String {
        scarcity::explain(self, site)
    }
}
