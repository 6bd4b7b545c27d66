//! A scenario's groups as C variables.
//!
//! Each step that makes objects declares one variable or array, a [`Batch`]. Which members are
//! live is followed while the program is written, so that it needs no bookkeeping of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use hsa_stress_model::machine::{AgentId, Place};
use hsa_stress_model::plan::GroupId;
use hsa_stress_scenario::{Part, Permission};

use super::code::Code;
use super::{NoForm, Program};

/// The most objects that one step of a program makes.
pub const MOST_OBJECTS: u64 = 1 << 20;

/// In the order in which leftovers are given back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Mapping,
    Imported,
    Attached,
    HandleDescriptor,
    BlockDescriptor,
    Handle,
    Reservation,
    Block,
    Pages,
}

impl Kind {
    pub fn is_descriptor(self) -> bool {
        matches!(self, Self::HandleDescriptor | Self::BlockDescriptor)
    }

    /// What stands before a variable's name where it is declared.
    pub fn c_type(self) -> &'static str {
        match self {
            Self::Handle => "hsa_amd_vmem_alloc_handle_t ",
            _ if self.is_descriptor() => "int ",
            _ => "void *",
        }
    }

    /// The part of an object that says whether it is there, and its value if it is not.
    pub fn presence(self, value: &str) -> (String, &'static str) {
        match self {
            Self::Handle => (format!("{value}.handle"), "0"),
            _ if self.is_descriptor() => (value.to_owned(), "-1"),
            _ => (value.to_owned(), "NULL"),
        }
    }
}

/// A size as C, and as it is on the machine that the failure came from.
#[derive(Debug, Clone, PartialEq)]
pub struct Bytes {
    pub c: String,
    pub here: u64,
}

/// The objects that one step makes.
#[derive(Debug, Clone)]
pub struct Batch {
    pub variable: String,
    pub kind: Kind,
    pub place: Place,
    pub count: u64,
    /// The members' sizes, over and over.
    pub sizes: Vec<Bytes>,
    /// Whether a member may be absent.
    pub doubtful: bool,
    /// The batch whose memory it shows.
    pub origin: usize,
}

/// What is true of one object at this point of the program.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct State {
    pub live: bool,
    /// Who has been given access, beside a block's owner.
    pub access: BTreeMap<AgentId, Permission>,
    pub locks: u32,
    pub watched: bool,
    pub tagged: bool,
}

/// One object of a group.
#[derive(Debug, Clone)]
pub struct Slot {
    pub batch: usize,
    pub index: u64,
    pub state: State,
    /// A mapping's reservation, as C, and its offsets there.
    pub site: Option<(String, Range<u64>)>,
}

/// Members of one batch, evenly spaced and in the same state, which one loop can go through.
#[derive(Debug, Clone)]
pub struct Run {
    pub group: GroupId,
    /// Where they stand in their group.
    pub places: Vec<usize>,
    pub first: Slot,
    pub stride: u64,
}

impl Run {
    pub fn len(&self) -> u64 {
        self.places.len() as u64
    }
}

/// One object as C expressions, inside the loop over its run.
#[derive(Debug, Clone)]
pub struct Member {
    pub value: String,
    pub size: String,
    /// Which of its run it is.
    pub turn: String,
    pub batch: Batch,
    pub state: State,
}

impl Batch {
    /// The member at `index`, which is a C expression.
    pub fn member(&self, index: &str) -> Member {
        let sizes: Vec<&str> = self.sizes.iter().map(|size| size.c.as_str()).collect();
        let size = match (&sizes[..], index.parse::<usize>()) {
            ([only], _) => (*only).to_owned(),
            (_, Ok(index)) => sizes[index % sizes.len()].to_owned(),
            _ => format!(
                "((size_t[]){{{}}})[({index}) % {}]",
                sizes.join(", "),
                sizes.len()
            ),
        };
        Member {
            value: match self.count {
                1 => self.variable.clone(),
                _ => format!("{}[{index}]", self.variable),
            },
            size,
            turn: index.to_owned(),
            batch: self.clone(),
            state: State::default(),
        }
    }

    pub fn size(&self, index: u64) -> &Bytes {
        &self.sizes[index as usize % self.sizes.len()]
    }
}

impl Program<'_> {
    /// Declares a variable where the steps that follow can see it.
    pub(super) fn declare(&mut self, c_type: &str, name: &str, count: u64) {
        let length = if count == 1 {
            String::new()
        } else {
            format!("[{count}]")
        };
        let declaration = format!("{c_type}{name}{length};");
        match self.threads {
            None if self.has_threads => self.globals.line(format!("static {declaration}")),
            None if count > 1024 => self.code.line(format!("static {declaration}")),
            _ => self.code.line(declaration),
        }
    }

    /// Declares a batch under a name of its own, and returns its number.
    pub(super) fn add_batch(&mut self, mut batch: Batch) -> Result<usize, NoForm> {
        if batch.count > MOST_OBJECTS {
            return Err(NoForm::new("a step makes over a million objects"));
        }
        batch.variable = self.identifiers.like(&batch.variable);
        batch.origin = batch.origin.min(self.batches.len());
        self.declare(batch.kind.c_type(), &batch.variable, batch.count);
        self.batches.push(batch);
        Ok(self.batches.len() - 1)
    }

    /// Adds a batch's members to a group, in place of its old ones if none of those is live.
    pub(super) fn join(&mut self, group: GroupId, batch: usize) -> &mut [Slot] {
        let slots = self.groups.entry(group).or_default();
        if !slots.iter().any(|slot| slot.state.live) {
            slots.clear();
        }
        let (old, live) = (slots.len(), true);
        slots.extend((0..self.batches[batch].count).map(|index| Slot {
            batch,
            index,
            state: State {
                live,
                ..State::default()
            },
            site: None,
        }));
        &mut slots[old..]
    }

    /// The live members of part of a group; or if it has none and `stale`, those that are gone.
    pub(super) fn runs(&self, group: GroupId, part: Part, stale: bool) -> Vec<Run> {
        let slots = self.groups.get(&group).map_or(&[][..], Vec::as_slice);
        let chosen = || {
            part.indices(slots.len())
                .map(|place| (place, &slots[place]))
        };
        let live = !stale || chosen().any(|(_, slot)| slot.state.live);
        let mut runs: Vec<Run> = Vec::new();
        for (place, slot) in chosen().filter(|(_, slot)| slot.state.live == live) {
            let alike =
                |run: &&mut Run| (run.first.batch, &run.first.state) == (slot.batch, &slot.state);
            match runs.last_mut().filter(alike) {
                Some(run)
                    if run.len() == 1 || slot.index == run.first.index + run.len() * run.stride =>
                {
                    run.stride = (slot.index - run.first.index) / run.len();
                    run.places.push(place);
                }
                _ => runs.push(Run {
                    group,
                    places: vec![place],
                    first: slot.clone(),
                    stride: 1,
                }),
            }
        }
        runs
    }

    /// Every live object.
    pub(super) fn live(&self) -> impl Iterator<Item = &Slot> {
        self.groups
            .values()
            .flatten()
            .filter(|slot| slot.state.live)
    }

    /// Changes the state of a run's members.
    pub(super) fn change(&mut self, run: &mut Run, change: impl Fn(&mut State)) {
        change(&mut run.first.state);
        if let Some(slots) = self.groups.get_mut(&run.group) {
            run.places
                .iter()
                .for_each(|&place| change(&mut slots[place].state));
        }
    }

    /// The `turn`th member of a run, where `turn` is a C expression.
    pub(super) fn member(&self, run: &Run, turn: &str) -> Member {
        let index = match (turn.parse::<u64>(), run.first.index, run.stride) {
            (Ok(turn), start, stride) => (start + turn * stride).to_string(),
            (_, 0, 1) => turn.to_owned(),
            (_, start, 1) => format!("{start} + {turn}"),
            (_, start, stride) => format!("{start} + {stride} * ({turn})"),
        };
        Member {
            turn: turn.to_owned(),
            state: run.first.state.clone(),
            ..self.batches[run.first.batch].member(&index)
        }
    }

    /// The code that `write` adds, kept apart from the rest.
    pub(super) fn nested<T>(&mut self, write: impl FnOnce(&mut Self) -> T) -> (Code, T) {
        let outer = std::mem::take(&mut self.code);
        let result = write(self);
        (std::mem::replace(&mut self.code, outer), result)
    }

    /// Writes `body` for each member of a run that is there.
    pub(super) fn each(
        &mut self,
        run: &Run,
        backwards: bool,
        body: impl FnOnce(&mut Self, &Member),
    ) {
        let (count, divided) = (run.len(), self.divided.contains(&run.group));
        let head = match self.threads.filter(|_| divided) {
            Some(threads) => Some(format!(
                "for (size_t i = thread; i < {count}; i += {threads})"
            )),
            None if count == 1 => None,
            None if backwards => Some(format!("for (size_t i = {count}; i-- > 0;)")),
            None => Some(format!("for (size_t i = 0; i < {count}; i++)")),
        };
        let member = self.member(run, if head.is_some() { "i" } else { "0" });
        let (mut code, ()) = self.nested(|this| body(this, &member));
        if member.batch.doubtful {
            let (field, absent) = member.batch.kind.presence(&member.value);
            let inner = std::mem::take(&mut code);
            code.block(&format!("if ({field} != {absent})"), inner);
        }
        match head {
            Some(head) => self.code.block(&head, code),
            None => self.code.append(code),
        }
    }

    /// After a loop or threads, collects what each of `rounds` left live in one array. `body` gets
    /// the line that does so, and `round` names the round in it.
    pub(super) fn hoist(
        &mut self,
        first: usize,
        body: &mut Code,
        round: &str,
        rounds: u64,
    ) -> Result<(), NoForm> {
        let groups: BTreeSet<GroupId> = self.groups.keys().copied().collect();
        for group in groups {
            let mut kept = self.runs(group, Part::All, false);
            kept.retain(|run| run.first.batch >= first);
            self.groups
                .entry(group)
                .or_default()
                .retain(|slot| slot.batch < first);
            for run in kept {
                let inner = self.batches[run.first.batch].clone();
                let sizes =
                    (0..run.len()).map(|turn| inner.size(run.first.index + turn * run.stride));
                let batch = self.add_batch(Batch {
                    count: run.len().saturating_mul(rounds),
                    sizes: sizes
                        .take(if inner.sizes.len() == 1 {
                            1
                        } else {
                            usize::MAX
                        })
                        .cloned()
                        .collect(),
                    ..inner.clone()
                })?;
                let (count, one) = (run.len(), self.member(&run, "i").value);
                let all = self.batches[batch]
                    .member(&format!("{round} * {count} + i"))
                    .value;
                body.line(format!(
                    "for (size_t i = 0; i < {count}; i++) {all} = {one};"
                ));
                for slot in self.join(group, batch) {
                    slot.state = run.first.state.clone();
                }
            }
        }
        Ok(())
    }
}
