//! `report.html`: one file that needs no network. Its script only filters and opens things.
//!
//! The `html!` macro escapes all that it is given, so a user's text stays text.

mod chart;
mod latency;
mod memory;
pub(crate) mod parts;
mod scenarios;

use maud::{Markup, html};

use self::parts::{bug_card, header, page, stack_name};
use super::bug::{Bug, Sighting};
use super::words::{self, count};
use super::{Results, Run, StackGroup};

pub(super) fn render(results: &Results, groups: &[StackGroup], bugs: &[Bug]) -> String {
    let headline = words::headline(results.summary.conclusion);
    let stacks: Vec<_> = groups.iter().map(|group| group.stack.to_string()).collect();
    let totals = html! {
        @for group in groups {
            p { strong { (group.totals()) } " with " (stack_name(&group.stack)) }
        }
        @for problem in &results.summary.problems { p.problem { (problem) } }
        @for note in &results.summary.notes { p { "Note: " (note) } }
    };
    let body = html! {
        (header("hsa-stress", results.summary.conclusion, headline, totals))
        nav {
            a href="#findings" { "Bugs" }
            a href="#scenarios" { "Scenarios" }
            a href="#latency" { "Latency" }
            a href="#stack" { "Stack" }
        }
        main {
            section #findings { h2 { "Bugs" } (cards(results, bugs, groups.len() > 1)) (gaps(groups)) }
            section #scenarios { h2 { "Scenarios" } (scenarios::list(groups)) }
            section #latency {
                h2 { "Latency by call and size" }
                @for (group, runs) in groups.iter().zip(results.runs_by_stack()) {
                    @if groups.len() > 1 { h3 { (stack_name(&group.stack)) } }
                    (latency::section(&runs))
                }
            }
            section #stack {
                h2 { "Stack" }
                @for run in &results.runs { (run_record(run, results.runs.len() == 1)) }
            }
        }
    };
    page(&format!("{headline}: {}", stacks.join(", ")), &body)
}

fn cards(results: &Results, bugs: &[Bug], name_stack: bool) -> Markup {
    let (new, known): (Vec<_>, Vec<_>) = bugs.iter().partition(|bug| bug.is_new());
    html! {
        @if new.is_empty() { p.quiet { "No new bugs." } }
        @for bug in new { (card(results, bug, name_stack)) }
        @if !known.is_empty() {
            details.box #known {
                summary { (count(known.len(), "known failure")) ", which did not fail the run" }
                @for bug in known { (card(results, bug, name_stack)) }
            }
        }
    }
}

fn card(results: &Results, bug: &Bug, name_stack: bool) -> Markup {
    let trial = |sighting: &Sighting| {
        html! {
            a href={ "#" (scenarios::anchor(&bug.stack, &sighting.trial)) } { (sighting.trial) }
            @if let Some(rate) = &sighting.rate { " " (rate) }
        }
    };
    let lead = &bug.sightings[0];
    let context = html! { (trial(lead)) @if name_stack { " with " (stack_name(&bug.stack)) } };
    let evidence = html! {
        @if let Some((_, outcome)) = results.outcome_of(bug, lead) {
            (memory::finding_charts(outcome, &lead.finding))
        }
        @if bug.sightings.len() > 1 {
            details {
                summary {
                    (count(bug.sightings.len(), "finding")) " in " (count(bug.by_trial().len(), "scenario"))
                }
                ul {
                    @for sighting in &bug.sightings {
                        li {
                            (trial(sighting)) ": " code { (sighting.finding.signature) }
                            span.quiet { " on line " (sighting.finding.line) }
                        }
                    }
                }
            }
        }
    };
    bug_card(bug, &context, &evidence)
}

/// What was skipped or not checked, which a green verdict must not hide.
fn gaps(groups: &[StackGroup]) -> Markup {
    html! {
        @for group in groups {
            @for (heading, reasons) in group.gaps() {
                h3 { (heading) @if groups.len() > 1 { " with " (stack_name(&group.stack)) } }
                ul.gaps {
                    @for (reason, names) in reasons {
                        li { (reason) " " span.quiet { "(" (words::some_of(&names, names.len())) ")" } }
                    }
                }
            }
        }
    }
}

fn run_record(run: &Run, open: bool) -> Markup {
    html! {
        details.box open[open] {
            summary {
                (stack_name(&run.stack))
                @if let Some(shard) = run.shard { ", shard " (shard) }
                span.quiet {
                    " started " (run.started)
                    ", took " (words::micros(run.duration_us))
                    ", seed " (run.seed)
                    ", hsa-stress " (run.tool_version)
                }
            }
            table.facts {
                @for (name, value) in run.stack.entries() { tr { th { (name) } td { (value) } } }
            }
            @if let Some(lines) = run.kernel_log.as_ref().filter(|lines| !lines.is_empty()) {
                h4 { "The driver's lines in the kernel's log" }
                pre { (lines.join("\n")) }
            }
        }
    }
}
