//! `hsa-stress list`.

use anyhow::Result;

use super::print;
use crate::exit::Exit;
use crate::suite::Selection;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    selection: Selection,

    /// Add each scenario's tags and description, after tabs
    #[arg(long, short, conflicts_with = "source")]
    long: bool,

    /// Print the scenarios' text, to copy and edit
    #[arg(long)]
    source: bool,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let (mut trials, _) = args.selection.trials()?;
    if args.source {
        trials.dedup_by(|a, b| a.source.argument == b.source.argument);
    }
    let entries = trials.iter().map(|trial| {
        let (name, scenario) = (&trial.name, &trial.scenario);
        if args.source {
            trial.source.text.clone()
        } else if args.long {
            let words = scenario
                .description
                .iter()
                .flat_map(|text| text.split_whitespace());
            let description = Vec::from_iter(words).join(" ");
            format!("{name}\t{}\t{description}\n", scenario.tags.join(","))
        } else {
            format!("{name}\n")
        }
    });
    print(entries.collect::<String>())?;
    Ok(Exit::Clean)
}
