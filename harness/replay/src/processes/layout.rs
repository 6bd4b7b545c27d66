//! Decides where each process runs.
//!
//! | A process that | Runs |
//! |---|---|
//! | Imports nothing | At the top level, at the time of its first step |
//! | Has one set of imports | Whole, among its exporter's steps |
//! | Has several, restarts the runtime, or holds its own exporter | At the top level, and each set in a process of its own among its exporter's steps |

use std::collections::{BTreeSet, HashSet};
use std::iter::successors;

use hsa_stress_scenario::op::End;
use hsa_stress_scenario::{Op, limits};

use super::imports::{ImportSet, Imports};
use super::{Call, Line, Process};
use crate::notes::{Note, Notes};

/// How deep whole processes nest. The top level and a set of imports each take a level too.
const MAX_DEPTH: usize = limits::NESTING - 4;

/// The body of a `process` step.
#[derive(Default)]
struct Body {
    process: u32,
    end: End,
    steps: BTreeSet<usize>,
    /// The position and the index of each body that runs inside it.
    inner: BTreeSet<(usize, usize)>,
    /// The body that it runs inside, unless that is the top level.
    outer: Option<usize>,
    /// How many levels of whole processes run inside it.
    height: usize,
}

pub(super) struct Layout<'c> {
    calls: &'c [Call],
    /// One for each process, and then one for each set of imports that was taken out of one.
    bodies: Vec<Body>,
    processes: usize,
    top: Body,
}

impl<'c> Layout<'c> {
    pub fn new(calls: &'c [Call], processes: &[Process], notes: &mut Notes) -> Self {
        let body = |(facts, process): (&Process, u32)| Body {
            process,
            end: if facts.held > 0 { End::Kill } else { End::Exit },
            ..Body::default()
        };
        let mut layout = Self {
            calls,
            bodies: processes.iter().zip(0..).map(body).collect(),
            processes: processes.len(),
            top: Body::default(),
        };
        let imports = Imports::of(calls);
        for (index, call) in calls.iter().enumerate() {
            if imports.unserved.binary_search(&index).is_err() {
                layout.bodies[call.process as usize].steps.insert(index);
            }
        }
        notes.add(Note::LostInDivision, imports.unserved.len() as u64);

        let mut sets = Vec::from_iter(&imports.sets);
        sets.sort_by_key(|set| set.importer);
        // Of two processes that import from each other, the later goes inside the earlier.
        for own in sets.chunk_by(|a, b| a.importer == b.importer).rev() {
            match own {
                [only] if layout.move_whole(only) => notes.count(Note::Reordered),
                _ => layout.divide(own, &imports, notes),
            }
        }
        layout.fill_top(processes, notes);
        layout
    }

    /// Puts an importer among its exporter's steps, if it can run there.
    fn move_whole(&mut self, set: &ImportSet) -> bool {
        let (importer, exporter) = (set.importer as usize, set.exporter as usize);
        let outer = Vec::from_iter(successors(Some(exporter), |&it| self.bodies[it].outer));
        let Body { steps, height, .. } = &self.bodies[importer];
        // A restart closes the descriptors that a process was given.
        let restarts = |&index: &usize| matches!(self.calls[index].step.op, Op::Reinit(_));
        if outer.contains(&importer)
            || outer.len() + height > MAX_DEPTH
            || steps.iter().any(restarts)
        {
            return false;
        }
        for (index, height) in outer.into_iter().zip(height + 1..) {
            self.bodies[index].height = self.bodies[index].height.max(height);
        }
        self.bodies[importer].outer = Some(exporter);
        self.bodies[exporter]
            .inner
            .insert((set.position(), importer));
        true
    }

    /// Takes each set of imports out of their process, and puts it among its exporter's steps.
    fn divide(&mut self, sets: &[&ImportSet], imports: &Imports, notes: &mut Notes) {
        let (calls, process) = (self.calls, sets[0].importer);
        let mut ranges = HashSet::new();
        for set in sets {
            let mut steps = BTreeSet::new();
            for &index in &set.steps {
                self.bodies[process as usize].steps.remove(&index);
                steps.insert(index);
                // The new process needs a reservation of its own to map in.
                if let Op::Map(keys) = &calls[index].step.op {
                    ranges.insert(&keys.at.name);
                    steps.insert(imports.makers[&keys.at.name]);
                }
            }
            let (index, end) = (self.bodies.len(), self.bodies[process as usize].end);
            self.bodies[set.exporter as usize]
                .inner
                .insert((set.position(), index));
            self.bodies.push(Body {
                process,
                end,
                steps,
                ..Body::default()
            });
            notes.count(Note::Divided);
        }
        // A call on such a reservation may have been refused for a mapping that is now elsewhere.
        let first_new = self.bodies.len() - sets.len();
        for body in (first_new..self.bodies.len()).chain([process as usize]) {
            let lost = self.bodies[body].steps.extract_if(.., |&index| {
                let step = &calls[index].step;
                step.must_fail() && step.op.names().any(|name| ranges.contains(name))
            });
            notes.add(Note::LostInDivision, lost.count() as u64);
        }
    }

    /// The first process is the scenario's own, if it runs in no other and was still making calls
    /// when the last of the top level began.
    fn fill_top(&mut self, processes: &[Process], notes: &mut Notes) {
        let bodies = self.bodies[..self.processes].iter().enumerate();
        let outermost = bodies.filter(|(_, body)| body.outer.is_none());
        let mut top = BTreeSet::from_iter(
            outermost.filter_map(|(index, body)| Some((*body.steps.first()?, index))),
        );
        let others = top.iter().filter(|&&(_, index)| index != 0);
        if let (Some(first), Some(facts)) = (self.bodies.first_mut(), processes.first())
            && first.outer.is_none()
            && others.clone().all(|&(start, _)| start < facts.last_seen)
        {
            top.retain(|&(_, index)| index != 0);
            self.top = std::mem::take(first);
            notes.add(Note::StillLive, facts.held);
        }
        self.top.inner.append(&mut top);
        let whole = self.bodies[..self.processes].iter();
        let count = whole.filter(|body| !body.steps.is_empty()).count();
        notes.add(Note::OtherProcess, count as u64);
    }

    pub fn lines(&self) -> Vec<Line> {
        let mut lines = Vec::new();
        self.write(&self.top, &mut lines);
        lines
    }

    fn write(&self, body: &Body, lines: &mut Vec<Line>) {
        let call = |&index: &usize| Line::Call(Box::new(self.calls[index].clone()));
        let mut done = 0;
        for &(position, index) in &body.inner {
            lines.extend(body.steps.range(done..position).map(call));
            done = position;
            let inner = &self.bodies[index];
            lines.push(Line::Open {
                process: inner.process,
                end: inner.end,
                is_part: index >= self.processes,
            });
            self.write(inner, lines);
            lines.push(Line::Close);
        }
        lines.extend(body.steps.range(done..).map(call));
    }
}
