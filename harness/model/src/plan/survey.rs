//! Follows a plan's groups through its steps, to add up what it will hold and use.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use hsa_stress_scenario::op::How;
use hsa_stress_scenario::{
    AgentKind, Effect, ExportFlag, Kind, Made, Need, Op, Part, Row, Scenario, Sizes, Tuning, Via,
};

use super::kernels::copy_kernel;
use super::{Demand, GroupId, Planned};
use crate::machine::{AgentId, Machine, MemoryId, Place};

/// What is known of a group.
#[derive(Clone, Copy)]
struct Held {
    kind: Kind,
    place: Place,
    /// Whether a GPU has had it mapped. A freed fragment stays so, in its cached block.
    on_gpu: bool,
    /// Whether its members lie in other places too.
    is_spread: bool,
    largest_bytes: u64,
    total_bytes: u64,
    objects: u64,
}

impl Held {
    /// The same members, in a group that may still have `earlier` ones.
    fn beside(self, earlier: Option<&Self>) -> Self {
        earlier.map_or(self, |earlier| Self {
            on_gpu: self.on_gpu || earlier.on_gpu,
            is_spread: self.is_spread || earlier.is_spread || earlier.place != self.place,
            largest_bytes: self.largest_bytes.max(earlier.largest_bytes),
            ..self
        })
    }

    fn is_filled_by_gpu(&self) -> bool {
        use Kind::{Block, Handle, Mapping, Pages, View};
        // ROCr takes the value of a vmem handle for an address.
        self.on_gpu && matches!(self.kind, Block | Pages | View | Mapping | Handle)
    }
}

/// Which GPU takes one end of a copy.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum End {
    /// The one that owns the memory, or none for the host's.
    Owner(Option<AgentId>),
    /// Only the run will tell: the group is spread, or any GPU may have been given access to it.
    AnyGpu,
}

struct Survey<'m> {
    machine: &'m Machine,
    demand: Demand,
    groups: HashMap<GroupId, Held>,
    /// As in [`Demand::peak_bytes`].
    held_bytes: BTreeMap<Option<AgentId>, u64>,
    routes: BTreeSet<[End; 2]>,
}

impl Demand {
    /// Reads the demand off a scenario's plan.
    pub fn of(scenario: &Scenario, plan: &[Planned], machine: &Machine) -> Self {
        let mut survey = Survey {
            machine,
            demand: Self::default(),
            groups: HashMap::new(),
            held_bytes: BTreeMap::new(),
            routes: BTreeSet::new(),
        };
        scenario
            .requires
            .iter()
            .for_each(|&need| survey.need(need, ""));
        plan.iter().for_each(|step| survey.step(step));
        let Self { gpus, copies, .. } = &mut survey.demand;
        for route in &survey.routes {
            let [from, to] = route.map(|end| match end {
                End::Owner(owner) => vec![owner],
                End::AnyGpu => Vec::from_iter(gpus.iter().copied().map(Some)),
            });
            copies.extend(from.iter().flat_map(|&a| to.iter().map(move |&b| [a, b])));
        }
        if scenario.allows_undefined() {
            survey.need(Need::Disruptive, "it makes undefined calls");
        }
        if scenario.turns_off(Tuning::EnableSdma) || scenario.turns_off(Tuning::ForceSdmaSize) {
            survey.need(Need::KernelDispatch, "its `env` has ROCr copy by kernels");
        }
        survey.demand
    }
}

impl Survey<'_> {
    fn need(&mut self, need: Need, why: &str) {
        self.demand.needs.entry(need).or_insert_with(|| why.into());
    }

    fn held(&mut self, memory: MemoryId) -> &mut u64 {
        self.held_bytes
            .entry(self.machine.vram_of(memory))
            .or_default()
    }

    /// Counts `more_bytes` on top of what is held towards the peak, and returns the sum.
    fn reach_peak(&mut self, memory: MemoryId, more_bytes: u64) -> u64 {
        let sum = self.held(memory).saturating_add(more_bytes);
        let peak = self.demand.peak_bytes.entry(self.machine.vram_of(memory));
        let peak = peak.or_default();
        *peak = sum.max(*peak);
        sum
    }

    /// The largest and the mean size of a step's objects, rounded up to a granule.
    fn measure(&mut self, sizes: &Sizes, memory: MemoryId) -> (u64, u64) {
        let free = match self.machine.vram_of(memory) {
            Some(gpu) => self.machine.agents[gpu].free_bytes.unwrap_or(0),
            None => self.machine.host_budget_bytes,
        };
        let free = free.saturating_sub(*self.held(memory));
        let granule = self.machine.memories[memory].granule_bytes.max(1);
        let all = sizes.written().into_iter().map(|size| {
            let bytes = self.machine.bytes(size, memory, free);
            bytes.div_ceil(granule).saturating_mul(granule)
        });
        let (count, sum) = (all.len() as u64, all.clone().fold(0, u64::saturating_add));
        (all.max().unwrap_or(0), sum / count)
    }

    fn step(&mut self, planned: &Planned) {
        let (row, used) = (planned.step.op.row(), planned.operands[0]);
        let operands = [0, 1].map(|which| {
            row.operands[which]?;
            self.groups.get(&planned.operands[which].group).copied()
        });
        self.features(planned, &row, operands);
        if let Some((_, made)) = row.result
            && let Some(kind) = made.kind(operands[0].map(|held| held.kind))
        {
            kind.need().inspect(|&need| self.need(need, ""));
            match (made, planned.place.zip(row.sizes), operands[0]) {
                (Made::New(Kind::Reservation, _), ..) => {}
                (Made::New(_, count), Some((place, sizes)), _) => {
                    self.allocate(planned, kind, place, sizes, count.unwrap_or(0))
                }
                (_, _, source) => {
                    let view = source.map(|held| Held {
                        kind,
                        on_gpu: held.on_gpu || matches!(kind, Kind::View | Kind::Mapping),
                        total_bytes: 0,
                        objects: 0,
                        ..held
                    });
                    let view = view.map(|view| view.beside(self.groups.get(&planned.makes)));
                    self.groups.extend(view.map(|view| (planned.makes, view)));
                }
            }
        }
        match (
            &planned.step.op,
            row.effect,
            self.groups.get_mut(&used.group),
        ) {
            (op, _, Some(held))
                if op.destroys()
                    && row.operands[0].is_some_and(|it| it.kinds.contains(&held.kind)) =>
            {
                let objects = match used.part {
                    Part::All => held.objects,
                    part => part
                        .indices(held.objects.min(u32::MAX.into()) as usize)
                        .len() as u64,
                };
                let share = (held.total_bytes / held.objects.max(1)).saturating_mul(objects);
                held.total_bytes = held.total_bytes.saturating_sub(share);
                held.objects -= objects;
                let memory = held.place.memory;
                *self.held(memory) = self.held(memory).saturating_sub(share);
            }
            (_, Some(Effect::Grants | Effect::Locks), Some(held)) => held.on_gpu = true,
            (_, Some(Effect::Restarts { keeps }), _) => {
                self.held_bytes.clear();
                // An IPC handle may be another process's.
                self.groups.retain(|_, held| {
                    held.kind == Kind::IpcHandle || (keeps && held.kind.outlives_runtime())
                });
            }
            (op, ..) if let Some(processes) = op.processes() => {
                self.demand.processes = self.demand.processes.max(processes.count);
                let outer = (self.held_bytes.clone(), self.groups.clone());
                self.many(&planned.body, processes.count.into(), true);
                (self.held_bytes, self.groups) = outer;
            }
            (Op::Random(keys), ..) if let Some(Place { memory, .. }) = planned.place => {
                let (_, mean) = self.measure(&keys.size, memory);
                self.reach_peak(memory, mean.saturating_mul(keys.most_live().into()));
                self.demand.memories.insert(memory);
            }
            (Op::Repeat(keys), ..) => self.many(&planned.body, keys.times.unwrap_or(1), false),
            (Op::Parallel(keys), ..) => {
                self.demand.threads = self.demand.threads.max(keys.width());
                match keys.assigns_threads() {
                    true => planned.body.iter().for_each(|inner| self.step(inner)),
                    false => self.many(&planned.body, keys.width().into(), true),
                }
            }
            _ => planned.body.iter().for_each(|inner| self.step(inner)),
        }
    }

    fn allocate(&mut self, planned: &Planned, kind: Kind, place: Place, sizes: &Sizes, count: u64) {
        let (largest_bytes, mean) = self.measure(sizes, place.memory);
        // A step that may be refused is left to the budget when it runs.
        let bytes = mean.saturating_mul(count) * u64::from(planned.context.must_succeed());
        *self.held(place.memory) = self.reach_peak(place.memory, bytes);
        let earlier = self.groups.get(&planned.makes).filter(|it| it.objects > 0);
        let old = earlier.filter(|old| old.place == place);
        let held = Held {
            kind,
            place,
            on_gpu: self.machine.owner(place.memory).is_gpu() || place.via == Via::Region,
            is_spread: false,
            largest_bytes,
            total_bytes: bytes.saturating_add(old.map_or(0, |old| old.total_bytes)),
            objects: count.saturating_add(old.map_or(0, |old| old.objects)),
        };
        self.groups.insert(planned.makes, held.beside(earlier));
        self.demand
            .memories
            .extend((kind == Kind::Block).then_some(place.memory));
    }

    /// Follows a body once, and scales what it kept; for threads, also what it held meanwhile.
    fn many(&mut self, body: &[Planned], times: u64, at_once: bool) {
        let (before, groups) = (self.held_bytes.clone(), self.groups.clone());
        let peaks = std::mem::replace(&mut self.demand.peak_bytes, before.clone());
        body.iter().for_each(|inner| self.step(inner));
        let more = |start: u64, now: u64| now.saturating_sub(start).saturating_mul(times - 1);
        let scale = |start: u64, now: &mut u64| *now = now.saturating_add(more(start, *now));
        for (owner, peak) in &mut self.demand.peak_bytes {
            let start = before.get(owner).copied().unwrap_or(0);
            let held = self.held_bytes.entry(*owner).or_default();
            *peak = peak.saturating_add(more(start, if at_once { *peak } else { *held }));
            scale(start, held);
        }
        for (owner, earlier) in peaks {
            let peak = self.demand.peak_bytes.entry(owner).or_default();
            *peak = earlier.max(*peak);
        }
        for (id, held) in &mut self.groups {
            let old = groups.get(id);
            scale(old.map_or(0, |old| old.total_bytes), &mut held.total_bytes);
            scale(old.map_or(0, |old| old.objects), &mut held.objects);
        }
    }

    /// Notes the routes that a copy may take, and returns why it may need a kernel.
    fn copy(&mut self, ends: [Held; 2], how: How, bytes: u64) -> Option<&'static str> {
        let owners = ends.map(|held| self.machine.gpu_of(held.place.memory));
        self.demand.copies.insert(owners);
        if ends.iter().any(|held| held.is_spread) {
            self.demand.copies.insert([None, None]);
        }
        self.routes.insert([0, 1].map(|end| match ends[end] {
            held if held.is_spread || matches!(held.kind, Kind::View | Kind::Mapping) => {
                End::AnyGpu
            }
            _ => End::Owner(owners[end]),
        }));
        // ROCr does not look up who owns a mapping, so one GPU may be given both ends, as it may if a group
        // is spread. Which GPU that is makes no difference here.
        let may_stay_within = ends
            .iter()
            .any(|it| it.is_spread || it.kind == Kind::Mapping);
        let within = self.demand.gpus.first().filter(|_| may_stay_within);
        copy_kernel(how, within.map_or(owners, |&gpu| [Some(gpu); 2]), bytes)
    }

    /// Notes what a step needs: what its row says, and what depends on its operands' memory.
    fn features(&mut self, planned: &Planned, row: &Row, operands: [Option<Held>; 2]) {
        let machine = self.machine;
        let first = |kind| machine.agents_of(kind).next();
        let owner = planned
            .place
            .map(|place| machine.memories[place.memory].owner);
        let implied = first(AgentKind::Gpu).filter(|_| row.uses_gpu);
        let agents = planned.agents.iter().copied().chain(owner).chain(implied);
        self.demand
            .gpus
            .extend(agents.filter(|&agent| machine.agents[agent].is_gpu()));
        self.demand.uses_dma |= row.uses_dma;
        self.demand.prefetches |= matches!(planned.step.op, Op::Prefetch(_));
        row.needs
            .iter()
            .for_each(|(need, why)| self.need(*need, why));

        let named = planned.agents.iter().zip(&row.agents);
        let mut users =
            Vec::from_iter(named.filter_map(|(&id, it)| row.users.contains(it).then_some(id)));
        let kernel = match (&planned.step.op, operands) {
            (Op::Fill(_), [Some(held), _])
                if held.is_filled_by_gpu() && planned.context.may_succeed() =>
            {
                if held.kind == Kind::Handle {
                    self.need(Need::Disruptive, "a fill of a handle can make a GPU fault");
                }
                // The host's regions are mapped to every GPU, and ROCr takes the first.
                let is_shared = held.place.via == Via::Region || held.is_spread;
                let filler = first(AgentKind::Gpu).filter(|_| is_shared);
                self.demand.gpus.extend(filler);
                Some("ROCr fills memory that a GPU has mapped by a kernel")
            }
            (Op::Copy(keys), [Some(from), Some(to)]) => {
                let size = keys
                    .size
                    .map(|size| machine.bytes(size, to.place.memory, 0));
                let fits = from.largest_bytes.min(to.largest_bytes);
                let bytes = fits.min(size.unwrap_or(fits));
                let is_chain = keys.chain == Some(true);
                self.demand.chains |= is_chain;
                let links = [[from, to]].into_iter().chain(is_chain.then_some([to; 2]));
                let kernels =
                    links.map(|ends| self.copy(ends, keys.how.unwrap_or_default(), bytes));
                kernels.fold(None, Option::or)
            }
            (Op::Export(keys), _) if planned.context.expect.is_none() => {
                let over_pcie = ExportFlag::bits(&keys.flags) & ExportFlag::PCIE.0 != 0;
                users.extend(first(AgentKind::Cpu).filter(|_| over_pcie));
                None
            }
            _ => None,
        };
        kernel.inspect(|why| self.need(Need::KernelDispatch, why));
        if let Some(Held { place, .. }) = operands[0]
            && !planned.context.expects_any
            && let Some(&agent) = users
                .iter()
                .find(|&&id| !machine.can_reach(id, place.memory))
        {
            self.demand
                .out_of_reach
                .get_or_insert((agent, place.memory));
        }
    }
}
