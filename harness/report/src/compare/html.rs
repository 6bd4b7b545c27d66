//! A comparison as a page, with A on the left and B on the right.

use maud::{Markup, html};

use super::Comparison;
use super::trial::{Change, TrialChange, by_step};
use crate::html::parts::{Tone, badge, source_line, stack_name};
use crate::words::printable;

pub(super) fn render(comparison: &Comparison<'_>) -> Markup {
    let same: Vec<_> = comparison.with(Change::Same).collect();
    html! {
        div.box {
            (sides(comparison.sides.map(|side| html! {
                (stack_name(&side.group.stack))
                p.quiet { (side.name) ": " (side.group.totals()) }
            })))
        }
        @for (change, heading, bugs) in comparison.bug_sections() {
            section {
                h2 { (heading) }
                @for it in bugs {
                    article.card.(tone(change)) {
                        h3 { (it.bug.title()) " " code { (it.bug.name) } }
                        p.quiet { (it.extent()) }
                    }
                }
            }
        }
        @for (change, trials) in comparison.sections() {
            section { h2 { (change.heading()) } @for trial in trials { (card(trial)) } }
        }
        section #stack { h2 { "Stack" } (facts(comparison)) }
        @if !same.is_empty() {
            details.box {
                summary { (same.len()) " " (Change::Same) }
                table {
                    @for trial in same {
                        tr { td.name { (trial.name) } @for verdict in verdicts(trial) { td { (verdict) } } }
                    }
                }
            }
        }
    }
}

fn sides([a, b]: [Markup; 2]) -> Markup {
    html! { div.sides { div { b { "A" } (a) } div { b { "B" } (b) } } }
}

fn verdicts(trial: &TrialChange<'_>) -> [Markup; 2] {
    trial.verdicts().map(|(verdict, detail)| {
        html! {
            @if let Some(verdict) = verdict { (badge(verdict)) } @else { span.quiet { "absent" } }
            @if let Some(detail) = detail { " " (detail) }
        }
    })
}

fn tone(change: Change) -> Tone {
    match change {
        Change::NewlyFailing => Tone::Bad,
        Change::Fixed => Tone::Good,
        Change::Changed => Tone::Doubtful,
        _ => Tone::Neutral,
    }
}

fn card(trial: &TrialChange<'_>) -> Markup {
    html! {
        article.card.(tone(trial.change)) {
            h3 { code { (trial.name) } }
            (sides(verdicts(trial)))
            @for (index, differences) in by_step(&trial.differences).enumerate() {
                @if let Some((line, source)) = &differences[0].step {
                    @if index == 0 { p.quiet { "First diverges at:" } }
                    (source_line(*line, source))
                } @else {
                    p.quiet { "Outside the steps:" }
                }
                @for difference in differences {
                    (sides(difference.what.each_ref().map(|what| html! { (printable(what)) })))
                }
            }
            @if let Some(caveat) = trial.caveat { p.quiet { "Note: " (caveat) } }
        }
    }
}

fn facts(comparison: &Comparison<'_>) -> Markup {
    html! {
        @if comparison.facts.is_empty() {
            p.quiet { "The stacks are the same." }
        } @else {
            div.box {
                table.facts.changed {
                    tr { th {} th { "A" } th { "B" } }
                    @for fact in &comparison.facts {
                        tr { th { (fact.name) } @for value in fact.values { td { (value) } } }
                    }
                }
            }
        }
    }
}
