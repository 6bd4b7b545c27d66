//! `hsa-stress compare`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use hsa_stress_harness::compare::{Comparison, Side};
use hsa_stress_harness::report::Results;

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
    let (a, b) = (side(&args.a)?, side(&args.b)?);
    let comparison = Comparison::new(&a, &b);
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
