//! Prints a failure as a C program that needs only the HSA headers and libc.
//!
//! The program makes the scenario's calls, and of all the worker's checks only the one that fired.
//! It exits 1 while the bug is there, 0 once it is gone, and 125 if it cannot tell.

mod blocks;
mod calls;
mod code;
mod content;
mod objects;
mod probes;
mod steps;
mod usage;
mod vmem;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use hsa_stress_model::machine::{AgentId, Machine, MemoryId};
use hsa_stress_model::plan::{GroupId, Planned, Planner};
use hsa_stress_model::signature::{Mismatch, Signature};
use hsa_stress_scenario::{AgentRef, Check, Op, walk};

use self::code::{Code, Identifiers, commented, prelude};
use self::objects::{Batch, Slot};
use super::Failure;

/// How often a program goes through steps whose failure is a leak or a race.
const ROUNDS: u64 = 20;
/// How long a program waits for a call that hung.
const HANG_SECONDS: u64 = 20;

/// Why a failure cannot be written as C.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("this failure has no C form: {0}")]
pub struct NoForm(String);

impl NoForm {
    fn new(why: impl Into<String>) -> Self {
        Self(why.into())
    }
}

/// What the program's header says of where the failure was seen.
#[derive(Debug, Clone, Default)]
pub struct Provenance {
    /// The runtime and the device.
    pub stack: String,
    /// The runtime's library.
    pub library: PathBuf,
    /// The folder that holds `hsa/hsa.h`, if it is known.
    pub include: Option<PathBuf>,
    /// The words to put before a program to run it on that stack.
    pub launcher: Vec<String>,
}

/// The C program for a failure.
pub fn repro(failure: &Failure, provenance: &Provenance) -> Result<String, NoForm> {
    let machine = failure.outcome.machine.as_ref();
    let machine = machine.ok_or_else(|| NoForm::new("the runtime did not start"))?;
    let steps = &failure.trial.scenario.steps;
    let plan = Planner::new(machine).plan(steps);
    let plan = plan.map_err(|unmet| NoForm::new(format!("it {unmet}")))?;
    let program = Program {
        failure,
        machine,
        signature: failure.finding.signature,
        has_threads: walk(steps).any(|step| matches!(step.op, Op::Parallel(_))),
        code: Code::default(),
        globals: Code::default(),
        identifiers: Identifiers::default(),
        agents: BTreeSet::new(),
        pools: BTreeSet::new(),
        batches: Vec::new(),
        groups: BTreeMap::new(),
        stamped: BTreeSet::new(),
        threads: None,
        divided: BTreeSet::new(),
        loops: 0,
        probes: 0,
    };
    let body = program.write(&plan)?;
    Ok(format!(
        "{}{}\n{body}",
        header(failure, provenance),
        prelude(&body)
    ))
}

fn header(failure: &Failure, provenance: &Provenance) -> String {
    let Provenance {
        stack,
        library,
        include,
        launcher,
    } = provenance;
    let quoted = |word: &str| shlex::try_quote(word).unwrap_or_default().into_owned();
    let include = include
        .as_ref()
        .map_or("/opt/rocm/include".into(), |folder| {
            folder.to_string_lossy()
        });
    let (include, library) = (quoted(&include), quoted(&library.to_string_lossy()));
    let launcher: String = launcher.iter().map(|word| quoted(word) + " ").collect();
    let finding = &failure.finding;
    let lines = [
        format!("{}", finding.signature),
        format!("  expected: {}", finding.expected),
        format!("  actual:   {}", finding.actual),
        String::new(),
        format!(
            "Seen by hsa-stress {} with {stack}.",
            env!("CARGO_PKG_VERSION")
        ),
        format!(
            "Build: cc -Wall -pthread repro.c -o repro -I {include} {library} -Wl,--allow-shlib-undefined"
        ),
        format!("Run:   {launcher}./repro"),
        "It exits 1 while the bug is there, 0 once it is gone, and 125 if it cannot tell.".into(),
    ];
    let lines = lines.map(|line| format!(" * {}", commented(&line)).trim_end().to_owned());
    format!("/*\n{}\n */\n", lines.join("\n"))
}

/// A program being written.
struct Program<'p> {
    failure: &'p Failure,
    machine: &'p Machine,
    signature: Signature,
    has_threads: bool,
    /// The body of the function or block being written.
    code: Code,
    /// The variables that threads share, and the threads' functions.
    globals: Code,
    identifiers: Identifiers,
    /// The agents and pools that have been mentioned.
    agents: BTreeSet<AgentId>,
    pools: BTreeSet<MemoryId>,
    batches: Vec<Batch>,
    groups: BTreeMap<GroupId, Vec<Slot>>,
    /// The batches of handles whose memory holds a pattern.
    stamped: BTreeSet<usize>,
    /// Inside `parallel`: how many threads there are, and the groups that they divide.
    threads: Option<u32>,
    divided: BTreeSet<GroupId>,
    /// How many loops the code is inside.
    loops: u32,
    /// How many checks have been written.
    probes: u32,
}

impl Program<'_> {
    /// Everything but the header and the helpers.
    fn write(mut self, plan: &[Planned]) -> Result<String, NoForm> {
        self.settings();
        self.code.line("start();");
        let (body, written) = self.nested(|this| {
            for planned in plan {
                this.step(planned)?;
                this.watch_usage(planned);
            }
            this.tidy_up();
            Ok(())
        });
        written?;
        match self.signature.mismatch {
            Mismatch::Holds(resource) => self.measure_rounds(resource, body),
            _ if self.has_threads => {
                let head = format!("for (int attempt = 0; attempt < {ROUNDS}; attempt++)");
                self.code.block(&head, body);
            }
            _ => self.code.append(body),
        }
        self.call(hsa_stress_scenario::Call::ShutDown, "", None);
        if self.probes == 0 {
            let signature = self.signature;
            return Err(NoForm::new(format!(
                "only the worker can check for {signature}"
            )));
        }
        self.code.line("puts(\"ok\");");
        self.code.line("return 0;");

        let mut file = self.start_function();
        if !self.globals.is_empty() {
            file.append(self.globals);
            file.line("");
        }
        file.block("int main(void)", self.code);
        Ok(file.text())
    }

    /// What must be in place before the runtime starts.
    fn settings(&mut self) {
        let scenario = &self.failure.trial.scenario;
        for (name, value) in &scenario.env {
            self.code
                .line(format!("setenv(\"{name}\", \"{value}\", 1);"));
        }
        let limits = scenario.limits.clone().unwrap_or_default();
        let bytes = |size: Option<_>| size.map(|size| self.machine.bytes(size, 0, 0));
        let named = [
            ("NOFILE", limits.nofile),
            ("AS", bytes(limits.address_space)),
            ("MEMLOCK", bytes(limits.memlock)),
        ];
        for (name, most) in named
            .into_iter()
            .filter_map(|(name, most)| Some((name, most?)))
        {
            self.code
                .line(format!("limit(RLIMIT_{name}, {});", code::number(most)));
        }
        if let Mismatch::Holds(_) = self.signature.mismatch {
            self.code
                .line("mallopt(M_ARENA_MAX, 1); /* Or a thread's first malloc takes 64 MiB. */");
        }
        if matches!(self.signature.check, Check::Crash | Check::Timeout) {
            self.probe("catch_signals();");
        }
        if self.signature.check == Check::Timeout {
            let seconds = scenario
                .timeout
                .map_or(HANG_SECONDS, |time| time.0.as_secs().max(1));
            self.code.line(format!("alarm({seconds});"));
        }
    }

    /// The variables for agents and pools, and `start`, which starts the runtime and sets them.
    fn start_function(&mut self) -> Code {
        let (mut file, mut lookups) = (Code::default(), Code::default());
        let (mut start, ()) =
            self.nested(|this| this.call(hsa_stress_scenario::Call::Init, "", None));
        for memory in self.pools.clone() {
            let about = &self.machine.memories[memory];
            let grain = about.grain.map_or("group", |grain| grain.word());
            let grain = grain.to_uppercase().replace('-', "_");
            let (pool, owner) = (self.pool(memory), self.agent(about.owner));
            file.line(format!("static hsa_amd_memory_pool_t {pool};"));
            lookups.line(format!("{pool} = find_pool({owner}, {grain});"));
        }
        for agent in self.agents.clone() {
            if let AgentRef::Nth(kind, index) = self.machine.agents[agent].label {
                let (name, kind) = (self.agent(agent), kind.word().to_uppercase());
                file.line(format!("static hsa_agent_t {name};"));
                start.line(format!(
                    "{name} = find_agent(HSA_DEVICE_TYPE_{kind}, {index});"
                ));
            }
        }
        start.append(lookups);
        file.block("static void start(void)", start);
        file.line("");
        file
    }

    /// The variable of an agent.
    fn agent(&mut self, agent: AgentId) -> String {
        self.agents.insert(agent);
        self.machine.agents[agent]
            .label
            .to_string()
            .replace(':', "")
    }

    /// The variable of a pool.
    fn pool(&mut self, memory: MemoryId) -> String {
        let about = &self.machine.memories[memory];
        // An agent may have several pools of a kind, of which `find_pool` finds the first.
        let mut all = self.machine.memories.iter();
        self.pools
            .extend(all.position(|other| (other.owner, other.grain) == (about.owner, about.grain)));
        let grain = about.grain.map_or("other", |grain| grain.word());
        format!("{}_{}", self.agent(about.owner), grain.replace('-', "_"))
    }
}
