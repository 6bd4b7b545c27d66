//! Where a failure came in, along a list of runtimes or of results folders.
//!
//! Every entry is judged, not only those that a binary search would visit: releases are few, and
//! a bug that was fixed again would mislead the search.

use std::collections::BTreeSet;
use std::fmt;

use hsa_stress_model::signature::Signature;
use hsa_stress_protocol::results::{Finding, Outcome};
use hsa_stress_scenario::Check;

/// What one runtime or results folder says of a scenario.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Standing {
    /// It ran to its end without the failure.
    Good,
    /// It had these findings.
    Bad(BTreeSet<Signature>),
    /// It cannot tell, for this reason.
    Skipped(String),
}

impl Standing {
    /// Judges a scenario's outcomes by the findings that count, which are of `check` if that is given.
    /// Known failures count like any other.
    pub fn of(
        outcomes: &[Outcome],
        check: Option<Check>,
        counts: impl Fn(&Finding) -> bool,
    ) -> Self {
        let findings = outcomes.iter().flat_map(|outcome| &outcome.findings);
        let found = BTreeSet::from_iter(findings.filter(|it| counts(it)).map(|it| it.signature));
        if !found.is_empty() {
            return Self::Bad(found);
        }
        let doubt = |outcome: &Outcome| {
            let unchecked = check.and_then(|check| outcome.not_checked.get(&check));
            let ran = outcome.verdict.is_result();
            let died = outcome.steps.is_empty() && !outcome.findings.is_empty();
            let ended_early = (died || !ran).then(|| "it did not run to its end".to_owned());
            outcome
                .reason
                .clone()
                .or(unchecked.cloned())
                .or(ended_early)
        };
        let doubts: Option<Vec<String>> = outcomes.iter().map(doubt).collect();
        match doubts.map(|all| all.into_iter().next()) {
            None => Self::Good,
            Some(why) => Self::Skipped(why.unwrap_or("it has no result for the scenario".into())),
        }
    }
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Good => f.write_str("good"),
            Self::Skipped(why) => write!(f, "skipped ({why})"),
            Self::Bad(signatures) => {
                let all: Vec<String> = signatures.iter().map(Signature::to_string).collect();
                write!(f, "bad ({})", all.join(", "))
            }
        }
    }
}

/// Each entry's name and standing, from oldest to newest. It displays as its conclusion.
#[derive(Debug, Clone, Default)]
pub struct History(pub Vec<(String, Standing)>);

impl History {
    /// The entries that could tell, and whether each is bad.
    fn judged(&self) -> impl Iterator<Item = (usize, &str, bool)> {
        let entries = self.0.iter().enumerate();
        entries.filter_map(|(index, (name, standing))| match standing {
            Standing::Skipped(_) => None,
            other => Some((index, name.as_str(), *other != Standing::Good)),
        })
    }

    /// Forgets the findings that every entry has, unless there are no others, and returns them.
    /// They would hide where the others came in.
    pub fn drop_background(&mut self) -> BTreeSet<Signature> {
        let sets = || {
            self.0.iter().filter_map(|(_, standing)| match standing {
                Standing::Good => Some(BTreeSet::new()),
                Standing::Bad(signatures) => Some(signatures.clone()),
                Standing::Skipped(_) => None,
            })
        };
        let common = sets().reduce(|a, b| &a & &b).unwrap_or_default();
        if sets().all(|set| set == common) {
            return BTreeSet::new();
        }
        for (_, standing) in &mut self.0 {
            if *standing == Standing::Bad(common.clone()) {
                *standing = Standing::Good;
            }
        }
        common
    }

    /// The place of the first bad entry, and of the last good one before it.
    pub fn turn(&self) -> Option<(Option<usize>, usize)> {
        let (first, ..) = self.judged().find(|&(_, _, bad)| bad)?;
        let good = self
            .judged()
            .map(|entry| entry.0)
            .take_while(|&at| at < first);
        Some((good.last(), first))
    }

    /// Whether any entry is bad; `None` if none could tell.
    pub fn has_bad(&self) -> Option<bool> {
        self.judged().map(|(_, _, bad)| bad).max()
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((good, first)) = self.turn() else {
            return writeln!(
                f,
                "{}",
                match self.has_bad() {
                    Some(_) => "none is bad",
                    None => "none could be tested",
                }
            );
        };
        if let Some(good) = good {
            writeln!(f, "last good: {}", self.0[good].0)?;
        }
        writeln!(f, "first bad: {}", self.0[first].0)?;
        match good {
            None => writeln!(f, "nothing before it is good, so the failure may be older")?,
            Some(good) => {
                for (skipped, _) in &self.0[good + 1..first] {
                    writeln!(f, "{skipped} was skipped, so it may be bad too")?;
                }
            }
        }
        let mut was_bad = true;
        for (_, name, bad) in self.judged().filter(|entry| entry.0 > first) {
            if std::mem::replace(&mut was_bad, bad) != bad {
                writeln!(f, "{} again: {name}", if bad { "bad" } else { "good" })?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The conclusion for entries named 0, 1, 2 and so on: `g`ood, `b`ad or `s`kipped.
    fn conclude(standings: &str) -> String {
        let standing = |letter| match letter {
            'g' => Standing::Good,
            'b' => Standing::Bad(BTreeSet::new()),
            _ => Standing::Skipped(String::new()),
        };
        let entries = standings.char_indices();
        History(entries.map(|(n, c)| (n.to_string(), standing(c))).collect()).to_string()
    }

    #[test]
    fn it_names_every_turn() {
        assert_eq!(conclude("ggbb"), "last good: 1\nfirst bad: 2\n");
        assert_eq!(
            conclude("gbsggb"),
            "last good: 0\nfirst bad: 1\ngood again: 3\nbad again: 5\n"
        );
    }

    #[test]
    fn a_finding_that_all_have_hides_no_other() {
        let [old, new] = ["leak/-/-/heap", "leak/-/-/vram"].map(|text| text.parse().unwrap());
        let bad = |name: &str, all: &[Signature]| {
            (name.into(), Standing::Bad(all.iter().copied().collect()))
        };
        let mut history = History(vec![bad("a", &[old]), bad("b", &[old])]);
        assert!(history.drop_background().is_empty());
        history.0.push(bad("c", &[old, new]));
        assert_eq!(history.drop_background(), [old].into());
        assert_eq!(history.to_string(), "last good: b\nfirst bad: c\n");
    }

    #[test]
    fn it_says_what_it_cannot_know() {
        assert!(conclude("gsb").contains("1 was skipped"));
        assert!(conclude("sb").contains("may be older"));
        assert_eq!(conclude("gs"), "none is bad\n");
        assert_eq!(conclude("ss"), "none could be tested\n");
    }
}
