//! What a row of the [table of operations](crate::Op) says, and the words that it is written in.

use crate::{AgentRef, Kind, MemoryRef, Name, Need, Ref, Size, Sizes, Via};

/// All that is known of an operation before it runs, whatever the machine.
#[derive(Debug, Default)]
pub struct Row<'k> {
    /// The objects that it acts on: none, one reference or two.
    pub operands: [Option<Operand<'k>>; 2],
    /// The group that it adds objects to, and what they are.
    pub result: Option<(&'k Name, Made)>,
    /// Where its sizes are measured, and where it allocates if it does.
    pub placement: Option<Placement>,
    /// The sizes of the objects that it makes.
    pub sizes: Option<&'k Sizes>,
    /// The part of each object that it passes.
    pub window: Window,
    /// The agents that it names.
    pub agents: Vec<AgentRef>,
    /// The agents that must be able to reach its first operand.
    pub users: Vec<AgentRef>,
    /// What the machine must offer, beside what its result's [`Kind`] needs, and why.
    pub needs: Vec<(Need, String)>,
    /// What else it does that later steps depend on.
    pub effect: Option<Effect>,
    /// Whether it involves the first GPU without naming it.
    pub uses_gpu: bool,
    /// Whether it needs a signal or a staging buffer.
    pub uses_dma: bool,
    /// Whether it makes no HSA call of its own, and so has no status.
    pub has_no_status: bool,
    /// Whether the header leaves the call undefined on an object that is gone or of another kind.
    pub trusts_operands: bool,
    /// Whether it acts on the whole process, and so cannot be left to one of several threads.
    pub is_global: bool,
    /// Whether memory is due back after it, so that holding on to some is a leak and not a cost.
    pub releases: bool,
}

/// Part of an object, as a step's `offset` and `size` give it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Window {
    /// Where it starts. The default is the object's start.
    pub offset: Option<Size>,
    /// Its length. The default is all that follows.
    pub size: Option<Size>,
}

/// Objects that an operation acts on.
#[derive(Debug, Clone, Copy)]
pub struct Operand<'k> {
    /// The group, or part of it.
    pub objects: &'k Ref,
    /// The kinds that it is meant for. A step that has `expect` may give it any.
    pub kinds: &'static [Kind],
    /// What is done to them.
    pub role: Role,
}

/// What an operation does to an operand.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Asks about it, which is allowed also when it is gone.
    Queries,
    /// Passes it to a call that leaves it as it is.
    Passes,
    /// Reads its bytes.
    Reads,
    /// Writes its bytes.
    Writes,
    /// Changes its state.
    Changes,
    /// Ends its life.
    Destroys,
}

impl Role {
    /// Whether threads divide the group among themselves. Otherwise each sees all of it.
    pub fn is_exclusive(self) -> bool {
        matches!(self, Self::Writes | Self::Changes | Self::Destroys)
    }
}

/// The objects that an operation makes.
#[derive(Debug, Clone, Copy)]
pub enum Made {
    /// This many new ones; with no count, until the runtime refuses.
    New(Kind, Option<u64>),
    /// One from each of its first operand, whose kind decides theirs.
    Derived(fn(Kind) -> Kind),
}

impl Made {
    /// How many there are, if that is known.
    pub fn count(self) -> Option<u64> {
        match self {
            Self::New(_, count) => count,
            Self::Derived(_) => None,
        }
    }

    /// Their kind, if the first operand is of `source`.
    pub fn kind(self, source: Option<Kind>) -> Option<Kind> {
        match self {
            Self::New(kind, _) => Some(kind),
            Self::Derived(from) => source.map(from),
        }
    }
}

/// How a step's memory is chosen.
#[derive(Debug, Clone, Copy)]
pub enum Placement {
    /// By these keys and its agent, or else by the enclosing `each`.
    Keys(Option<Via>, Option<MemoryRef>),
    /// The first GPU's usual pool.
    GpuPool,
    /// This pool of the first CPU.
    CpuPool(MemoryRef),
}

/// What an operation does, other than to make and destroy objects.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// Maps its operand on GPUs.
    Grants,
    /// Does so by a lock, which [`Effect::Unlocks`] undoes.
    Locks,
    /// Undoes a lock.
    Unlocks,
    /// Takes a reference to the runtime.
    AddsReference,
    /// Drops such a reference.
    DropsReference,
    /// Ends every reference and object.
    Restarts {
        /// Whether the objects that can outlive the runtime do.
        keeps: bool,
    },
}

impl<'k> Row<'k> {
    /// The operand that threads divide among themselves.
    pub fn exclusive_operand(&self) -> Option<Operand<'k>> {
        let mut operands = self.operands.into_iter().flatten();
        operands.find(|operand| operand.role.is_exclusive())
    }

    pub(crate) fn operand(mut self, role: Role, objects: &'k Ref, kinds: &'static [Kind]) -> Self {
        let place = usize::from(self.operands[0].is_some());
        self.operands[place] = Some(Operand {
            objects,
            kinds,
            role,
        });
        self.releases |= role == Role::Destroys;
        self
    }

    pub(crate) fn makes(mut self, name: &'k Name, made: Made) -> Self {
        self.result = Some((name, made));
        self
    }

    pub(crate) fn placed(mut self, placement: Option<Placement>, sizes: Option<&'k Sizes>) -> Self {
        (self.placement, self.sizes) = (placement, sizes);
        self
    }

    pub(crate) fn names(mut self, agents: impl IntoIterator<Item = AgentRef>) -> Self {
        self.agents.extend(agents);
        self
    }

    pub(crate) fn used_by(mut self, agents: impl IntoIterator<Item = AgentRef>) -> Self {
        self.users.extend(agents);
        self
    }

    pub(crate) fn needs(mut self, need: impl Into<Option<Need>>) -> Self {
        self.needs
            .extend(need.into().map(|need| (need, String::new())));
        self
    }

    pub(crate) fn disruptive(mut self, why: Option<String>) -> Self {
        self.needs.extend(why.map(|why| (Need::Disruptive, why)));
        self
    }

    pub(crate) fn window(mut self, offset: Option<Size>, size: Option<Size>) -> Self {
        self.window = Window { offset, size };
        self
    }

    pub(crate) fn trusting(mut self) -> Self {
        self.trusts_operands = true;
        self
    }

    pub(crate) fn effect(mut self, effect: Effect) -> Self {
        self.effect = Some(effect);
        self
    }
}
