//! Prints a failure as a C program that needs only the HSA headers and libc.
//!
//! The model runs the scenario as it does in a worker, with a printer for its executor. So the
//! program makes the worker's calls, and of all its checks only the one that fired. It exits 1 while
//! the bug is there, 0 once it is gone, and 125 if it cannot tell.

mod code;
mod fold;
mod printer;
mod probes;
mod program;
mod symbols;
mod values;

use std::path::PathBuf;

use hsa_stress_model::machine::Unmet;
use hsa_stress_model::plan::{Demand, Planner};
use hsa_stress_model::world::World;
use hsa_stress_scenario::Need;

use self::code::{commented, prelude};
use crate::Failure;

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

impl From<Unmet> for NoForm {
    fn from(unmet: Unmet) -> Self {
        Self(format!("it {unmet}"))
    }
}

/// The C program for a failure.
pub fn repro(failure: &Failure, provenance: &Provenance) -> Result<String, NoForm> {
    let (scenario, outcome) = (&failure.trial.scenario, &failure.outcome);
    let machine = outcome.machine.as_ref();
    let machine = machine.ok_or_else(|| NoForm::new("the runtime did not start"))?;
    let plan = Planner::new(machine).plan(&scenario.steps)?;
    let (demand, offered) = (
        Demand::of(scenario, &plan, machine),
        [Need::Disruptive].into(),
    );
    let world = World::new(scenario, machine, demand, &offered, outcome.seed)?;
    let body = program::write(&world, &plan, failure)?;
    Ok(header(failure, provenance) + &prelude(&body) + "\n" + &body)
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
