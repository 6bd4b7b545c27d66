//! `hsa-stress compare`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hsa_stress_report::Results;
use hsa_stress_report::bench::{TimingComparison, Timings};
use hsa_stress_report::compare::{Comparison, Side};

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
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let folders = [&args.a, &args.b];
    // A folder that holds both kinds is compared by its results; its bench.json can be named.
    let have_results = folders.iter().all(|folder| Results::is_folder(folder));
    if !have_results && folders.iter().any(|folder| Timings::find(folder).is_some()) {
        return compare_timings(&args);
    }
    let (a, b) = (side(&args.a)?, side(&args.b)?);
    let comparison = Comparison::new(&a, &b);
    if let Some(file) = &args.html {
        comparison.write_html(file)?;
    }
    comparison.print()?;
    Ok(comparison.conclusion().into())
}

fn compare_timings(args: &Args) -> Result<Exit> {
    let [a, b] = [&args.a, &args.b].map(|folder| folder.display().to_string());
    let load = |folder: &Path| -> Result<Timings> {
        let absent = || {
            format!(
                "{} holds no bench.json, and the other side does",
                folder.display()
            )
        };
        Ok(Timings::load(&Timings::find(folder).with_context(absent)?)?)
    };
    let (before, after) = (load(&args.a)?, load(&args.b)?);
    let comparison = TimingComparison::new([(a, &before), (b, &after)]);
    if let Some(file) = &args.html {
        comparison.write_html(file)?;
    }
    comparison.print()?;
    Ok(comparison.conclusion().into())
}

fn side(folder: &Path) -> Result<Side> {
    Ok(Side::new(
        folder.display().to_string(),
        Results::load(folder)?,
    )?)
}
