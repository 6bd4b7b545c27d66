//! `hsa-stress compare`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hsa_stress_report::Results;
use hsa_stress_report::bench::{TimingComparison, Timings};
use hsa_stress_report::compare::{Comparison, Side};

use super::verbose::Verbose;
use crate::exit::Exit;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The earlier or trusted results folder
    a: PathBuf,

    /// The results folder to judge against it
    b: PathBuf,

    /// Also write the two side by side, as one page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten)]
    verbose: Verbose,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let folders = [&args.a, &args.b];
    // A folder that holds both kinds is compared by its results; its bench.json can be named.
    let have_results = folders.iter().all(|folder| Results::is_folder(folder));
    let have_timings = folders.iter().any(|folder| Timings::find(folder).is_some());
    let report = if have_timings && !have_results {
        let (a, b) = (timings(&args.a)?, timings(&args.b)?);
        let [name_a, name_b] = folders.map(|folder| folder.display().to_string());
        TimingComparison::new([(name_a, &a), (name_b, &b)]).report()
    } else {
        Comparison::new(&side(&args.a)?, &side(&args.b)?).report(args.verbose.into())
    };
    report.show(args.html.as_deref())?;
    Ok(report.conclusion().into())
}

fn timings(folder: &Path) -> Result<Timings> {
    let name = folder.display();
    let file = Timings::find(folder)
        .with_context(|| format!("{name} holds no bench.json, and the other side does"))?;
    Ok(Timings::load(&file)?)
}

fn side(folder: &Path) -> Result<Side> {
    let results = Results::load(folder)?;
    Ok(Side::new(folder.display().to_string(), results)?)
}
