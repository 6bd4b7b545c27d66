//! `hsa-stress repro`, and the proven reproducers that it shares with other commands.

mod build;
mod child;
mod reproducer;

use anyhow::Result;
use hsa_stress_report::Progress;
use hsa_stress_report::words::count;
use hsa_stress_scenario::walk;

pub(super) use self::reproducer::{Reproducer, reproducer};
use super::{print, shrink};
use crate::exit::Exit;
use crate::note::note;

#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "The program is built with $CC, or cc, and run before it is printed.")]
pub(super) struct Args {
    /// Print the scenario's calls as they are, without shrinking it first
    #[arg(long)]
    no_shrink: bool,

    #[command(flatten)]
    search: shrink::Args,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let (stack, target, mut failure) = args.search.find_failure()?;
    let mut larger = Vec::new();
    if !args.no_shrink {
        let shrunk = args.search.shrink(&target, failure)?;
        (failure, larger) = (shrunk.failure, shrunk.larger);
    }
    let progress = Progress::start(None);
    progress.show("building and running the program");
    let made = reproducer(&stack, &target, &failure, &larger)?;
    drop(progress);
    let scenario = &made.failure.trial.scenario;
    if scenario.to_string() != failure.trial.scenario.to_string() {
        let steps = count(walk(&scenario.steps).count(), "step");
        note(&format!(
            "that gave no program that fails, so this is a less shrunk form, of {steps}"
        ));
    }
    note(&format!("the program {}", made.standing()));
    print(made.source)?;
    Ok(Exit::Clean)
}
