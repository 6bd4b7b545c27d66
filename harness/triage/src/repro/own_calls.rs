//! The calls that a worker makes for itself as the runtime starts and stops. A program makes the first
//! only if the finding is in one, or if they decide which call a fault lands in or where a block lies.

use hsa_stress_model::action::{Executor, Site};
use hsa_stress_model::signature::{Flaw, Mismatch};
use hsa_stress_scenario::{Call, Check, Need, Op, Via, walk};

use super::fatal::blamed_call;
use super::printer::Printer;

impl Printer<'_> {
    /// Finds the agents and pools of a runtime that has just started, and prepares as a worker does.
    pub fn attach(&mut self) {
        self.write("find_devices();");
        if walk(&self.world.scenario.steps).any(|step| matches!(step.op, Op::Inject(_))) {
            self.warm_up();
        }
        self.check_own_calls();
        self.start_ipc();
    }

    /// Makes a first IPC handle. The thread that this starts would otherwise move later addresses,
    /// and a handle is made of an address.
    fn start_ipc(&mut self) {
        let (machine, demand) = (self.world.machine, &self.world.demand);
        if demand.has(Need::Ipc)
            && let Some(&gpu) = demand.gpus.first()
            && let Ok(place) = machine.place(gpu, Via::Pool, None)
        {
            let pool = self.pool(place.memory);
            self.write(&format!("start_ipc({pool});"));
        }
    }

    /// Stops the runtime as a process ends. That races the thread which serves IPC handles, and may
    /// crash, so with IPC it is left out unless the finding could show there.
    pub fn stop_runtime(&mut self) {
        let blamed = match self.sought.check {
            Check::Crash | Check::Sanitizer => blamed_call(&self.failure.finding),
            _ => self.sought.call,
        };
        let may_show = matches!(blamed, None | Some(Call::ShutDown | Call::Exit));
        if may_show || !self.world.demand.has(Need::Ipc) {
            let _ = self.call(None, &Site::bare(Call::ShutDown), &[]);
        }
    }

    /// Has the runtime make the cached blocks and the queues that it had when the worker's steps
    /// began. Otherwise the driver calls for those would count towards a fault.
    fn warm_up(&mut self) {
        let (machine, demand) = (self.world.machine, &self.world.demand);
        let copies = demand.uses_dma || self.needs_patterns();
        if !(copies || self.world.counts() || self.world.runs(Check::Content)) {
            return;
        }
        for &memory in &demand.memories {
            if let Some(gpu) = machine.gpu_of(memory) {
                let pool = self.pool(memory);
                let call = match copies {
                    true => format!("check_first_copy({}, {pool});", self.agent(gpu)),
                    false => format!("cache_a_block({pool});"),
                };
                self.write(&call);
            }
        }
    }

    fn check_own_calls(&mut self) {
        let (finding, machine) = (&self.failure.finding, self.world.machine);
        let culprit = self.failure.culprit().map(|(_, step)| &step.op);
        let at_start = finding.line == self.process.map_or(0, |it| it.line);
        if !self.is_in_blamed_process() || !(at_start || matches!(culprit, Some(Op::Reinit(_)))) {
            return;
        }
        for &gpu in &self.world.demand.gpus {
            let place = machine.place(gpu, Via::Pool, None);
            let Ok(place) = place else {
                continue;
            };
            let helper = match (self.sought.call, self.sought.mismatch) {
                (_, Mismatch::Holds(_)) => return,
                (_, Mismatch::Flaw(Flaw::FreeMemory)) => "check_free_memory_falls",
                (Some(Call::PointerInfo), _) => {
                    let gpu = self.agent(gpu);
                    self.check(
                        &format!("is_listed(new_staging(4096, 1, &{gpu}), {gpu})"),
                        "==",
                        1,
                    );
                    continue;
                }
                (
                    Some(
                        Call::SignalCreate
                        | Call::SignalDestroy
                        | Call::SignalWait
                        | Call::PoolAllocate
                        | Call::PoolFree
                        | Call::AllowAccess
                        | Call::AsyncCopy,
                    ),
                    _,
                ) => "check_first_copy",
                _ => return,
            };
            let (gpu, pool) = (self.agent(gpu), self.pool(place.memory));
            self.checks += 1;
            self.write(&format!("{helper}({gpu}, {pool});"));
        }
    }
}
