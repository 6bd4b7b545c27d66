//! A comparison for the terminal.

use super::Comparison;
use super::trial::{Change, TrialChange, by_step};
use crate::Verbosity;
use crate::terminal::{BOLD, DIM, GREEN, RED};
use crate::words::{self, count, printable, some_of};

/// How many of a trial's differences are printed. The later ones mostly follow from the first.
const SHOWN: usize = 4;
/// Of more facts than this, or bugs that both sides have, only names are printed, unless each trial is.
const FEW_FACTS: usize = 2;

fn heading(change: Change, text: &str) -> String {
    let style = match change {
        Change::NewlyFailing => RED,
        Change::Fixed => GREEN,
        _ => BOLD,
    };
    format!("{style}{text}{style:#}")
}

pub(super) fn render(comparison: &Comparison<'_>, verbosity: Verbosity) -> String {
    let names = comparison
        .sides
        .map(|side| format!("{}, from {}", side.group.stack, side.name));
    let mut text = pair("", &names);

    let facts = &comparison.facts;
    if facts.is_empty() {
        text += "The stacks are the same.\n";
    } else if facts.len() > FEW_FACTS && verbosity == Verbosity::Bugs {
        let names = some_of(facts.iter().map(|fact| fact.name), facts.len());
        text += &format!("The stacks differ in {}.\n", printable(&names));
    } else {
        text += &format!("\n{BOLD}Stack{BOLD:#}\n");
        for fact in facts {
            text += &format!("  - {}\n", printable(fact.name));
            text += &pair("      ", &fact.values);
        }
    }
    for (change, title, bugs) in comparison.bug_sections() {
        text += &format!("\n{}\n", heading(change, title));
        let is_folded = verbosity == Verbosity::Bugs
            && bugs.iter().filter(|it| it.counterpart.is_some()).count() > FEW_FACTS;
        let (folded, bugs): (Vec<_>, Vec<_>) = bugs
            .iter()
            .partition(|it| is_folded && it.counterpart.is_some());
        for it in bugs {
            let (name, title) = (printable(&it.bug.name), printable(&it.bug.title()));
            text += &format!("  - {BOLD}{name}{BOLD:#}: {title}\n");
            if change == Change::NewlyFailing || it.counterpart.is_some() {
                text += &format!("    {DIM}{}{DIM:#}\n", printable(&it.extent()));
            }
        }
        if is_folded {
            let names = some_of(folded.iter().map(|it| &it.bug.name), folded.len());
            let names = printable(&names);
            text += &format!("  - On both sides, but not in the same scenarios: {names}\n");
        }
    }
    for (change, trials) in comparison.sections() {
        let title = heading(change, &change.heading());
        if verbosity == Verbosity::Trials {
            text += &format!("\n{title}\n");
            text.extend(trials.into_iter().map(trial));
        } else if matches!(change, Change::Changed | Change::OneSided) {
            let names = some_of(trials.iter().map(|it| it.name), trials.len());
            text += &format!("{title}: {}; --verbose says how\n", printable(&names));
        }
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
