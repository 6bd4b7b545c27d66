//! The list of trials, which the reader can filter, each with all that it measured.

use std::hash::{DefaultHasher, Hash, Hasher};

use maud::{Markup, html};

use super::parts::{badge, stack_name};
use super::{latency, memory};
use crate::aggregate::{all_trials, rank, verdict_totals};
use crate::stack::StackRecord;
use crate::words::{self, count, printable_lines};
use crate::{StackGroup, TrialResults};

/// The id of a trial's row, for links within the page.
pub(super) fn anchor(stack: &StackRecord, trial: &str) -> String {
    let mut hasher = DefaultHasher::new();
    (stack.to_string(), trial).hash(&mut hasher);
    format!("s{:x}", hasher.finish())
}

pub(super) fn list(groups: &[StackGroup]) -> Markup {
    let mut rows: Vec<_> = all_trials(groups).collect();
    rows.sort_by_key(|(_, trial)| (rank(trial.worst.verdict), &trial.worst.name));
    html! {
        form #filter {
            input type="search" name="words" aria-label="Filter scenarios"
                placeholder="Filter by name, tag, description or signature";
            label { input type="radio" name="verdict" value="" checked; "all " (rows.len()) }
            @for (verdict, total) in verdict_totals(groups) {
                label { input type="radio" name="verdict" value=(verdict); (total) }
            }
            output aria-live="polite" {}
        }
        div.rows { @for (group, trial) in &rows { (row(group, trial, groups.len() > 1)) } }
    }
}

fn row(group: &StackGroup, trial: &TrialResults, name_stack: bool) -> Markup {
    let outcome = &trial.worst;
    let mut keywords = vec![outcome.name.clone()];
    keywords.extend(outcome.tags.iter().chain(&outcome.description).cloned());
    keywords.extend(trial.findings().map(|f| f.signature.to_string()));
    keywords.extend(name_stack.then(|| group.stack.to_string()));
    let summary = trial.rate_or_reason().or(outcome.description.clone());
    html! {
        details.scenario id=(anchor(&group.stack, &outcome.name)) data-verdict=(outcome.verdict)
            data-words=(keywords.join(" "))
        {
            summary {
                span { (badge(outcome.verdict)) }
                span.name { (outcome.name) }
                span.gist { @if name_stack { (group.stack.runtime) ", " (group.stack.device) ": " } (summary.unwrap_or_default()) }
                span.time { @if trial.attempts > 0 { (words::micros(outcome.duration_us)) } }
            }
            div.body { (facts(group, trial)) (measurements(trial)) }
        }
    }
}

fn facts(group: &StackGroup, trial: &TrialResults) -> Markup {
    let outcome = &trial.worst;
    html! {
        @if let Some(description) = &outcome.description { p { (description) } }
        dl {
            dt { "file" } dd { (outcome.file) }
            @if !outcome.tags.is_empty() { dt { "tags" } dd { (outcome.tags.join(", ")) } }
            @if trial.attempts > 0 {
                dt { "ran" }
                dd {
                    (count(outcome.calls as usize, "call")) " from seed " (outcome.seed)
                    @if trial.attempts > 1 { ", in one of " (trial.attempts) " runs" }
                    ", with " (stack_name(&group.stack))
                }
            }
            @if let Some(reason) = &outcome.reason { dt { "stopped" } dd { (reason) } }
            @for (finding, attempts) in &trial.distinct_findings {
                dt { @if finding.excuse.is_some() { "known" } @else { "finding" } }
                dd {
                    code { (finding.signature) } " at " (words::location(finding))
                    @if trial.attempts > 1 { ", in " (attempts) " of " (trial.attempts) " runs" }
                }
            }
            @for what in trial.unchecked() { dt { "not checked" } dd { (what) } }
            @for ceiling in &outcome.ceilings { dt { "ceiling" } dd { (words::ceiling(ceiling)) } }
            @for note in &outcome.notes { dt { "note" } dd { (note) } }
        }
    }
}

fn measurements(trial: &TrialResults) -> Markup {
    let outcome = &trial.worst;
    html! {
        (memory::charts(outcome))
        @if !outcome.latencies.is_empty() {
            details { summary { "Latency" } (latency::table(&outcome.latencies)) }
        }
        @if !outcome.output.is_empty() {
            h4 { "The runtime's output" }
            pre.output { (printable_lines(&outcome.output)) }
        }
    }
}
