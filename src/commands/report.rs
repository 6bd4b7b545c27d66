//! `hsa-stress report`.

use std::path::PathBuf;

use anyhow::Result;
use hsa_stress_report as report;
use hsa_stress_report::Results;

use super::verbose::Verbose;
use crate::exit::Exit;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Results folders: the shards of a run, runs on several stacks, or a run that was killed
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,

    /// Write the merged results and their reports to this folder [default: only print them]
    #[arg(long, short, value_name = "DIR")]
    out: Option<PathBuf>,

    #[command(flatten)]
    verbose: Verbose,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let parts = args.folders.iter().map(|folder| Results::load(folder));
    let results = Results::merge(parts.collect::<Result<Vec<_>, _>>()?);
    if let Some(folder) = &args.out {
        results.write(folder)?;
    }
    report::show(&results, args.out.as_deref(), args.verbose.into())?;
    Ok(results.summary.conclusion.into())
}
