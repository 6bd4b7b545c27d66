//! Prints a failure as a C program that needs only the HSA headers and libc.
//!
//! The model runs the scenario as it does in a worker, with a printer for its executor. So the
//! program makes the worker's calls, and of all its checks only the one that fired. It exits 1 while
//! the bug is there, 0 once it is gone, and 125 if it cannot tell.

mod bodies;
mod code;
mod devices;
mod facts;
mod fatal;
mod fold;
mod header;
mod inject;
mod leak;
mod own_calls;
mod printer;
mod probes;
mod processes;
mod program;
mod statuses;
mod symbols;
mod values;

use hsa_stress_model::machine::Unmet;
use hsa_stress_model::plan::{Demand, Planner};
use hsa_stress_model::signature::Mismatch;
use hsa_stress_model::world::World;
use hsa_stress_protocol::DriverHooks;
use hsa_stress_scenario::{Call, Need};

pub use self::header::{Proof, Provenance, Unproven};
use self::leak::LeakTest;
use self::printer::Printer;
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

impl From<Unmet> for NoForm {
    fn from(unmet: Unmet) -> Self {
        Self(format!("it {unmet}"))
    }
}

/// A C program.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Program {
    /// Its text, without the header.
    pub code: String,
    /// Whether it races itself or a thread of the runtime's, and so may fail only now and then.
    pub may_race: bool,
    /// Whether it loads the runtime itself, in order to unload it, and so must not be linked to it.
    loads_runtime: bool,
    /// Whether it has the emulated driver fail a call.
    injects: bool,
}

/// One way to look for a finding, where there are several.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Variant {
    /// Every call of the steps, with the probe that fired.
    Plain,
    /// The same for an `hsa_init` that fails, without the calls that only test or end the runtime.
    Restart,
    Leak(LeakTest),
}

/// The programs that may show a failure, the likeliest first. There is at least one, or the reason
/// why not. `hooks` are those of the device that it was seen on.
pub fn programs<'f>(
    failure: &'f Failure,
    hooks: Option<&'f DriverHooks>,
) -> impl Iterator<Item = Result<Program, NoForm>> {
    let variants = variants(failure).unwrap_or(vec![Variant::Plain]);
    variants
        .into_iter()
        .map(move |variant| print(failure, variant, hooks))
}

/// The ways to look for a finding, if it has others than the plain one.
fn variants(failure: &Failure) -> Option<Vec<Variant>> {
    let (scenario, sought) = (&failure.trial.scenario, failure.finding.signature);
    match sought.mismatch {
        Mismatch::Holds(resource) => {
            let machine = failure.outcome.machine.as_ref()?;
            let plan = Planner::new(machine).plan(&scenario.steps).ok()?;
            let demand = Demand::of(scenario, &plan, machine);
            let tests = LeakTest::all(resource, &failure.finding, machine, &demand);
            Some(tests.into_iter().map(Variant::Leak).collect())
        }
        Mismatch::Returned(_) if sought.call == Some(Call::Init) => {
            Some(vec![Variant::Restart, Variant::Plain])
        }
        _ => None,
    }
}

fn print(
    failure: &Failure,
    variant: Variant,
    hooks: Option<&DriverHooks>,
) -> Result<Program, NoForm> {
    let Some(machine) = &failure.outcome.machine else {
        return Ok(program::only_start(failure));
    };
    let (scenario, offered) = (&failure.trial.scenario, [Need::Disruptive].into());
    let plan = Planner::new(machine).plan(&scenario.steps)?;
    let demand = Demand::of(scenario, &plan, machine);
    let world = World::new(scenario, machine, demand, &offered, failure.outcome.seed)?;
    program::write(Printer::new(&world, failure, variant, hooks), &plan)
}
