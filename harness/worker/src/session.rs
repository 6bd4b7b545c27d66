//! A worker's life: start the runtime, run the steps, judge the counters, shut down.

use std::collections::BTreeMap;
use std::time::Instant;

use hsa_stress_model::plan::{Context, Demand, Planned, Planner};
use hsa_stress_model::signature::Signature;
use hsa_stress_model::table::Table;
use hsa_stress_protocol::results::{Finding, StepRecord, Verdict};
use hsa_stress_protocol::{Event, Job, Totals};
use hsa_stress_replay::OpenStream;
use hsa_stress_scenario::{AgentKind, Call, Check, Need, Op, Scenario, Status, Via, walk};
use rand::SeedableRng;

use super::board::Board;
use super::budget::{Budget, measure_host};
use super::cpu::Prober;
use super::hooks::Hooks;
use super::hsa::{Hsa, Survey};
use super::outbox::Outbox;
use super::resources::Host;
use super::runner::{Runner, Site};
use super::world::{State, World, checks_of, has_fragments};
use super::{Flow, Stop, lock, process};

fn cannot_test(why: impl std::fmt::Display) -> Stop {
    Stop::Because(Verdict::CouldNotTest, why.to_string())
}

/// An error with all its causes.
fn chain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

/// Does the job, and ends the process.
pub fn run(job: Job, board: &'static Board, outbox: &'static Outbox) -> ! {
    let done = work(&job, board, outbox);
    if let Err(Stop::Because(verdict, reason)) = &done {
        outbox.send(&Event::Stopped(*verdict, reason.clone()));
    }
    outbox.send(&Event::Finished);
    match done {
        // The runtime's exit handlers are under test too.
        Ok(()) => board
            .claim(None)
            .during(Site::bare(Call::Exit), 0, 0, || std::process::exit(0)),
        Err(_) => process::exit_at_once(),
    }
}

fn start(job: &Job, board: &Board) -> Flow<(Hsa, Survey)> {
    let slot = board.claim(None);
    let hsa = slot.during(Site::bare(Call::Load), 0, 0, || Hsa::load(&job.library));
    let mut hsa = hsa.map_err(|error| cannot_test(chain(&error)))?;
    let started = slot.during(Site::bare(Call::Init), 0, 0, || hsa.init());
    started.map_err(|status| cannot_test(format!("hsa_init failed: {}", hsa.describe(status))))?;
    let survey = slot
        .during(Site::bare(Call::IterateAgents), 0, 0, || hsa.survey())
        .map_err(cannot_test)?;
    hsa.adopt(&survey);
    Ok((hsa, survey))
}

fn work(job: &Job, board: &'static Board, outbox: &'static Outbox) -> Flow {
    let deadline = Instant::now() + job.time_limit;
    let scenario = job
        .work
        .as_ref()
        .map(|(source, combination)| source.scenario(*combination));
    let scenario = scenario.transpose().map_err(cannot_test)?;
    let (host, prober) = (
        Host::open().map_err(cannot_test)?,
        Prober::new().map_err(cannot_test)?,
    );
    scenario
        .iter()
        .filter_map(|scenario| scenario.limits.as_ref())
        .try_for_each(process::restrict)?;
    let (hsa, mut survey) = start(job, board)?;
    let reserve_bytes = measure_host(&mut survey.machine);
    survey.machine.release = job.release;
    let machine = &survey.machine;
    outbox.send(&Event::Started(machine.clone()));
    let Some(scenario) = &scenario else {
        return Err(Stop::Spent);
    };

    let mut planner = Planner::new(machine);
    let plan = planner.plan(&scenario.steps)?;
    let demand = Demand::of(scenario, &plan, machine);
    demand.check(machine, &job.offered)?;
    let cpu = machine
        .agents_of(AgentKind::Cpu)
        .find_map(|cpu| machine.place(cpu, Via::Pool, None).ok());
    let world = World {
        hsa,
        machine,
        contract: machine.contract(),
        scenario,
        trace: job
            .stream()
            .map(OpenStream::new)
            .transpose()
            .map_err(cannot_test)?,
        demand,
        job,
        board,
        outbox,
        hooks: job
            .hooks
            .as_ref()
            .map(Hooks::find)
            .transpose()
            .map_err(|error| cannot_test(chain(&error)))?,
        budget: Budget::new(
            machine,
            reserve_bytes,
            job.offered.contains(&Need::Disruptive),
        ),
        prober,
        host,
        cpu: cpu
            .map(|place| (place.agent, place.memory))
            .ok_or_else(|| cannot_test("no CPU agent has a pool"))?,
        checks: checks_of(scenario),
        fragments: has_fragments(),
        state: State::default(),
    };
    // A trace's outline never runs, so its steps get no records.
    let recorded = walk(&scenario.steps).filter(|_| world.trace.is_none());
    let mut runner = Runner::new(&world, None, 0, recorded.count());
    runner.query_attributes(&survey);
    runner.session(&plan, planner.group_count(), deadline)
}

impl Runner<'_> {
    /// Makes what the checks need of a runtime that has just started.
    pub(super) fn prepare(&mut self) {
        let world = self.world;
        let moves_bytes = |step: &hsa_stress_scenario::Step| {
            matches!(
                step.op,
                Op::Write(_)
                    | Op::Verify(_)
                    | Op::Copy(_)
                    | Op::Prefetch(_)
                    | Op::Fault(_)
                    | Op::Misuse(_)
            )
        };
        if (world.runs(Check::Content) && !world.demand.gpus.is_empty())
            || walk(&world.scenario.steps).any(moves_bytes)
        {
            self.open_channel();
        }
        if world.counts() || self.channel.staging().is_some() {
            self.warm_up();
        }
    }

    fn session(&mut self, plan: &[Planned], groups: usize, deadline: Instant) -> Flow {
        let world = self.world;
        self.prepare();
        if world.counts() {
            self.start_watch();
            self.begin_pass(true);
        }
        let started = Instant::now();
        let done = self.pass(plan, groups);
        let took = started.elapsed();
        if done.is_ok() {
            self.check_totals(world.scenario);
        }
        self.send_measures(took.as_micros() as u64);
        done?;
        self.judge_resources(took, deadline, |runner| runner.pass(plan, groups))?;
        self.line = 0;
        self.close_channel();
        self.aside(Site::bare(Call::ShutDown), Hsa::shut_down);
        Ok(())
    }

    /// Runs the steps once, with the same random choices each time, and gives back what they leave.
    fn pass(&mut self, plan: &[Planned], groups: usize) -> Flow {
        let state = &self.world.state;
        [&state.derailed, &state.refused]
            .into_iter()
            .for_each(|flag| flag.set(false));
        (self.rng, self.spawned) = (SeedableRng::seed_from_u64(self.world.job.seed), 0);
        let mut table = Table::default();
        table.grow(groups);
        let done = match &self.world.trace {
            Some(stream) => stream.steps().map_err(cannot_test).and_then(|steps| {
                self.stream(
                    Context::default(),
                    steps.map(|step| step.map_err(cannot_test)),
                )
            }),
            None => self.run(&mut table, plan),
        };
        self.recover();
        if done.is_ok() {
            self.tidy(&mut table);
            self.drop_extra_references();
        }
        done
    }

    fn check_totals(&self, scenario: &Scenario) {
        let Some(totals) = &scenario.expect else {
            return;
        };
        for (line, wrong) in std::mem::take(&mut *lock(&self.world.state.tally)).compare(totals) {
            let signature = Signature {
                check: Check::Expect,
                call: None,
                memory: None,
                mismatch: wrong.flaw.into(),
            };
            self.submit(signature, line, None, || {
                Finding::new(signature, String::new(), wrong.expected, wrong.actual)
            });
        }
    }

    /// Sends what the first pass measured, and frees it, so that it does not count as a leak.
    fn send_measures(&mut self, steps_us: u64) {
        let world = self.world;
        self.send_records();
        let (memory, mut costs) = self
            .watch
            .as_mut()
            .map(|watch| watch.take_measures())
            .unwrap_or_default();
        let (successes, failures) = (
            std::mem::take(&mut self.measures.successes),
            std::mem::take(&mut self.measures.failures),
        );
        let record = |(index, (step, successes)): (u32, (&hsa_stress_scenario::Step, u64))| {
            let failed = failures.range((index, Status::SUCCESS)..(index + 1, Status::SUCCESS));
            let mut statuses: BTreeMap<Status, u64> = failed
                .map(|(&(_, status), &count)| (status, count))
                .collect();
            statuses.extend((successes > 0).then_some((Status::SUCCESS, successes)));
            let cost = costs.remove(&index).flatten();
            StepRecord {
                index,
                line: step.at.line,
                op: step.op.word().to_owned(),
                statuses,
                cost,
            }
        };
        world.outbox.send(&Event::Measured(Totals {
            steps: (0..)
                .zip(walk(&world.scenario.steps).zip(successes))
                .map(record)
                .collect(),
            latencies: self.measures.stopwatch.take(),
            memory,
            occurrences: world.outbox.occurrences(),
            calls: self.measures.calls,
            steps_us,
            peak_rss_bytes: world.host.peak_rss_bytes().unwrap_or(0),
        }));
    }
}
