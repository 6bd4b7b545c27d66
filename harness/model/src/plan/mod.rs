//! A scenario fitted to a machine: names become numbers, agents and memories become indices, and
//! `each` is unrolled. The plan also shows what the scenario needs, and so whether to skip it.

mod demand;
mod kernels;
mod survey;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use hsa_stress_scenario::op::{Each, Of};
use hsa_stress_scenario::{
    AgentKind, AgentRef, Expect, Name, Op, Operand, Part, Placement, Role, Scale, Size, Sizes,
    Status, Step, Via, Window,
};

use crate::machine::{AgentId, Machine, MemoryId, Place, Unmet};

pub use self::demand::{Demand, unmet};
pub use self::kernels::KERNEL_COPY_BYTES;

/// The number that stands for a group's name.
pub type GroupId = usize;

/// Part of a group.
#[derive(Debug, Clone, Copy, Default)]
pub struct Selection {
    pub group: GroupId,
    pub part: Part,
}

/// A step, resolved.
#[derive(Debug)]
pub struct Planned<'s> {
    /// The step as written.
    pub step: &'s Step,
    /// Its number in the plan. Unlike its context's index, each round of an `each` has its own.
    pub ordinal: u32,
    /// What it takes from the steps around it, with its own keys applied.
    pub context: Context<'s>,
    /// The group that it adds objects to, if it does.
    pub makes: GroupId,
    /// Its operands, as far as it has any.
    pub operands: [Selection; 2],
    /// Whether any of those has an index, which its group must be large enough for.
    pub indexed: bool,
    /// Whether an earlier step may or may not have made or destroyed any of those.
    pub(crate) has_unsure_operand: bool,
    /// The part of each object that it passes.
    pub(crate) window: Window,
    /// Whether memory is due back after it.
    pub releases: bool,
    /// The agents that it names.
    pub agents: Vec<AgentId>,
    /// Where it allocates. For a reservation, the pool that sizes are measured in; for a lock,
    /// the pool locked to.
    pub place: Option<Place>,
    /// The GPU that owns that memory, and the alignment that the memory promises.
    pub gpu: Option<AgentId>,
    pub alignment_bytes: u64,
    /// How many objects it makes, if that is known, and with which flags.
    pub count: Option<u64>,
    pub flags: u32,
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
    /// Whether that is `"any"`.
    pub(crate) expects_any: bool,
    /// The limit on each call.
    pub max_latency: Option<Duration>,
    /// Set if a call is made only because the one before it made this address or handle.
    pub only_after: Option<u64>,
    /// A rule of the headers that the call breaks, and that not every release enforces. So the call is
    /// made, and only a refusal shows the author's mistake.
    pub(crate) broken_rule: Option<&'static str>,
    /// The agent that `each` has reached.
    this: Option<AgentId>,
    /// The region or pool that `each` has reached.
    here: Option<(Via, MemoryId)>,
}

impl<'s> Context<'s> {
    /// The least that a call may take if its step sets no limit.
    pub const DEFAULT_LATENCY: Duration = Duration::from_secs(1);

    /// The context of calls that give back what the step on `line` made.
    pub fn teardown(line: u32) -> Self {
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
    pub fn expecting(self, allowed: &'s [Status]) -> Self {
        Context {
            expect: Some(allowed),
            ..self
        }
    }

    /// The same, for a call that may break a rule.
    pub(crate) fn breaking(self, broken_rule: Option<&'static str>) -> Self {
        Context {
            broken_rule,
            ..self
        }
    }

    /// Whether success is the only status allowed.
    pub fn must_succeed(&self) -> bool {
        self.expect.is_none_or(|list| list == [Status::SUCCESS])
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
    /// The groups that a step which may fail has made or destroyed.
    unsure: HashSet<GroupId>,
    planned: u32,
}

impl<'m> Planner<'m> {
    /// A planner that has met no name.
    pub fn new(machine: &'m Machine) -> Self {
        Self {
            machine,
            groups: HashMap::new(),
            unsure: HashSet::new(),
            planned: 0,
        }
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
        let row = step.op.row();
        if step.at.line != 0 {
            context.line = step.at.line;
        }
        if let Some(expect) = &step.expect {
            (context.expect, context.expects_any) = (Some(&**expect), *expect == Expect::Any);
        }
        context.max_latency = step.max_latency.map(|time| time.0).or(context.max_latency);
        let agents = row.agents.iter().map(|&agent| self.agent(agent, context));
        let agents = agents.collect::<Result<Vec<_>, _>>()?;
        let place = |placement| self.place(placement, agents.first().copied(), context);
        let place = row.placement.map(place).transpose()?;
        let fixed_bytes = match (place, row.sizes) {
            (Some(place), Some(Sizes::One(size))) if !size.is_relative() => {
                Some(self.machine.bytes(*size, place.memory, 0))
            }
            _ => None,
        };
        context.broken_rule = place.and_then(|place| self.broken_rule(&step.op, place.memory));
        let inner = Context {
            index: context.index + 1,
            ..context
        };
        let body = match &step.op {
            Op::Each(keys) => self.unroll(keys, inner)?,
            op => self.list(op.body(), inner)?,
        };
        let makes = row.result.map_or(0, |(name, _)| self.group(name));
        let mut select = |Operand { objects, .. }| Selection {
            group: self.group(&objects.name),
            part: objects.part,
        };
        let operands = row
            .operands
            .map(|operand| operand.map(&mut select).unwrap_or_default());
        let used = operands
            .iter()
            .zip(row.operands)
            .filter(|pair| pair.1.is_some());
        let has_unsure_operand = used
            .into_iter()
            .any(|(it, _)| self.unsure.contains(&it.group));
        if context.may_succeed() && !context.must_succeed() {
            self.unsure.extend(row.result.map(|_| makes));
            self.unsure
                .extend(step.op.destroys().then_some(operands[0].group));
        }
        self.planned = self.planned.wrapping_add(1);
        Ok(Planned {
            step,
            ordinal: self.planned,
            context,
            makes,
            operands,
            indexed: operands.iter().any(|used| used.part.least_len() > 0),
            has_unsure_operand,
            window: row.window,
            releases: row.releases,
            agents,
            place,
            gpu: place.and_then(|it| self.machine.gpu_of(it.memory)),
            alignment_bytes: place.map_or(0, |it| self.machine.memories[it.memory].alignment_bytes),
            count: row.result.and_then(|(_, made)| made.count()),
            flags: match &step.op {
                Op::Alloc(keys) => keys.flag_bits(),
                _ => 0,
            },
            fixed_bytes,
            body,
        })
    }

    /// Why an operation cannot take its objects from a memory, if it cannot.
    fn broken_rule(&self, op: &Op, memory: MemoryId) -> Option<&'static str> {
        match op {
            Op::Alloc(_) | Op::Create(_) if !self.machine.memories[memory].allocatable => {
                Some("that memory cannot be allocated from")
            }
            Op::Create(_) if self.machine.gpu_of(memory).is_none() => {
                Some("this runtime makes handles only of a GPU's memory")
            }
            _ => None,
        }
    }

    fn group(&mut self, name: &Name) -> GroupId {
        if !self.groups.contains_key(name) {
            self.groups.insert(name.clone(), self.groups.len());
        }
        self.groups[name]
    }

    fn agent(&self, agent: AgentRef, context: Context) -> Result<AgentId, Unmet> {
        match (agent, context.this) {
            (AgentRef::Nth(kind, index), _) => self.machine.agent(kind, index),
            (AgentRef::This, this) => this.ok_or_else(|| Unmet("an `each` around `this`".into())),
        }
    }

    fn place(
        &self,
        placement: Placement,
        named: Option<AgentId>,
        context: Context,
    ) -> Result<Place, Unmet> {
        let of_cpu = |via, memory| {
            self.machine
                .place(self.machine.agent(AgentKind::Cpu, 0)?, via, memory)
        };
        let (via, memory) = match placement {
            Placement::GpuPool => return self.machine.usual_pool(AgentKind::Gpu),
            Placement::CpuPool(memory) => return of_cpu(Via::Pool, Some(memory)),
            Placement::Keys(Some(Via::System), _) => return of_cpu(Via::System, None),
            Placement::Keys(via, memory) => (via, memory),
        };
        let agent = match named.or(context.this) {
            Some(agent) => agent,
            None => self.machine.agent(AgentKind::Gpu, 0)?,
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
            let usable = |id: &&MemoryId| {
                machine.memories[**id].owner == agent && machine.memories[**id].allocatable
            };
            let own = |via| {
                let listed = machine.listed(agent, via).iter();
                listed.filter(usable).map(move |&id| Some((via, id)))
            };
            let rounds: Vec<_> = match keys.of {
                // A CPU node may have no memory of its own.
                Of::Agent => own(Via::Pool).take(1).map(|_| None).collect(),
                Of::Pool => own(Via::Pool).collect(),
                Of::Region => own(Via::Region).collect(),
            };
            for here in rounds {
                let this = Some(agent);
                body.extend(self.list(
                    &keys.steps,
                    Context {
                        this,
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

    /// Where it allocates, for a step whose row has a placement.
    #[inline]
    pub(crate) fn place(&self) -> Place {
        self.place.expect("the row has a placement")
    }

    /// The groups that it acts on, each with what it does to that.
    pub fn used_groups(&self) -> impl Iterator<Item = (GroupId, Role)> + use<> {
        let roles = self
            .step
            .op
            .row()
            .operands
            .map(|operand| Some(operand?.role));
        let all = self.operands.into_iter().zip(roles);
        all.filter_map(|(used, role)| Some((used.group, role?)))
    }

    /// The group that it adds to, if it does.
    pub fn made_group(&self) -> Option<GroupId> {
        self.step.op.makes().map(|_| self.makes)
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
