//! Steps that start processes, as C.

use hsa_stress_model::action::{Executor, Site, Value};
use hsa_stress_model::inheritance::Inheritance;
use hsa_stress_model::plan::Planned;
use hsa_stress_model::world::World;
use hsa_stress_model::{Flow, Stop, run};
use hsa_stress_scenario::op::{End, Processes, Start};
use hsa_stress_scenario::{Call, Need, fault_at_start};

use super::bodies::Body;
use super::fatal;
use super::printer::Printer;

impl Printer<'_> {
    pub fn write_processes(
        &mut self,
        step: &Planned,
        mut children: Vec<Inheritance>,
    ) -> Flow<Vec<Inheritance>> {
        let Some(how) = step.step.op.processes() else {
            return Ok(children);
        };
        for fd in children[0]
            .descriptors()
            .filter(|_| how.start == Start::Spawn)
        {
            let fd = self.value(Value::Descriptor(fd));
            self.write(&format!("fcntl({fd}, F_SETFD, 0);"));
        }
        let (outer, parent) = (std::mem::take(&mut self.statements), self.process);
        let (was_armed, mut bodies) = (self.injection.set_armed(false), Vec::new());
        let outer_races = self.races;
        self.races += usize::from(how.count > 1);
        for inheritance in &mut children {
            self.process = Some(inheritance.id);
            self.write_child(step, how, inheritance)?;
            bodies.push(self.take_body());
        }
        (self.statements, self.process, self.races) = (outer, parent, outer_races);
        self.injection.set_armed(was_armed);
        if how.count > 1 {
            bodies = self
                .folder
                .merge(&bodies, &format!("process[{outer_races}]"));
        }
        let arguments = format!(
            "{}, {}, {}",
            children.len(),
            how.start.word(),
            how.end.word()
        );
        let (before, after) = Body::Processes.around(&arguments.to_uppercase());
        self.statements
            .push(self.folder.join(&before, &bodies, &after));
        Ok(children)
    }

    fn write_child(
        &mut self,
        step: &Planned,
        how: Processes,
        inheritance: &mut Inheritance,
    ) -> Flow {
        let World {
            scenario,
            machine,
            demand,
            ..
        } = self.world;
        let (offered, seed) = ([Need::Disruptive].into(), self.failure.outcome.seed);
        let world = World::new(scenario, machine, demand.clone(), &offered, seed)?;
        let world = world.for_child(how, inheritance);
        self.position = inheritance.position;
        if how.start == Start::Spawn {
            self.start_runtime(step);
        }
        self.write("await_siblings();");
        let start = std::mem::take(&mut self.statements);
        let done = run::child(&world, self, step, inheritance);
        if self.is_in_blamed_process() && self.leak.as_ref().is_some_and(|it| !it.is_placed) {
            let steps = self.take_code();
            let counted = self.count_around(&world, &steps);
            self.write(counted.trim_end());
        }
        self.statements.splice(..0, start);
        self.position = inheritance.position;
        match (done, how.end) {
            (Ok(()) | Err(Stop::Faulted), End::Kill) => self.write("raise(SIGKILL);"),
            (Err(Stop::Faulted), End::Exit) => self.write("_exit(0);"),
            (Ok(()), End::Exit) if how.start == Start::Spawn => {
                self.stop_runtime();
                if let Some(last) =
                    fatal::before_exit(&self.failure.finding, self.is_in_blamed_process())
                {
                    self.write(last);
                }
            }
            (done, _) => done?,
        }
        Ok(())
    }

    /// Starts the runtime as a worker's child does, with any fault that is armed for that.
    fn start_runtime(&mut self, step: &Planned) {
        let fault = fault_at_start(step.step.op.body());
        if let Some((keys, _)) = fault {
            self.inject(keys);
            self.write("if (MAY_FAULT(hsa_init())) {\narm_fault(NULL); /* It may fail once. */");
        }
        let _ = self.call(None, &Site::bare(Call::Init), &[]);
        if fault.is_some() {
            self.write("}\nset_scope(\"start\");");
        }
        self.attach();
        if fault.is_some() {
            self.write("set_scope(NULL);");
            self.recover();
        }
    }
}
