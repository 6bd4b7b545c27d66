//! Which steps rest on another process's memory, and when that process could serve them.
//!
//! Steps are known by their index among those of all processes, which is also their time. A
//! *position* `n` lies just before step `n`.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use hsa_stress_scenario::{Name, Op};

use super::Call;

/// Imports of one process from one other, whose exports are all alive at some position.
#[derive(Debug)]
pub(super) struct ImportSet {
    pub importer: u32,
    pub exporter: u32,
    alive: RangeInclusive<usize>,
    /// The imports, and all steps on what they led to, in order.
    pub steps: Vec<usize>,
}

impl ImportSet {
    /// The position nearest to the first import at which all the exports are alive.
    pub fn position(&self) -> usize {
        self.steps[0].clamp(*self.alive.start(), *self.alive.end())
    }

    /// Narrows the set to the life of one more export, if the two overlap.
    fn admit(&mut self, alive: &RangeInclusive<usize>) -> bool {
        let both = *self.alive.start().max(alive.start())..=*self.alive.end().min(alive.end());
        let overlaps = !both.is_empty();
        if overlaps {
            self.alive = both;
        }
        overlaps
    }
}

pub(super) struct Imports<'c> {
    pub sets: Vec<ImportSet>,
    /// Steps on memory that their exporter had itself imported, which no position serves.
    pub unserved: Vec<usize>,
    /// The step that makes each name.
    pub makers: HashMap<&'c Name, usize>,
}

impl<'c> Imports<'c> {
    pub fn of(calls: &'c [Call]) -> Self {
        let made = |(index, call): (usize, &'c Call)| Some((call.step.op.makes()?, index));
        let makers = HashMap::from_iter(calls.iter().enumerate().filter_map(made));
        let lives = Lives::of(calls);
        let (mut sets, mut unserved) = (Vec::<ImportSet>::new(), Vec::new());
        // The latest set between two processes, and the set, if any, of each imported name.
        let mut latest = HashMap::<(u32, u32), usize>::new();
        let mut imported = HashMap::<&Name, Option<usize>>::new();
        for (index, call) in calls.iter().enumerate() {
            let Some(used) = first_operand(&call.step.op) else {
                continue;
            };
            let (importer, exporter) = (call.process, calls[makers[used]].process);
            let set = match imported.get(used) {
                None if importer == exporter => continue,
                Some(&set) => set.filter(|_| importer == exporter),
                None => {
                    let alive = lives.of_export(calls, makers[used]);
                    let set = latest.entry((importer, exporter)).or_insert(sets.len());
                    if !sets.get_mut(*set).is_some_and(|set| set.admit(&alive)) {
                        *set = sets.len();
                        sets.push(ImportSet {
                            importer,
                            exporter,
                            alive,
                            steps: Vec::new(),
                        });
                    }
                    Some(*set)
                }
            };
            set.map_or(&mut unserved, |set| &mut sets[set].steps)
                .push(index);
            imported.extend(call.step.op.makes().map(|name| (name, set)));
        }
        Self {
            sets,
            unserved,
            makers,
        }
    }
}

fn first_operand(op: &Op) -> Option<&Name> {
    Some(&op.row().operands[0]?.objects.name)
}

/// The steps that end objects.
#[derive(Default)]
struct Lives<'c> {
    ends: HashMap<&'c Name, usize>,
    /// Those of each process, in order.
    restarts: HashMap<u32, Vec<usize>>,
}

impl<'c> Lives<'c> {
    fn of(calls: &'c [Call]) -> Self {
        let mut lives = Self::default();
        for (index, Call { step, process, .. }) in calls.iter().enumerate() {
            if let Op::Reinit(_) = step.op {
                lives.restarts.entry(*process).or_default().push(index);
            } else if step.op.destroys() && !step.must_fail() {
                lives
                    .ends
                    .extend(first_operand(&step.op).map(|name| (name, index)));
            }
        }
        lives
    }

    /// The positions at which what the step `export` makes can be imported.
    fn of_export(&self, calls: &[Call], export: usize) -> RangeInclusive<usize> {
        let Call { step, process, .. } = &calls[export];
        // An IPC handle ends with its block, whereas a descriptor keeps its memory alive.
        let block = first_operand(&step.op).filter(|_| matches!(step.op, Op::IpcCreate(_)));
        let names = step.op.makes().into_iter().chain(block);
        let restarts = self.restarts.get(process).into_iter().flatten();
        let ends = names.filter_map(|name| self.ends.get(name)).chain(restarts);
        let end = ends.copied().filter(|&end| end > export).min();
        export + 1..=end.unwrap_or(calls.len())
    }
}
