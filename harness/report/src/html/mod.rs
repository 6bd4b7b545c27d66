//! `report.html`: one file that needs no network. Its script only filters and opens things.
//!
//! The `html!` macro escapes all that it is given, so a user's text stays text.

mod chart;
mod latency;
mod memory;
pub(crate) mod parts;
mod scenarios;

use hsa_stress_protocol::results::Finding;
use maud::{Markup, html};

use self::parts::{finding_card, header, page, stack_name};
use super::aggregate::all_trials;
use super::words::{self, count};
use super::{Results, Run, StackGroup, TrialResults};

pub(super) fn render(results: &Results, groups: &[StackGroup]) -> String {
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
            a href="#findings" { "Findings" }
            a href="#scenarios" { "Scenarios" }
            a href="#latency" { "Latency" }
            a href="#stack" { "Stack" }
        }
        main {
            section #findings { h2 { "Findings" } (findings(groups)) (gaps(groups)) }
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

fn findings(groups: &[StackGroup]) -> Markup {
    let cards = |excused: bool| {
        let mut cards = Vec::new();
        for (group, trial) in all_trials(groups) {
            let findings = trial.findings().filter(|f| f.excuse.is_some() == excused);
            cards.extend(findings.map(|finding| card(group, trial, finding, groups.len() > 1)));
        }
        cards
    };
    let (new, known) = (cards(false), cards(true));
    html! {
        @if new.is_empty() { p.quiet { "No new findings." } }
        @for card in &new { (card) }
        @if !known.is_empty() {
            details.box #known {
                summary { (count(known.len(), "known finding")) ", which did not fail the run" }
                @for card in &known { (card) }
            }
        }
    }
}

fn card(group: &StackGroup, trial: &TrialResults, finding: &Finding, name_stack: bool) -> Markup {
    let context = html! {
        a href={ "#" (scenarios::anchor(group, trial)) } { (trial.worst.name) }
        @if let Some(rate) = trial.failure_rate() { " " (rate) }
        @if name_stack { " with " (stack_name(&group.stack)) }
    };
    let chart = memory::finding_chart(&trial.worst, finding);
    finding_card(finding, &context, &chart)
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
