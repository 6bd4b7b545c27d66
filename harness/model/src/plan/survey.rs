//! Follows a plan's groups through its steps, to add up what it will hold and use.

use std::collections::{BTreeMap, HashMap};

use hsa_stress_scenario::op::{Action, How};
use hsa_stress_scenario::{AgentKind, ExportFlag, Need, Op, Part, Scenario, Sizes, Via};

use super::{Demand, GroupId, Planned};
use crate::machine::{AgentId, Machine, Place};

/// More threads than this disturb a machine's other users.
const POLITE_THREADS: u32 = 64;
/// From this size, ROCr copies within one GPU by a kernel.
const KERNEL_COPY_BYTES: u64 = 1 << 20;

/// What is known of a group.
#[derive(Clone, Copy)]
struct Held {
    place: Place,
    /// Whether it holds vmem handles, or what was made from them.
    vmem: bool,
    /// Whether a GPU has it mapped.
    on_gpu: bool,
    largest_bytes: u64,
    total_bytes: u64,
    objects: u64,
}

struct Survey<'m> {
    machine: &'m Machine,
    demand: Demand,
    groups: HashMap<GroupId, Held>,
    held_bytes: BTreeMap<Option<AgentId>, u64>,
}

impl Demand {
    /// Reads the demand off a scenario's plan.
    pub fn of(scenario: &Scenario, plan: &[Planned], machine: &Machine) -> Self {
        let needs = scenario
            .requires
            .iter()
            .map(|&need| (need, String::new()))
            .collect();
        let demand = Self {
            needs,
            ..Self::default()
        };
        let mut survey = Survey {
            machine,
            demand,
            groups: HashMap::new(),
            held_bytes: BTreeMap::new(),
        };
        plan.iter().for_each(|step| survey.step(step));
        if scenario.allow_undefined == Some(true) {
            survey.need(Need::Disruptive, "it makes undefined calls");
        }
        survey.demand
    }
}

impl Survey<'_> {
    fn need(&mut self, need: Need, why: &str) {
        self.demand
            .needs
            .entry(need)
            .or_insert_with(|| why.to_owned());
    }

    /// Whose memory a place draws on.
    fn purse(&self, place: Place) -> Option<AgentId> {
        let owner = self.machine.memories[place.memory].owner;
        (!self.machine.agents[owner].uses_host_ram).then_some(owner)
    }

    fn hold(&mut self, purse: Option<AgentId>, more_bytes: u64) {
        let held = self.held_bytes.entry(purse).or_default();
        *held = held.saturating_add(more_bytes);
        let peak = self.demand.peak_bytes.entry(purse).or_default();
        *peak = (*peak).max(*held);
    }

    fn release(&mut self, purse: Option<AgentId>, less_bytes: u64) {
        self.held_bytes
            .entry(purse)
            .and_modify(|held| *held = held.saturating_sub(less_bytes));
    }

    /// The largest and the mean size of a step's objects, rounded up to a granule.
    fn measure(&self, sizes: &Sizes, place: Place) -> (u64, u64) {
        let free = match self.purse(place) {
            Some(gpu) => self.machine.agents[gpu].free_bytes.unwrap_or(0),
            None => self.machine.host_budget_bytes,
        };
        let free = free.saturating_sub(
            self.held_bytes
                .get(&self.purse(place))
                .copied()
                .unwrap_or(0),
        );
        let granule = self.machine.memories[place.memory].granule_bytes.max(1);
        let round = |size| {
            self.machine
                .bytes(size, place.memory, free)
                .div_ceil(granule)
                .saturating_mul(granule)
        };
        let all: Vec<u64> = sizes.written().into_iter().map(round).collect();
        let sum = all
            .iter()
            .fold(0_u64, |sum, &size| sum.saturating_add(size));
        (
            all.iter().copied().max().unwrap_or(0),
            sum / all.len() as u64,
        )
    }

    fn step(&mut self, planned: &Planned) {
        let machine = self.machine;
        let owner = planned
            .place
            .map(|place| machine.memories[place.memory].owner);
        let named = planned.agents.iter().copied().chain(owner);
        self.demand
            .gpus
            .extend(named.filter(|&agent| machine.agents[agent].is_gpu()));
        self.features(planned);
        let used = self.groups.get(&planned.uses[0]).copied();
        match (&planned.step.op, planned.place) {
            (op @ (Op::Alloc(keys) | Op::Create(keys)), Some(place)) => {
                let vmem = matches!(op, Op::Create(_));
                let (largest_bytes, mean) = self.measure(&keys.size, place);
                // A step that may be refused is left to the budget when it runs.
                let certain = planned
                    .context
                    .expect
                    .is_none_or(|list| list == [hsa_stress_scenario::Status::SUCCESS]);
                let objects = keys.objects().unwrap_or(0);
                let total_bytes = if certain {
                    mean.saturating_mul(objects)
                } else {
                    0
                };
                let on_gpu = machine.owner(place.memory).is_gpu() || place.via == Via::Region;
                let fresh = Held {
                    place,
                    vmem,
                    on_gpu,
                    largest_bytes,
                    total_bytes,
                    objects,
                };
                self.hold(self.purse(place), total_bytes);
                let old = self
                    .groups
                    .get(&planned.makes)
                    .filter(|old| old.place == place);
                let (more, others) = old.map_or((0, 0), |old| (old.total_bytes, old.objects));
                let (total_bytes, objects) = (
                    total_bytes.saturating_add(more),
                    objects.saturating_add(others),
                );
                self.groups.insert(
                    planned.makes,
                    Held {
                        total_bytes,
                        objects,
                        ..fresh
                    },
                );
                if !vmem && place.via != Via::System {
                    self.demand.memories.insert(place.memory);
                }
            }
            (Op::Random(keys), Some(place)) => {
                let most = self
                    .measure(&keys.size, place)
                    .1
                    .saturating_mul(keys.live.unwrap_or(64).into());
                self.hold(self.purse(place), most);
                self.release(self.purse(place), most);
                self.demand.memories.insert(place.memory);
            }
            (Op::Free(keys) | Op::Release(keys), _) if let Some(held) = used => {
                let objects = match keys.name.part {
                    Part::All => held.objects,
                    part => part
                        .indices(held.objects.min(u32::MAX.into()) as usize)
                        .len() as u64,
                };
                let share = (held.total_bytes / held.objects.max(1)).saturating_mul(objects);
                self.release(self.purse(held.place), share);
                let (total_bytes, objects) = (
                    held.total_bytes.saturating_sub(share),
                    held.objects - objects,
                );
                self.groups.insert(
                    planned.uses[0],
                    Held {
                        total_bytes,
                        objects,
                        ..held
                    },
                );
            }
            (Op::Map(_) | Op::Retain(_) | Op::Export(_) | Op::Import(_) | Op::IpcAttach(_), _) => {
                let view = used.map(|held| Held {
                    total_bytes: 0,
                    objects: 0,
                    ..held
                });
                self.groups.extend(view.map(|view| (planned.makes, view)));
            }
            (Op::Lock(_) | Op::AllowAccess(_), _) => {
                self.groups
                    .entry(planned.uses[0])
                    .and_modify(|held| held.on_gpu = true);
            }
            (Op::Reinit(_), _) => {
                self.held_bytes.clear();
                self.groups.clear();
            }
            (Op::Repeat(keys), _) => self.many(&planned.body, keys.times.unwrap_or(1), false),
            (Op::Parallel(keys), _) => self.many(&planned.body, keys.threads.into(), true),
            _ => planned.body.iter().for_each(|inner| self.step(inner)),
        }
    }

    /// Follows a body once, and scales what it kept; for threads, also what it held meanwhile.
    fn many(&mut self, body: &[Planned], times: u64, at_once: bool) {
        let (before, groups) = (self.held_bytes.clone(), self.groups.clone());
        let peaks = std::mem::replace(&mut self.demand.peak_bytes, before.clone());
        body.iter().for_each(|inner| self.step(inner));
        let scaled = |start: u64, now: u64| now.saturating_sub(start).saturating_mul(times - 1);
        for (purse, peak) in &mut self.demand.peak_bytes {
            let start = before.get(purse).copied().unwrap_or(0);
            let held = self.held_bytes.entry(*purse).or_default();
            let more = scaled(start, if at_once { *peak } else { *held });
            *peak = peak.saturating_add(more);
            *held = held.saturating_add(scaled(start, *held));
        }
        for (purse, earlier) in peaks {
            let peak = self.demand.peak_bytes.entry(purse).or_default();
            *peak = earlier.max(*peak);
        }
        for (id, held) in &mut self.groups {
            let (start, objects) = groups
                .get(id)
                .map_or((0, 0), |old| (old.total_bytes, old.objects));
            held.total_bytes = held
                .total_bytes
                .saturating_add(scaled(start, held.total_bytes));
            held.objects = held.objects.saturating_add(scaled(objects, held.objects));
        }
    }

    fn features(&mut self, planned: &Planned) {
        let machine = self.machine;
        let [first, second] = planned.uses.map(|group| self.groups.get(&group).copied());
        let in_vram = |held: &Held| machine.owner(held.place.memory).is_gpu();
        match &planned.step.op {
            Op::Alloc(keys) | Op::Create(keys) if keys.until.is_some() => {
                self.need(Need::Disruptive, "it allocates until refused");
            }
            Op::Reserve(keys) => {
                if keys.align.is_some() {
                    self.need(Need::AlignedReserve, "");
                }
                if !keys.is_registered() {
                    self.need(Need::UnregisteredReserve, "");
                }
            }
            Op::Export(keys) if keys.flags.is_some() => {
                self.need(Need::DmabufFlags, "");
                if ExportFlag::bits(&keys.flags) & ExportFlag::PCIE.0 != 0
                    && planned.context.expect.is_none()
                {
                    self.reach(
                        first,
                        &Vec::from_iter(machine.agents_of(AgentKind::Cpu).take(1)),
                    );
                }
            }
            Op::Export(_) if first.is_some_and(|held| !held.vmem) => self.need(Need::Dmabuf, ""),
            Op::SvmSet(_) | Op::Prefetch(_) => self.need(Need::Svm, ""),
            Op::IpcAttach(_) => self.need(Need::Ipc, ""),
            Op::Inject(_) => self.need(Need::FaultInjection, ""),
            Op::Fault(_) => self.need(Need::Disruptive, "it makes a GPU fault"),
            Op::Parallel(keys) => {
                self.demand.threads = self.demand.threads.max(keys.threads);
                if keys.threads > POLITE_THREADS {
                    self.need(
                        Need::Disruptive,
                        &format!("it runs {} threads", keys.threads),
                    );
                }
            }
            Op::Fill(_)
                if first.is_some_and(|held| held.on_gpu) && planned.context.may_succeed() =>
            {
                self.need(
                    Need::KernelDispatch,
                    "ROCr fills memory that a GPU has mapped by a kernel",
                );
            }
            Op::Copy(keys) if let (Some(from), Some(to)) = (first, second) => {
                let limit = keys
                    .size
                    .map_or(u64::MAX, |size| machine.bytes(size, to.place.memory, 0));
                let large =
                    from.largest_bytes.min(to.largest_bytes).min(limit) >= KERNEL_COPY_BYTES;
                let owners = [from, to].map(|held| machine.memories[held.place.memory].owner);
                if keys.how == Some(How::Sync) && (in_vram(&from) || in_vram(&to)) {
                    self.need(
                        Need::KernelDispatch,
                        "ROCr makes a synchronous copy of VRAM by a kernel",
                    );
                } else if in_vram(&from) && owners[0] == owners[1] && large {
                    self.need(
                        Need::KernelDispatch,
                        "ROCr copies 1 MiB or more within a GPU by a kernel",
                    );
                }
            }
            Op::Write(_) | Op::Verify(_) | Op::AllowAccess(_) => self.reach(first, &planned.agents),
            Op::SetAccess(keys) => {
                let granted = planned.agents.iter().zip(keys.access.values());
                let granted =
                    granted.filter(|(_, permission)| permission.reads() || permission.writes());
                self.reach(first, &granted.map(|(&agent, _)| agent).collect::<Vec<_>>());
            }
            Op::Misuse(keys) if let Some(need) = keys.case.need() => self.need(need, ""),
            _ => {}
        }
        let mixes = |action| match &planned.step.op {
            Op::Random(keys) => keys
                .mix
                .as_ref()
                .and_then(|mix| mix.get(&action))
                .is_some_and(|&w| w > 0),
            _ => false,
        };
        if matches!(planned.step.op, Op::Create(_) | Op::Reserve(_)) || mixes(Action::Vmem) {
            self.need(Need::Vmem, "");
        }
        let by_default = matches!(
            planned.step.op,
            Op::Lock(_) | Op::Prefetch(_) | Op::Fault(_)
        );
        if (by_default && planned.agents.is_empty())
            || [Action::Vmem, Action::Lock, Action::Share]
                .into_iter()
                .any(mixes)
        {
            self.demand
                .gpus
                .extend(machine.agents_of(AgentKind::Gpu).take(1));
        }
    }

    fn reach(&mut self, held: Option<Held>, agents: &[AgentId]) {
        let Some(memory) = held.map(|held| held.place.memory) else {
            return;
        };
        let never = agents
            .iter()
            .find(|&&agent| !self.machine.can_reach(agent, memory));
        self.demand.out_of_reach = self
            .demand
            .out_of_reach
            .or(never.map(|&agent| (agent, memory)));
    }
}
