//! Joins the results of several runs, and notices what is missing from them.

use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_protocol::results::Verdict;
use hsa_stress_supervisor::{Conclusion, Summary};

use super::words::{self, some_of};
use super::{FORMAT_VERSION, Results, Run, Shard};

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
        self.outcomes().for_each(|outcome| summary.add(outcome));
        for runs in self.runs_by_stack() {
            for problem in missing_shards(&runs) {
                summary.problem(Conclusion::CouldNotTest, problem);
            }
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
/// problem for the whole run.
fn is_idle_shard(run: &Run) -> bool {
    let mut idle = Summary::default();
    run.outcomes.iter().for_each(|outcome| idle.add(outcome));
    idle.close();
    let skipped = idle.count(Verdict::Skipped) == run.outcomes.len() as u64;
    run.shard.is_some() && skipped && run.summary == idle
}

/// What keeps the shards among one stack's runs from making whole runs.
fn missing_shards(runs: &[&Run]) -> Vec<String> {
    let mut present: BTreeMap<usize, BTreeSet<usize>> = BTreeMap::new();
    for shard in runs.iter().filter_map(|run| run.shard) {
        present.entry(shard.count).or_default().insert(shard.index);
    }
    let (runtime, device) = (&runs[0].stack.runtime, &runs[0].stack.device);
    let mut problems = Vec::new();
    for (count, present) in present {
        let absent = count - present.iter().filter(|i| (1..=count).contains(i)).count();
        if absent > 0 {
            let missing = (1..=count).filter(|index| !present.contains(index));
            let which = some_of(missing.map(|index| Shard { index, count }), absent);
            let shards = words::count(absent, "shard");
            problems.push(format!(
                "missing {shards} of {runtime} on {device}: {which}"
            ));
        }
    }
    problems
}
