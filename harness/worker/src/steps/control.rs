//! Steps that hold other steps: `repeat`, `parallel` and `random`.

use std::sync::RwLock;
use std::time::Duration;

use hsa_stress_model::plan::{Context, GroupId, Planned, Planner};
use hsa_stress_model::signature::Circumstance;
use hsa_stress_model::table::Table;
use hsa_stress_scenario::op::{Random, Repeat};
use hsa_stress_scenario::{Step, Time, Workload};

use crate::runner::Runner;
use crate::stopwatch::coarse_ns;
use crate::{Flow, Stop};

/// The stack of each thread of a `parallel`.
const STACK_BYTES: usize = 512 << 10;
/// The longest that a timed step runs when the steps are run again to look at a counter.
const LONGEST_RERUN: Duration = Duration::from_secs(15);

impl Runner<'_> {
    /// When a step that runs for `time` is to end, on the coarse clock.
    fn deadline_ns(&self, time: Option<Time>) -> Option<u64> {
        let again = self.world.state.rerun.is_set();
        let time = time.map(|Time(time)| {
            if again {
                (time / 8).min(LONGEST_RERUN)
            } else {
                time
            }
        })?;
        Some(coarse_ns() + time.as_nanos() as u64)
    }

    pub(super) fn repeat(&mut self, table: &mut Table, step: &Planned, keys: &Repeat) -> Flow {
        let (outer, deadline) = (self.iteration, self.deadline_ns(keys.time));
        for iteration in 0..keys.times.unwrap_or(u64::MAX) {
            self.iteration = iteration;
            self.run(table, &step.body)?;
            if self.world.state.stopping.is_set()
                || deadline.is_some_and(|deadline| coarse_ns() >= deadline)
            {
                break;
            }
        }
        self.iteration = outer;
        Ok(())
    }

    pub(super) fn random(&mut self, step: &Planned, keys: &Random) -> Flow {
        let stream = self.thread.map_or(0, |thread| u64::from(thread) + 1) << 48 | self.spawned;
        self.spawned += 1;
        let mut workload = Workload::new(keys, self.world.job.seed, stream);
        let (world, deadline) = (self.world, self.deadline_ns(keys.time));
        let steps = std::iter::from_fn(|| {
            if world.state.stopping.is_set()
                || deadline.is_some_and(|deadline| coarse_ns() >= deadline)
            {
                workload.wind_down();
            }
            workload.next().map(Ok)
        });
        self.stream(step.context, steps)
    }

    /// Runs steps as they come, with names of their own, and gives back what they leave.
    pub fn stream(&mut self, context: Context, steps: impl Iterator<Item = Flow<Step>>) -> Flow {
        let (mut planner, mut table, outer) = (
            Planner::new(self.world.machine),
            Table::default(),
            self.iteration,
        );
        let done = (0..).zip(steps).try_for_each(|(iteration, step)| {
            let step = step?;
            let planned = planner.step(&step, context)?;
            table.grow(planner.group_count());
            self.iteration = iteration;
            self.step(&mut table, &planned)
        });
        if !matches!(done, Err(Stop::Spent)) {
            self.tidy(&mut table);
        }
        self.iteration = outer;
        done
    }

    pub(super) fn parallel(&mut self, table: &mut Table, step: &Planned, threads: u32) -> Flow {
        let world = self.world;
        let mut divided: Vec<GroupId> = Vec::new();
        step.visit(&mut |inner| {
            let op = &inner.step.op;
            divided.extend(op.makes().map(|_| inner.makes));
            divided.extend(op.changes().map(|_| inner.changes()));
        });
        divided.sort_unstable();
        divided.dedup();
        world.state.first_use.set(true);
        if threads > 1 {
            world.board.record(Circumstance::Threads);
        }

        let hands = table.deal(&divided, threads as usize);
        let first_stream = self.spawned + 1;
        self.spawned += u64::from(threads);
        let (gate, shared, steps) = (RwLock::new(()), &*table, self.measures.successes.len());
        let (channel, iteration) = (&self.channel, self.iteration);
        let work = |thread: u32, hand| {
            let stream = first_stream + u64::from(thread);
            let mut runner = Runner::new(world, Some(thread), stream, steps);
            (runner.threads, runner.iteration, runner.spawned) = (threads, iteration, stream << 24);
            runner.channel = channel.share(thread, threads);
            let mut own = shared.for_thread(hand);
            drop(gate.read());
            let done = if world.state.stopping.is_set() {
                Ok(())
            } else {
                runner.run(&mut own, &step.body)
            };
            if done.is_err() {
                world.state.stopping.set(true);
            }
            runner.send_records();
            (
                done,
                own.leftovers(&divided),
                runner.measures,
                runner.vacated,
            )
        };
        let (ended, refused) = std::thread::scope(|scope| {
            // Every thread is started before any begins.
            let closed = gate.write();
            let (mut started, mut refused) = (Vec::new(), None);
            for (thread, hand) in (0..).zip(hands) {
                let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
                match builder.spawn_scoped(scope, move || work(thread, hand)) {
                    Ok(handle) => started.push(handle),
                    Err(error) => refused = Some(error),
                }
            }
            world.state.stopping.set(refused.is_some());
            drop(closed);
            (
                started
                    .into_iter()
                    .filter_map(|handle| handle.join().ok())
                    .collect::<Vec<_>>(),
                refused,
            )
        });

        let mut result = refused.map_or(Ok(()), |error| {
            Err(Stop::skip(format!("needs {threads} threads: {error}")))
        });
        let (mut leftovers, mut vacated) = (Vec::new(), Vec::new());
        for (done, left, measures, freed) in ended {
            result = result.and(done);
            leftovers.push(left);
            self.measures.absorb(measures);
            vacated.extend(freed);
        }
        table.gather(leftovers);
        world.account(|allowance| allowance.forget_history());
        vacated
            .into_iter()
            .for_each(|(address, kind)| self.query_vacated(address, kind));
        result
    }
}
