//! A comparison for the terminal.

use super::Comparison;
use super::trial::{Change, TrialChange};
use crate::terminal::{BOLD, DIM, GREEN, RED, problem_line, styled_headline};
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

    text.push('\n');
    for problem in comparison.problems() {
        text += &problem_line(&problem);
    }
    let headline = styled_headline(comparison.conclusion(), &comparison.headline());
    format!("{text}{headline}: {}\n", comparison.totals())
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
    let mut previous = None;
    for (index, difference) in trial.differences.iter().take(SHOWN).enumerate() {
        match &difference.step {
            step if previous == Some(step) => {}
            Some((line, source)) => {
                let lead = match index {
                    0 => "first diverges at",
                    _ => "and at",
                };
                text += &format!("    {lead} line {line}: {}\n", words::source_line(source));
            }
            None => text += "    outside the steps:\n",
        }
        previous = Some(&difference.step);
        text += &pair("      ", &difference.what);
    }
    if let more @ 1.. = trial.differences.len().saturating_sub(SHOWN) {
        let more = count(more, "more difference");
        text += &format!("    and {more}, which --html shows\n");
    }
    if let Some(caveat) = trial.caveat {
        text += &format!("    {DIM}note:{DIM:#} {caveat}\n");
    }
    text
}
