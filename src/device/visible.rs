//! Which of a machine's GPUs the runtime is shown.

use std::env;

use anyhow::{Context, Result};

/// The runtime's own filter: a list of indices or UUIDs. Schedulers set it.
pub(crate) const VARIABLE: &str = "ROCR_VISIBLE_DEVICES";

/// A value of [`VARIABLE`].
#[derive(Debug)]
pub(crate) struct Visible(Vec<String>);

impl Visible {
    /// What this process was given, on a machine with `count` GPUs.
    pub(crate) fn inherited(count: usize) -> Self {
        match env::var(VARIABLE) {
            Ok(list) => Self::parse(&list),
            Err(_) => Self((0..count).map(|index| index.to_string()).collect()),
        }
    }

    fn parse(list: &str) -> Self {
        Self(
            list.split_terminator(',')
                .map(|gpu| gpu.trim().to_owned())
                .collect(),
        )
    }

    /// Picks among the visible GPUs, so that `--gpu` never reaches one that a scheduler withheld.
    pub(crate) fn pick(&self, indices: &[usize]) -> Result<Self> {
        let pick = |&index: &usize| {
            self.0.get(index).cloned().with_context(|| {
                let count = self.0.len();
                format!("there is no GPU {index}: this process has {count}, counted from 0")
            })
        };
        indices.iter().map(pick).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn value(&self) -> String {
        self.0.join(",")
    }

    /// The visible ones among `all`. Where that is unclear, as with UUIDs, all of them.
    pub(crate) fn among(&self, all: Vec<String>) -> Vec<String> {
        let find = |gpu: &String| all.get(gpu.parse::<usize>().ok()?).cloned();
        self.0
            .iter()
            .map(find)
            .collect::<Option<_>>()
            .unwrap_or(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards() -> Vec<String> {
        ["a", "b", "c", "d"].map(String::from).into()
    }

    #[test]
    fn a_pick_stays_within_what_the_scheduler_gave() {
        let given = Visible::parse("3, 1");
        let picked = given.pick(&[0]).unwrap();
        assert_eq!(picked.value(), "3");
        assert_eq!(picked.among(cards()), ["d"]);
        assert!(given.pick(&[2]).is_err());
        assert!(Visible::parse("").pick(&[0]).is_err());
    }

    #[test]
    fn a_uuid_could_be_any_card() {
        assert_eq!(Visible::parse("0,GPU-4f1c").among(cards()), cards());
    }
}
