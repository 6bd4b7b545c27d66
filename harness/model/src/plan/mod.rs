//! A scenario fitted to a machine: names become slots, agents and memories become indices, and
//! `each` is unrolled. The plan also shows what the scenario needs, and so whether to skip it.

mod demand;
mod survey;

use std::collections::HashMap;
use std::time::Duration;

use hsa_stress_scenario::op::{Each, Of};
use hsa_stress_scenario::{
    AgentKind, AgentRef, MemoryRef, Name, Op, Scale, Size, Sizes, Status, Step, Via,
};

use crate::machine::{AgentId, Machine, MemoryId, Place, Unmet};

pub use self::demand::{Demand, unmet};

/// The number that stands for a group's name.
pub type GroupId = usize;

/// A step, resolved.
#[derive(Debug)]
pub struct Planned<'s> {
    /// The step as written.
    pub step: &'s Step,
    /// What it takes from the steps around it, with its own keys applied.
    pub context: Context<'s>,
    /// The group of [`Op::makes`].
    pub makes: GroupId,
    /// The groups of [`Op::uses`].
    pub uses: [GroupId; 2],
    /// Whether any of those references has an index, which its group must be large enough for.
    pub indexed: bool,
    /// The agents of [`Op::agents`].
    pub agents: Vec<AgentId>,
    /// Where it allocates. For a reservation, the pool that sizes are measured in; for a lock,
    /// the pool locked to.
    pub place: Option<Place>,
    /// The size of every object that it makes, if that is one number known beforehand.
    pub fixed_bytes: Option<u64>,
    /// The steps inside it; for `each`, those of all its rounds.
    pub body: Vec<Planned<'s>>,
}

/// What a step takes from the steps around it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Context<'s> {
    /// The step's place in [`walk`](hsa_stress_scenario::walk) order. A generated step has that of
    /// the step that generated it.
    pub index: u32,
    /// Its line, likewise.
    pub line: u32,
    /// The statuses allowed. None means success only.
    pub expect: Option<&'s [Status]>,
    /// The limit on each call.
    pub max_latency: Option<Duration>,
    /// The agent that `each` has reached.
    this: Option<AgentId>,
    /// The region or pool that `each` has reached.
    here: Option<(Via, MemoryId)>,
}

impl Context<'_> {
    /// The context of calls that give back what the step on `line` made.
    pub fn tidying(line: u32) -> Self {
        Self {
            index: u32::MAX,
            line,
            ..Self::default()
        }
    }

    /// Whether the calls are those of a step in the file.
    pub fn is_written(&self) -> bool {
        self.index != u32::MAX
    }

    /// The same, with other statuses allowed.
    pub fn expecting(self, allowed: &[Status]) -> Context<'_> {
        let Self {
            index,
            line,
            max_latency,
            this,
            here,
            ..
        } = self;
        Context {
            index,
            line,
            expect: Some(allowed),
            max_latency,
            this,
            here,
        }
    }

    /// Whether success is among the statuses allowed.
    pub fn may_succeed(&self) -> bool {
        self.expect
            .is_none_or(|list| list.contains(&Status::SUCCESS))
    }
}

/// Resolves steps, and keeps the numbers of the names that it has met.
#[derive(Debug)]
pub struct Planner<'m> {
    machine: &'m Machine,
    groups: HashMap<Name, GroupId>,
}

impl<'m> Planner<'m> {
    /// A planner that has met no name.
    pub fn new(machine: &'m Machine) -> Self {
        Self {
            machine,
            groups: HashMap::new(),
        }
    }

    /// How many names it has met.
    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// Resolves a scenario's steps.
    pub fn plan<'s>(&mut self, steps: &'s [Step]) -> Result<Vec<Planned<'s>>, Unmet> {
        self.list(steps, Context::default())
    }

    fn list<'s>(
        &mut self,
        steps: &'s [Step],
        mut context: Context<'s>,
    ) -> Result<Vec<Planned<'s>>, Unmet> {
        let mut planned = Vec::with_capacity(steps.len());
        for step in steps {
            planned.push(self.step(step, context)?);
            context.index += hsa_stress_scenario::walk(std::slice::from_ref(step)).count() as u32;
        }
        Ok(planned)
    }

    /// Resolves one step, within the context of the step that holds or generated it.
    pub fn step<'s>(
        &mut self,
        step: &'s Step,
        mut context: Context<'s>,
    ) -> Result<Planned<'s>, Unmet> {
        let op = &step.op;
        context.line = if step.at.line == 0 {
            context.line
        } else {
            step.at.line
        };
        context.expect = step.expect.as_deref().or(context.expect);
        context.max_latency = step.max_latency.map(|time| time.0).or(context.max_latency);
        let agents = op
            .agents()
            .into_iter()
            .map(|agent| self.agent(agent, context));
        let agents = agents.collect::<Result<Vec<_>, _>>()?;
        let named = agents.first().copied();
        let (place, sizes) = match op {
            Op::Alloc(keys) => (
                Some(self.place(named, keys.via, keys.memory, context)?),
                Some(&keys.size),
            ),
            Op::Create(keys) => (
                Some(self.place(named, Some(Via::Pool), keys.memory, context)?),
                Some(&keys.size),
            ),
            Op::Random(keys) => (
                Some(self.place(named, keys.via, keys.memory, context)?),
                None,
            ),
            Op::Reserve(keys) => (
                Some(self.place(None, None, None, Context::default())?),
                Some(&keys.size),
            ),
            Op::Lock(keys) if keys.memory.is_some() => {
                let cpu = self.machine.agent(AgentKind::Cpu, 0)?;
                (Some(self.machine.place(cpu, Via::Pool, keys.memory)?), None)
            }
            _ => (None, None),
        };
        let fixed_bytes = match (place, sizes) {
            (Some(place), Some(Sizes::One(size))) if !size.follows_free_memory() => {
                Some(self.machine.bytes(*size, place.memory, 0))
            }
            _ => None,
        };
        let inner = Context {
            index: context.index + 1,
            ..context
        };
        let body = match op {
            Op::Each(keys) => self.unroll(keys, inner)?,
            _ => self.list(op.body(), inner)?,
        };
        let makes = op.makes().map_or(0, |name| self.group(name));
        let uses = op
            .uses()
            .map(|used| used.map_or(0, |used| self.group(&used.name)));
        let indexed = op
            .uses()
            .iter()
            .flatten()
            .any(|used| used.part.least_len() > 0);
        Ok(Planned {
            step,
            context,
            makes,
            uses,
            indexed,
            agents,
            place,
            fixed_bytes,
            body,
        })
    }

    fn group(&mut self, name: &Name) -> GroupId {
        let next = self.groups.len();
        self.groups
            .get(name)
            .copied()
            .unwrap_or_else(|| *self.groups.entry(name.clone()).or_insert(next))
    }

    fn agent(&self, agent: AgentRef, context: Context) -> Result<AgentId, Unmet> {
        match (agent, context.this) {
            (AgentRef::Nth(kind, index), _) => self.machine.agent(kind, index),
            (AgentRef::This, this) => this.ok_or_else(|| Unmet("an `each` around `this`".into())),
        }
    }

    fn place(
        &self,
        named: Option<AgentId>,
        via: Option<Via>,
        memory: Option<MemoryRef>,
        context: Context,
    ) -> Result<Place, Unmet> {
        let agent = match (via, named.or(context.this)) {
            (Some(Via::System), _) => {
                return self.machine.place(
                    self.machine.agent(AgentKind::Cpu, 0)?,
                    Via::System,
                    None,
                );
            }
            (_, Some(agent)) => agent,
            (_, None) => self.machine.agent(AgentKind::Gpu, 0)?,
        };
        match context.here {
            Some((here, memory_here)) if memory.is_none() && Some(agent) == context.this => {
                Ok(Place {
                    agent,
                    via: via.unwrap_or(here),
                    memory: memory_here,
                })
            }
            _ => self.machine.place(agent, via.unwrap_or_default(), memory),
        }
    }

    fn unroll<'s>(
        &mut self,
        keys: &'s Each,
        context: Context<'s>,
    ) -> Result<Vec<Planned<'s>>, Unmet> {
        let machine = self.machine;
        let kinds = AgentKind::ALL
            .iter()
            .filter(|&&kind| keys.on.is_none_or(|on| on == kind));
        let mut body = Vec::new();
        for agent in kinds.flat_map(|&kind| machine.agents_of(kind)) {
            let own = |via| {
                let usable = move |&&id: &&MemoryId| {
                    machine.memories[id].owner == agent && machine.memories[id].allocatable
                };
                machine
                    .listed(agent, via)
                    .iter()
                    .filter(usable)
                    .map(move |&id| Some((via, id)))
            };
            let rounds: Vec<_> = match keys.of {
                // A CPU node may have no memory of its own.
                Of::Agent => own(Via::Pool).take(1).map(|_| None).collect(),
                Of::Pool => own(Via::Pool).collect(),
                Of::Region => own(Via::Region).collect(),
            };
            for here in rounds {
                body.extend(self.list(
                    &keys.steps,
                    Context {
                        this: Some(agent),
                        here,
                        ..context
                    },
                )?);
            }
            if body.iter().map(Planned::len).sum::<usize>() > MOST_UNROLLED {
                return Err(Unmet(format!(
                    "`each` to unroll to at most {MOST_UNROLLED} steps"
                )));
            }
        }
        if body.is_empty() {
            return Err(Unmet(format!("at least one {} for `each`", keys.of)));
        }
        Ok(body)
    }
}

/// Where nested `each` steps stop being unrolled.
const MOST_UNROLLED: usize = 1 << 20;

impl<'s> Planned<'s> {
    /// How many steps this is, with those inside it.
    fn len(&self) -> usize {
        1 + self.body.iter().map(Self::len).sum::<usize>()
    }

    /// The group of [`Op::changes`].
    pub fn changes(&self) -> GroupId {
        self.uses[usize::from(matches!(self.step.op, Op::Copy(_)))]
    }

    /// Calls `visit` on this step and on every step inside it.
    pub fn visit<'p>(&'p self, visit: &mut impl FnMut(&'p Self)) {
        visit(self);
        self.body.iter().for_each(|inner| inner.visit(visit));
    }
}

impl Machine {
    /// A size in bytes, for a memory with `free_bytes` free. Past 64 bits it is the largest
    /// size, and below zero it is 0.
    pub fn bytes(&self, size: Size, memory: MemoryId, free_bytes: u64) -> u64 {
        let memory = &self.memories[memory];
        let scale = Scale {
            granule_bytes: memory.granule_bytes,
            pool_bytes: memory.size_bytes,
            free_bytes,
            max_bytes: memory.max_bytes,
            ram_bytes: self.ram_bytes,
        };
        size.resolve(&scale)
            .unwrap_or(if size.adjust_bytes < 0 { 0 } else { u64::MAX })
    }
}
