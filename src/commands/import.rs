//! `hsa-stress import`.

use std::path::PathBuf;

use anyhow::Result;
use hsa_stress_trace::Trace;

use crate::exit::Exit;
use crate::note::note;

#[derive(clap::Args)]
#[command(
    after_help = "What had to be guessed goes to standard error, and into comments. A trace \
                        too long for a scenario file can be given to `run` as it is."
)]
pub(super) struct Args {
    /// An allocation trace of rocprofv3 (CSV, JSON or SQLite), or a recording
    trace: PathBuf,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let trace = Trace::read(&args.trace)?;
    super::print(trace.import()?)?;
    print_notes(trace.notes());
    Ok(Exit::Clean)
}

/// Says what had to be guessed or left out.
pub(super) fn print_notes(notes: &[String]) {
    for text in notes {
        note(&format!("note: {text}"));
    }
}
