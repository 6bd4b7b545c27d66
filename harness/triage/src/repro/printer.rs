//! The executor that prints actions as C, and answers as a correct runtime would.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use hsa_stress_model::Flow;
use hsa_stress_model::action::{
    Action, Executor, Output, Position, Probe, Reply, Report, Site, Value,
};
use hsa_stress_model::ceiling::Refuser;
use hsa_stress_model::inheritance::{Inheritance, ProcessId};
use hsa_stress_model::machine::{AgentId, MemoryId};
use hsa_stress_model::object::Extent;
use hsa_stress_model::plan::{Context, Planned};
use hsa_stress_model::signature::{Flaw, Signature};
use hsa_stress_model::world::World;
use hsa_stress_protocol::DriverHooks;
use hsa_stress_scenario::{Amount, Call, Size, Status, Whole, walk};

use super::bodies::Body;
use super::code::number;
use super::fold::{Folder, Statement, term};
use super::inject::Injection;
use super::leak::LeakChecks;
use super::symbols::{CType, DMABUF_OFFSET, Symbol, Symbols};
use super::{NoForm, Variant};
use crate::Failure;

/// The most statements that are written before they are folded into loops.
const MOST_STATEMENTS: usize = 1 << 21;

pub struct Printer<'p> {
    pub world: &'p World<'p>,
    pub failure: &'p Failure,
    pub sought: Signature,
    pub position: Position,
    pub symbols: Symbols,
    /// The result of the latest call that has one.
    pub latest: Symbol,
    /// The conditions under which the objects of the statement being written exist.
    pub guards: BTreeSet<String>,
    /// The agents and pools that have been mentioned.
    pub agents: BTreeSet<AgentId>,
    pub pools: BTreeSet<MemoryId>,
    /// How many checks of the finding have been written.
    pub checks: usize,
    pub leak: Option<LeakChecks>,
    pub injection: Injection<'p>,
    /// The GPU and the bounds that its free memory is held to at the next call, as C arguments.
    pub free_memory: Option<String>,
    pub no_form: Option<NoForm>,
    /// Whether the statement being written is a thread's.
    pub is_in_thread: bool,
    /// The process whose statement it is, unless that is the first.
    pub process: Option<ProcessId>,
    /// How many of that process and its ancestors race others.
    pub races: usize,
    pub folder: Folder,
    pub statements: Vec<Statement>,
    written: usize,
    /// How many objects the step that allocates until refused has been granted.
    pub granted: u64,
    variant: Variant,
    /// The sizes that are a share of free memory, which the model can only estimate, with their lines.
    estimates: HashMap<u64, u32>,
}

impl<'p> Printer<'p> {
    pub fn new(
        world: &'p World<'p>,
        failure: &'p Failure,
        variant: Variant,
        hooks: Option<&'p DriverHooks>,
    ) -> Self {
        Self {
            world,
            failure,
            sought: failure.finding.signature,
            position: Position::default(),
            symbols: Symbols::default(),
            latest: Symbol::default(),
            guards: BTreeSet::new(),
            agents: BTreeSet::new(),
            pools: BTreeSet::new(),
            checks: 0,
            leak: match variant {
                Variant::Leak(test) => Some(LeakChecks::new(test)),
                _ => None,
            },
            injection: Injection::new(hooks),
            free_memory: None,
            variant,
            no_form: None,
            is_in_thread: false,
            process: None,
            races: 0,
            folder: Folder::default(),
            statements: Vec::new(),
            written: 0,
            granted: 0,
            estimates: HashMap::new(),
        }
    }

    /// Whether the program ends by shutting the runtime down.
    pub fn shuts_down(&self) -> bool {
        self.variant != Variant::Restart
    }

    /// Whether the statement being written is of the process that had the finding.
    pub fn is_in_blamed_process(&self) -> bool {
        let line = |process: Option<ProcessId>| process.map(|it| it.line);
        line(self.process) == line(self.failure.finding.process)
    }

    /// What has been written since the last time, as one statement.
    pub fn take_body(&mut self) -> Statement {
        let body = self.folder.fold(std::mem::take(&mut self.statements));
        self.folder.join("", &body, "")
    }

    /// The C of what has been written since the last time.
    pub fn take_code(&mut self) -> String {
        let list = self.folder.fold(std::mem::take(&mut self.statements));
        list.iter()
            .map(|statement| statement.text() + "\n")
            .collect()
    }

    /// Writes a statement, for when the objects that it mentions exist.
    pub fn write(&mut self, statement: &str) {
        self.write_or(statement, "");
    }

    fn write_or(&mut self, statement: &str, otherwise: &str) {
        let guards = Vec::from_iter(std::mem::take(&mut self.guards)).join(" && ");
        let text = match (guards.is_empty(), otherwise) {
            (true, _) => statement.to_owned(),
            (false, "") => format!("if ({guards}) {{\n{statement}\n}}"),
            (false, _) => format!("if ({guards}) {{\n{statement}\n}} else {{\n{otherwise}\n}}"),
        };
        self.written += 1;
        if self.written > MOST_STATEMENTS {
            self.give_up(&format!("it makes more than {MOST_STATEMENTS} calls"));
        } else {
            self.statements.push(self.folder.statement(&text));
        }
    }

    /// Notes why there can be no program, and has the model stop.
    pub fn give_up(&mut self, why: &str) -> String {
        self.no_form.get_or_insert_with(|| NoForm::new(why));
        self.world.stop();
        String::new()
    }

    /// Notes that an offset inside an object of `bytes` is about to be written as a number.
    pub fn reach_into(&mut self, bytes: u64) {
        if self.estimates.contains_key(&bytes) {
            self.give_up("it looks inside an object whose size is a share of free memory");
        }
    }

    /// The result that a number was derived from, which the statement being written now mentions.
    pub fn symbol(&mut self, number: u64) -> (Symbol, i64) {
        let found = self.symbols.find(number);
        let (symbol, offset) = found.map(|it| (it.0.clone(), it.1)).unwrap_or_default();
        self.guards.extend(symbol.guards.iter().cloned());
        (symbol, offset)
    }

    /// A variable for something that the current step makes.
    pub fn declare(&mut self, c_type: CType) -> Symbol {
        let line = self.position.line;
        let name = || {
            let step = walk(&self.world.scenario.steps)
                .filter(|it| it.at.line == line)
                .last()?;
            let made = step.op.makes().filter(|_| c_type != CType::Size);
            Some(made.map_or(step.op.word(), |name| name.as_str()))
        };
        self.symbols
            .declare(line, c_type, || name().unwrap_or_default())
    }

    /// Has a size that depends on the machine be worked out where the program runs.
    fn measure(&mut self, size: Size, memory: MemoryId, bytes: u64) {
        let gpu = self.world.machine.gpu_of(memory);
        let mut info = |name| {
            format!(
                "pool_info({}, HSA_AMD_MEMORY_POOL_INFO_{name})",
                self.pool(memory)
            )
        };
        let share = |share: u32, of| format!("percent({}, {of})", f64::from(share) / 100.0);
        let main = match (size.amount, gpu) {
            (Amount::Max, _) => info("ALLOC_MAX_SIZE"),
            (Amount::Share(part, Whole::Pool), _) => share(part, info("SIZE")),
            (Amount::Share(part, Whole::Free), Some(gpu)) => {
                let line = self.position.line;
                if *self.estimates.entry(bytes).or_insert(line) != line {
                    self.give_up("two of its steps take the same share of free memory");
                }
                share(part, format!("free_bytes({})", self.agent(gpu)))
            }
            _ => return,
        };
        let variable = self.declare(CType::Size).value;
        self.write(&format!(
            "{variable} = {main} + {};",
            term(size.adjust_bytes)
        ));
        self.symbols.sizes.insert(bytes, variable);
    }
}

impl Executor for Printer<'_> {
    fn enter(&mut self, position: Position) {
        self.position = position;
    }

    fn call(&mut self, context: Option<&Context>, &site: &Site, values: &[Value]) -> Reply {
        let context = &context
            .copied()
            .unwrap_or(Context::teardown(self.position.line));
        if self.variant == Variant::Restart && site.call == Call::ShutDown && !context.may_succeed()
        {
            return Err(Status::NOT_INITIALIZED);
        }
        let (mut output, mut detail, mut imported) = (None, None, None);
        for value in values {
            match *value {
                Value::Result(made) => output = Some(made),
                Value::Detail(assumed) => detail = Some(assumed),
                Value::Descriptor(fd) => imported = self.symbol(fd).0.block_offset(),
                _ => {}
            }
        }
        let c_type = output.map(|output| match output {
            Output::Address => CType::Pointer,
            Output::Handle => CType::Handle,
            Output::Descriptor => CType::Descriptor,
            Output::IpcHandle => CType::IpcHandle,
            Output::Signal => CType::Signal,
        });
        match context.only_after {
            Some(earlier) => _ = self.symbol(earlier),
            None => self.granted = 0,
        }
        self.latest = c_type.map(|it| self.declare(it)).unwrap_or_default();
        if output == Some(Output::Descriptor) && detail.is_some() {
            let line = self.position.line;
            self.latest.offset = Some(self.symbols.declare(line, CType::Size, || "offset").value);
            // The variable is of the exported part, which need not start its block.
            self.latest.part_start = detail.unwrap_or(0);
            detail = Some(DMABUF_OFFSET + self.latest.part_start);
        }
        // The size of an imported dma-buf is stored only where it is what went wrong.
        let is_sized = site.call == Call::InteropMap && self.seeks(site, Flaw::UnusableResult);
        let stored_size = is_sized.then(|| self.declare(CType::Size).value);
        self.latest.offset = stored_size.clone().or(self.latest.offset.take());
        let (call, is_checked) = self.checked(context, site, values);
        self.latest.offset = imported.or(self.latest.offset.take());
        let (status, mut guards) = (
            self.injected_status(context, site)
                .unwrap_or_else(|| self.status(context, site, output.is_some())),
            Vec::from_iter(self.guards.clone()),
        );
        let may_fault = self.may_fault(context);
        let is_certain = context.must_succeed() && status == Status::SUCCESS && !may_fault;
        let word = self.latest.word.clone();
        let mut clear = output.map(|_| format!("{word} = 0;")).unwrap_or_default();
        let statement = match output {
            Some(_) if self.seeks(site, Flaw::NullResult) => {
                self.checks += 1;
                let relation = if output == Some(Output::Descriptor) {
                    ">"
                } else {
                    "!="
                };
                format!("if ({call}) {clear}\nelse CHECK({word}, {relation}, 0);")
            }
            _ if self.injection.failed_latest && !is_checked => format!("IS_REFUSED({call});"),
            Some(_) if !is_certain && context.may_succeed() => format!("if ({call}) {clear}"),
            _ if is_certain && !is_checked => format!("SETUP({call});"),
            None if may_fault && site.call == Call::Map && status == Status::SUCCESS => {
                let is_mapped = self.declare(CType::Flag).value;
                guards = vec![is_mapped.clone()];
                clear = format!("{is_mapped} = 0;");
                format!("{is_mapped} = {call} == HSA_STATUS_SUCCESS;")
            }
            None if !is_certain && values.contains(&Value::Signal) => {
                // The model takes this call for refused, and so will not wait for what it may start.
                let wait = match status != Status::SUCCESS && site.bytes > 0 {
                    true => "\nawait_signal();",
                    false => "",
                };
                format!("if ({call}) hsa_signal_store_relaxed(done, 0);{wait}")
            }
            _ => format!("{call};"),
        };
        self.write_or(&statement, &clear);
        if status != Status::SUCCESS {
            return Err(status);
        } else if !is_certain || !guards.is_empty() {
            self.latest.guards = vec![word];
        }
        if let (Some(size), Some(offset), Some(end)) =
            (stored_size, self.latest.offset.clone(), detail)
        {
            let least = format!("{offset} + {}", number(end - DMABUF_OFFSET));
            self.guards.extend(guards.iter().cloned());
            self.check(&format!("{} ? {size} : 0", self.latest.word), ">=", least);
        }
        self.granted += 1;
        let range = Extent::new(site.arguments[0], site.bytes).range();
        let mapped = self.symbols.mapping_at(range.start).map(|it| it.0);
        match (site.call, values, output) {
            (Call::Map, &[.., Value::Handle(handle), _], _) => {
                self.symbols.map(range, handle, guards)
            }
            (Call::Unmap, ..) => self.symbols.unmap(range),
            (Call::Retain, ..) if let Some(handle) = mapped => return Ok([handle, 0]),
            (.., Some(output)) => {
                let result = self.symbols.bind(self.latest.clone(), site.bytes);
                let result = result + u64::from(output == Output::Descriptor);
                return Ok([result, detail.unwrap_or(0)]);
            }
            _ => {}
        }
        Ok([0; 2])
    }

    fn perform(&mut self, action: Action) -> bool {
        match action {
            Action::Write(surface, part, pattern) => self.write_pattern(surface, &part, pattern),
            Action::UnmapPages(pages) => {
                let (start, size) = (
                    self.address(pages.address),
                    self.value(Value::Bytes(pages.bytes)),
                );
                self.write(&format!("munmap({start}, {size});"));
            }
            Action::Signal(signal) => {
                let signal = self.value(Value::MadeSignal(signal));
                self.write(&format!("hsa_signal_store_screlease({signal}, 0);"));
            }
            Action::Reload => self.write("reload_runtime();"),
            Action::Attach => self.attach(),
            Action::Checkpoint(step, state) => self.check_usage(step, &state.allowance),
            Action::Inject(keys) => self.inject(keys),
            Action::Recover => self.recover(),
            Action::CatchFaults => self.write("catch_gpu_faults();"),
            // Only a worker can tell that a refusal came early, and is worth another attempt.
            Action::Pause(_) => return false,
            Action::Flush | Action::ResetSignal | Action::Detach => {}
        }
        true
    }

    fn probe(&mut self, site: Site, probe: Probe) -> bool {
        self.write_probe(site, probe);
        true
    }

    fn report(&mut self, report: Report) {
        match report {
            Report::Claim(&site, claim) => self.write_claim(site, claim),
            Report::Size(size, memory, bytes) => self.measure(size, memory, bytes),
            Report::Ceiling(ceiling) if ceiling.refused_by == Refuser::Budget => {
                self.give_up("it fills the host's memory, which needs the memory budget");
            }
            _ => {}
        }
    }

    fn map_pages(&mut self, bytes: u64) -> Option<u64> {
        let (symbol, size) = (
            self.declare(CType::Pointer),
            self.value(Value::Bytes(bytes)),
        );
        self.write(&format!("{} = map_pages({size});", symbol.value));
        Some(self.symbols.bind(symbol, bytes))
    }

    fn parallel<T: Send>(&mut self, jobs: Vec<impl FnOnce(&mut Self) -> T + Send>) -> Flow<Vec<T>> {
        let outer = std::mem::take(&mut self.statements);
        let (mut results, mut bodies) = (Vec::new(), Vec::new());
        let was_in_thread = std::mem::replace(&mut self.is_in_thread, true);
        for job in jobs {
            results.push(job(self));
            bodies.push(self.take_body());
        }
        (self.statements, self.is_in_thread) = (outer, was_in_thread);
        let merged = self.folder.merge(&bodies, "thread");
        let (before, after) = Body::Threads.around(&bodies.len().to_string());
        self.statements
            .push(self.folder.join(&before, &merged, &after));
        Ok(results)
    }

    fn processes(&mut self, step: &Planned, children: Vec<Inheritance>) -> Flow<Vec<Inheritance>> {
        self.write_processes(step, children)
    }

    fn duplicate(&mut self, fd: u64) -> Option<u64> {
        let (original, copy) = (self.symbol(fd).0, self.declare(CType::Descriptor));
        self.write(&format!("{} = dup({});", copy.value, original.value));
        let Symbol { value, word, .. } = copy;
        Some(
            self.symbols.bind(
                Symbol {
                    value,
                    word,
                    ..original
                },
                0,
            ) + 1,
        )
    }

    fn was_injected(&self) -> bool {
        self.injection.failed_latest
    }

    fn start_timer(&self, _time: Duration) -> u64 {
        self.failure.finding.iteration
    }

    /// A step that runs for a time goes on until the round of the finding.
    fn has_expired(&self, last_round: u64, rounds: u64) -> bool {
        rounds > last_round
    }
}
