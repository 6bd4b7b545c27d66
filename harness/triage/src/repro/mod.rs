//! Prints a failure as a C program that needs only the HSA headers and libc.
//!
//! The model runs the scenario as it does in a worker, with a printer for its executor. So the
//! program makes the worker's calls, and of all its checks only the one that fired. It exits 1 while
//! the bug is there, 0 once it is gone, and 125 if it cannot tell.

mod code;
mod fold;
mod header;
mod leak;
mod printer;
mod probes;
mod program;
mod symbols;
mod values;

use hsa_stress_model::machine::{Machine, Unmet};
use hsa_stress_model::plan::{Demand, Planned, Planner};
use hsa_stress_model::signature::Mismatch;
use hsa_stress_model::world::World;
use hsa_stress_scenario::Need;

pub use self::header::{Proof, Provenance, Unproven, header};
use self::leak::LeakTest;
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

/// A C program, without its [`header`].
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Program {
    /// Its text.
    pub code: String,
    /// Whether it runs threads, and so may fail only now and then.
    pub may_race: bool,
}

/// One way to look for a finding, where there are several.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Variant {
    /// Every call of the steps, with the probe that fired.
    Plain,
    Leak(LeakTest),
}

/// The programs that may show a failure, the likeliest first. Most failures have one.
pub fn programs(failure: &Failure) -> Result<Vec<Program>, NoForm> {
    let scenario = &failure.trial.scenario;
    let machine = failure.outcome.machine.as_ref();
    let machine = machine.ok_or_else(|| NoForm::new("the runtime did not start"))?;
    let plan = Planner::new(machine).plan(&scenario.steps)?;
    let variants = match failure.finding.signature.mismatch {
        Mismatch::Holds(resource) => {
            let demand = Demand::of(scenario, &plan, machine);
            let tests = LeakTest::all(resource, &failure.finding, machine, &demand);
            tests.into_iter().map(Variant::Leak).collect()
        }
        _ => vec![Variant::Plain],
    };
    let print = |variant| print(failure, machine, &plan, variant);
    variants.into_iter().map(print).collect()
}

fn print(
    failure: &Failure,
    machine: &Machine,
    plan: &[Planned],
    variant: Variant,
) -> Result<Program, NoForm> {
    let (scenario, offered) = (&failure.trial.scenario, [Need::Disruptive].into());
    let demand = Demand::of(scenario, plan, machine);
    let world = World::new(scenario, machine, demand, &offered, failure.outcome.seed)?;
    program::write(&world, plan, failure, variant)
}
