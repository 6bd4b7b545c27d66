//! A comparison for the terminal.

use super::Comparison;
use super::trial::{Change, TrialChange, by_step};
use crate::terminal::{BOLD, DIM, GREEN, RED};
use crate::words::{self, count, printable};

/// How many of a trial's differences are printed. The later ones mostly follow from the first.
const SHOWN: usize = 4;

pub(super) fn render(comparison: &Comparison<'_>) -> String {
    let names = comparison
        .sides
        .map(|side| format!("{}, from {}", side.group.stack, side.name));
    let mut text = pair("", &names);

    if comparison.facts.is_empty() {
        text += "\nThe stacks are the same.\n";
    } else {
        text += &format!("\n{BOLD}Stack{BOLD:#}\n");
    }
    for fact in &comparison.facts {
        text += &format!("  - {}\n", printable(fact.name));
        text += &pair("      ", &fact.values);
    }
    for (change, trials) in comparison.sections() {
        let style = match change {
            Change::NewlyFailing => RED,
            Change::Fixed => GREEN,
            _ => BOLD,
        };
        text += &format!("\n{style}{}{style:#}\n", change.heading());
        text.extend(trials.into_iter().map(trial));
    }
    text
}

fn pair(indent: &str, values: &[impl AsRef<str>; 2]) -> String {
    let [a, b] = values.each_ref().map(|value| printable(value.as_ref()));
    format!("{indent}{DIM}A:{DIM:#} {a}\n{indent}{DIM}B:{DIM:#} {b}\n")
}

fn trial(trial: &TrialChange<'_>) -> String {
    let [a, b] = trial.verdicts().map(|(verdict, detail)| {
        let detail = detail.map(|detail| format!(" ({})", printable(&detail)));
        verdict.map_or("absent".to_owned(), words::verdict) + &detail.unwrap_or_default()
    });
    let mut text = format!("  - {BOLD}{}{BOLD:#}: {a} -> {b}\n", printable(trial.name));
    let (shown, rest) = trial
        .differences
        .split_at(trial.differences.len().min(SHOWN));
    for (index, differences) in by_step(shown).enumerate() {
        let lead = if index == 0 { "first diverges" } else { "and" };
        text += &match &differences[0].step {
            Some((line, source)) => {
                format!(
                    "    {lead} at line {line}: {}\n",
                    words::source_line(source)
                )
            }
            None => "    outside the steps:\n".to_owned(),
        };
        for difference in differences {
            text += &pair("      ", &difference.what);
        }
    }
    if !rest.is_empty() {
        let more = count(rest.len(), "more difference");
        text += &format!("    and {more}, which --html shows\n");
    }
    if let Some(caveat) = trial.caveat {
        text += &format!("    {DIM}note:{DIM:#} {caveat}\n");
    }
    text
}
