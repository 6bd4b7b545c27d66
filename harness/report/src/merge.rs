//! Joins the results of several runs, and notices what is missing from them.

use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_protocol::results::Verdict;
use hsa_stress_supervisor::{Conclusion, Summary};

use super::words::{self, some_of};
use super::{FORMAT_VERSION, Results, Run, ScenarioList, Shard};

impl Results {
    /// Joins results. A run that is given twice counts once, and the order does not matter.
    pub fn merge(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut runs: Vec<Run> = Vec::new();
        for run in parts.into_iter().flat_map(|part| part.runs) {
            if !runs.contains(&run) {
                runs.push(run);
            }
        }
        runs.sort_by_cached_key(|run| {
            let index = run.shard.map(|shard| shard.index);
            (run.stack.to_string(), index, run.started.clone())
        });
        let mut merged = Self {
            version: FORMAT_VERSION,
            summary: Summary::default(),
            runs,
        };
        merged.summary = merged.summarise();
        merged
    }

    fn summarise(&self) -> Summary {
        let mut summary = Summary::default();
        for run in &self.runs {
            summary.add_counts(&run.summary);
        }
        for runs in self.runs_by_stack() {
            check_shards(&runs, &mut summary);
        }
        for run in self.runs.iter().filter(|run| !is_idle_shard(run)) {
            summary.conclusion = summary.conclusion.max(run.summary.conclusion);
            for what in &run.summary.problems {
                summary.problems.insert(match run.shard {
                    Some(shard) => format!("shard {shard}: {what}"),
                    None => what.clone(),
                });
            }
        }
        summary.close();
        summary
    }
}

/// Whether a shard's only trouble is that it was given no trial that it could run, which is no
/// problem for the whole run. Early releases of hsa-stress stored that as a problem of the shard.
fn is_idle_shard(run: &Run) -> bool {
    let mut idle = Summary::default();
    run.outcomes.iter().for_each(|outcome| idle.add(outcome));
    idle.close();
    let skipped = idle.count(Verdict::Skipped) == run.outcomes.len() as u64;
    run.shard.is_some() && skipped && run.summary.problems == idle.problems
}

/// What the shards of one run have in common: their count, and the list that they were cut from.
type Split<'r> = (usize, Option<&'r ScenarioList>);

/// Adds a problem for each sharded run on one stack that lacks a shard.
fn check_shards(runs: &[&Run], summary: &mut Summary) {
    let mut splits: BTreeMap<Split<'_>, BTreeSet<usize>> = BTreeMap::new();
    for run in runs {
        if let Some(Shard { index, count }) = run.shard {
            let split = (count, run.scenario_list.as_ref());
            splits.entry(split).or_default().insert(index);
        }
    }
    let stack = runs[0].stack.name();
    for (&(count, list), present) in &splits {
        if list.is_none() && present.len() > 1 {
            summary.notes.insert(format!(
                "the shards of {stack} cannot be proven to belong together: an earlier hsa-stress \
                 wrote them, which kept no list of scenarios"
            ));
        }
        let absent = count - present.iter().filter(|i| (1..=count).contains(i)).count();
        if absent == 0 {
            continue;
        }
        let missing = (1..=count).filter(|index| !present.contains(index));
        let which = some_of(missing.map(|index| Shard { index, count }), absent);
        let shards = words::count(absent, "shard");
        let mut problem = format!("missing {shards} of {stack}: {which}");
        let mismatched = splits.iter().find_map(|(&(of, other), indices)| {
            let index = *indices.difference(present).next()?;
            (of == count).then_some((Shard { index, count }, other))
        });
        if let Some((mismatched, other)) = mismatched {
            let why = match list.zip(other) {
                Some((list, other)) => format!(
                    "was cut from another list of scenarios, which {}",
                    list.changes_in(other)
                ),
                None => "was cut by another release of hsa-stress".to_owned(),
            };
            problem += &format!(". The {mismatched} that was given {why}");
        }
        summary.problem(Conclusion::CouldNotTest, problem);
    }
}
