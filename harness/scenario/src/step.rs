//! A step: one operation, with what it must return and how long it may take.

use std::ops::Range;

use serde::Serialize;

use crate::op::{Each, Inject, Parallel, Process, Processes, Repeat};
use crate::{Expect, Name, Op, Role, Status, Time};

/// One line of a scenario.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Step {
    /// What to do.
    #[serde(flatten)]
    pub op: Op,
    /// The statuses that each of its calls may return. Steps inside it inherit them.
    pub expect: Option<Expect>,
    /// How long each of its calls may take. Steps inside it inherit this.
    pub max_latency: Option<Time>,
    /// Directly inside a `parallel`: the only thread that runs it, from 0.
    pub thread: Option<u32>,
    /// Where it stands in its file.
    #[serde(skip)]
    pub at: Location,
}

/// A place in a scenario's file. Generated steps have the default, line 0.
#[derive(Debug, Clone, Default)]
pub struct Location {
    /// The line, from 1.
    pub line: u32,
    /// The bytes.
    pub span: Range<usize>,
}

impl Step {
    /// Whether its own `expect` says that its calls must be refused.
    pub fn must_fail(&self) -> bool {
        let allowed = self.expect.as_ref();
        allowed.is_some_and(|list| !list.contains(&Status::SUCCESS))
    }
}

impl Parallel {
    /// Whether each step has a thread of its own. Otherwise every thread runs them all.
    pub fn assigns_threads(&self) -> bool {
        self.steps.iter().any(|step| step.thread.is_some())
    }
}

impl From<Op> for Step {
    fn from(op: Op) -> Self {
        Self {
            op,
            expect: None,
            max_latency: None,
            thread: None,
            at: Location::default(),
        }
    }
}

impl Op {
    /// The operations that hold other steps.
    pub(super) const WITH_BODY: &[&str] = &["repeat", "parallel", "process", "each"];

    /// The steps inside this one; none for most operations.
    pub fn body(&self) -> &[Step] {
        match self {
            Self::Repeat(Repeat { steps, .. })
            | Self::Parallel(Parallel { steps, .. })
            | Self::Process(Process { steps, .. })
            | Self::Each(Each { steps, .. }) => steps,
            _ => &[],
        }
    }

    /// The steps inside this one, if it is of a kind that has any.
    pub fn body_mut(&mut self) -> Option<&mut Vec<Step>> {
        match self {
            Self::Repeat(Repeat { steps, .. })
            | Self::Parallel(Parallel { steps, .. })
            | Self::Process(Process { steps, .. })
            | Self::Each(Each { steps, .. }) => Some(steps),
            _ => None,
        }
    }

    /// The processes that run its steps, if the one that reaches it does not.
    pub fn processes(&self) -> Option<Processes> {
        let (count, start, end) = match self {
            Self::Process(keys) => (1, keys.start, keys.end),
            Self::Parallel(keys) => (keys.processes?, keys.start, keys.end),
            _ => return None,
        };
        Some(Processes {
            count,
            start: start.unwrap_or_default(),
            end: end.unwrap_or_default(),
        })
    }

    /// Whether it makes or attaches an IPC handle.
    pub fn is_ipc(&self) -> bool {
        matches!(self, Self::IpcCreate(_) | Self::IpcAttach(_))
    }

    /// The group that the operation adds objects to.
    pub fn makes(&self) -> Option<&Name> {
        Some(self.row().result?.0)
    }

    /// Every name that the operation uses or makes.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        let used = self.row().operands.into_iter().flatten();
        used.map(|used| &used.objects.name).chain(self.makes())
    }

    /// The names whose groups the operation changes or adds to.
    pub fn changed_names(&self) -> impl Iterator<Item = &Name> {
        let changed = self.row().exclusive_operand();
        (changed.map(|it| &it.objects.name).into_iter()).chain(self.makes())
    }

    /// Whether the operation ends the life of the objects that it uses.
    pub fn destroys(&self) -> bool {
        self.row().operands[0].is_some_and(|used| used.role == Role::Destroys)
    }
}

/// Every step of `steps`, each followed by those inside it.
pub fn walk(steps: &[Step]) -> impl Iterator<Item = &Step> {
    let mut stack = vec![steps.iter()];
    std::iter::from_fn(move || {
        loop {
            match stack.last_mut()?.next() {
                Some(step) => {
                    stack.push(step.op.body().iter());
                    return Some(step);
                }
                None => drop(stack.pop()),
            }
        }
    })
}

/// The fault that is armed before the process that runs `steps` starts the runtime, and its line.
pub fn fault_at_start(steps: &[Step]) -> Option<(&Inject, u32)> {
    match steps.first()? {
        Step {
            op: Op::Inject(keys),
            at,
            ..
        } if keys.is_at_start() => Some((keys, at.line)),
        _ => None,
    }
}
