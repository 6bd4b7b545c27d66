//! `hsa-stress known`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use hsa_stress_model::machine::Machine;
use hsa_stress_model::release::Identity;
use hsa_stress_protocol::results::Excuse;
use hsa_stress_report::Results;
use hsa_stress_report::bug::Bug;
use hsa_stress_report::words::count;
use serde::Serialize;

use super::print;
use crate::exit::Exit;
use crate::note::note;
use crate::suite;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A results folder, for each of whose new bugs to add an entry
    #[arg(value_name = "DIR")]
    results: Option<PathBuf>,

    /// Refer to the built-in list in place of copying it, so that the file follows later releases
    #[arg(long)]
    extend: bool,
}

/// Entries as a list of known failures writes them.
#[derive(Serialize)]
struct Entries {
    failure: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    id: String,
    signature: Vec<String>,
    versions: String,
    only: Option<String>,
    scenarios: BTreeSet<String>,
    reason: String,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let mut text = match args.extend {
        true => "version = 1\nextends = \"built-in\"\n".to_owned(),
        false => suite::built_in_known_failures().text,
    };
    if let Some(folder) = &args.results {
        let (results, mut failure) = (Results::load(folder)?, Vec::new());
        let has_entry = |bug: &Bug| matches!(bug.lead().excuse, Some(Excuse::Known { .. }));
        for bug in results.bugs().iter().filter(|bug| !has_entry(bug)) {
            let run = results.outcome_of(bug, &bug.sightings[0]);
            match run.and_then(|(run, _)| run.machine.as_ref()) {
                Some(machine) => failure.push(entry(bug, machine)),
                None => note(&format!("left out {}: the runtime never started", bug.name)),
            }
        }
        note(&format!(
            "added entries for {}",
            count(failure.len(), "bug")
        ));
        if !failure.is_empty() {
            text += "\n# Each of these excuses any finding with the signatures of one bug, on one release and in\n# the scenarios that showed it.\n";
            text += "# Trace it to its cause, and then give the `reason` and a `link`.\n\n";
            text += &toml::to_string_pretty(&Entries { failure })?;
        }
    }
    print(text)?;
    Ok(Exit::Clean)
}

/// The narrowest entry that excuses all that was seen of a bug.
fn entry(bug: &Bug, machine: &Machine) -> Entry {
    // The others would have to be shown to be the cause, by a control run.
    let mut own = (bug.lead().circumstances.iter()).filter(|it| it.control().is_none());
    let common = own.find(|it| {
        let mut all = bug.sightings.iter();
        all.all(|sighting| sighting.finding.circumstances.contains(it))
    });
    let library = &machine.version;
    Entry {
        id: bug.name.clone(),
        signature: bug.signatures().iter().map(ToString::to_string).collect(),
        versions: match machine.identity() {
            Identity::Packaged(release) => format!("={release}"),
            _ => format!("={}.{}.{}", library.major, library.minor, library.patch),
        },
        only: common.map(ToString::to_string),
        scenarios: bug.sightings.iter().map(|it| it.trial.clone()).collect(),
        reason: bug.title() + ".",
    }
}
