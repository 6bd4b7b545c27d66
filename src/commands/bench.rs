//! `hsa-stress bench`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::value_parser;
use hsa_stress_report::Progress;
use hsa_stress_report::bench::{self, Grid};
use hsa_stress_scenario::{Size, limits};
use hsa_stress_supervisor::probe;

use crate::exit::{CannotTest, Exit};
use crate::suite;
use crate::target::TargetArgs;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Write bench.json, for `compare`, to this folder
    #[arg(long, short, value_name = "DIR")]
    out: Option<PathBuf>,

    /// The sizes to time, each a power of two
    #[arg(long, value_name = "SIZE", value_delimiter = ',', value_parser = power_of_two,
          default_value = "4KiB,256KiB,16MiB")]
    sizes: Vec<u64>,

    /// How many other objects to keep live meanwhile
    #[arg(long, value_name = "COUNT", value_delimiter = ',', default_value = "0,1000",
          value_parser = value_parser!(u32).range(..=limits::COUNT as i64))]
    live: Vec<u32>,

    /// How many threads make the calls at once
    #[arg(long, value_name = "COUNT", value_delimiter = ',', default_value = "1,2",
          value_parser = value_parser!(u32).range(1..=i64::from(limits::THREADS)))]
    threads: Vec<u32>,

    /// How many processes time each combination; `compare` needs 3 to know the noise
    #[arg(long, value_name = "COUNT", default_value_t = 5,
          value_parser = value_parser!(u32).range(1..=1000))]
    rounds: u32,

    #[command(flatten)]
    target: TargetArgs,
}

/// Workers keep their timings by the power of two, so no other size could be told apart.
fn power_of_two(text: &str) -> Result<u64> {
    let bytes = text.parse::<Size>()?.plain();
    let bytes = bytes.filter(|&bytes| bytes.is_power_of_two() && i64::try_from(bytes).is_ok());
    bytes.context("expected a power of two, such as 64KiB")
}

fn distinct<T: Ord>(mut values: Vec<T>) -> Vec<T> {
    values.sort_unstable();
    values.dedup();
    values
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let grid = Grid {
        sizes_bytes: distinct(args.sizes),
        live: distinct(args.live),
        threads: distinct(args.threads),
        rounds: args.rounds,
    };
    let known = suite::known_failures(None)?;
    let (stack, target) = args.target.resolve()?;
    let machine = probe(&target).context(CannotTest)?;
    let mut record = stack.record();
    if let Some(folder) = &args.out {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot write to {}", folder.display()))?;
        record = record.with_system_facts(&target);
    }

    let progress = Progress::start(None);
    let measured = bench::measure(&target, &machine, record, &grid, known, |done, total| {
        progress.show(&format!("{done} of {total} trials timed"));
    });
    drop(progress);
    let (timings, summary) = measured?;
    // The table is still worth reading when the disk is full.
    let written = args.out.iter().try_for_each(|folder| timings.write(folder));
    timings.print(&summary)?;
    written?;
    Ok(summary.conclusion.into())
}
