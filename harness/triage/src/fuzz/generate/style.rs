//! What sets one case apart from the next: its moves, memories, sizes and counts.

use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_model::machine::{AgentId, Machine, Place};
use hsa_stress_scenario::{AgentKind, Distribution, MemoryRef, Need, Tuning, TuningValue, Via};
use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use super::{Generator, Move, Theme, moves};

pub const PAGE: u64 = hsa_stress_model::PAGE_BYTES;
pub const MIB: u64 = 1 << 20;

/// The sizes at which allocators change their ways.
const BOUNDARIES: [u64; 8] = [
    PAGE,
    2 * PAGE,
    16 * PAGE,
    MIB,
    2 * MIB,
    2 * MIB,
    4 * MIB,
    16 * MIB,
];

/// Tuning that changes how memory is managed, and nothing that a scenario may rely on.
const TUNING: [(Tuning, u32); 7] = [
    (Tuning::DisableFragmentAllocator, 1),
    (Tuning::UseSvm, 0),
    (Tuning::UserptrForPagedMem, 0),
    (Tuning::SvmGuardPages, 0),
    (Tuning::DisableCache, 1),
    (Tuning::EnableSdma, 0),
    (Tuning::ForceSdmaSize, 0),
];

/// Enough for an owner, a peer and a bystander. Each process makes queues on every GPU of its case, and
/// on a large GPU one queue takes 177 MiB of the host's memory.
const MOST_GPUS: usize = 3;

/// The GPUs that a case may name. The first is always among them, as steps use it by default.
pub fn draw_gpus(rng: &mut ChaCha8Rng, machine: &Machine) -> Vec<AgentId> {
    let mut gpus = Vec::from_iter(machine.agents_of(AgentKind::Gpu));
    while gpus.len() > MOST_GPUS {
        gpus.remove(rng.random_range(1..gpus.len() as u32) as usize);
    }
    gpus
}

/// A memory, and the `memory` key that names it.
pub type NamedPlace = (Place, Option<MemoryRef>);

pub struct Style {
    pub moves: Vec<(Move, u32)>,
    /// How many moves the case makes.
    pub length: u32,
    /// Where its blocks come from.
    pub sources: Vec<NamedPlace>,
    /// The most memory that it holds, except when it sets out to exhaust one.
    pub room_bytes: u64,
    pub env: BTreeMap<Tuning, TuningValue>,
    /// Whether it makes IPC handles. ROCr 7.2 then keeps their blocks for good.
    pub uses_ipc: bool,
    /// Whether those are the driver's own, and not dmabufs.
    pub legacy_ipc: bool,
    // Each of these meets a known defect that can hide others, so few cases have it.
    /// Whether it frees blocks that a descriptor, a view or an IPC handle still shows.
    pub frees_shared_blocks: bool,
    /// Whether it stops the runtime with objects alive.
    pub restarts_with_objects: bool,
    /// Whether it asks for an alignment of reservations that the driver is not told of. Never with
    /// IPC: on 7.2 both leak address space, and no known failure accounts for the sum.
    pub aligns_unregistered: bool,
    /// Whether its threads retain or import one vmem handle at once.
    pub races_for_handles: bool,
    /// A bit for each call that it gives wrong arguments. Some crash, and must not end every case.
    pub wrong_calls: u64,
    largest_bytes: u64,
    largest_count: u64,
    /// Sizes that it keeps coming back to, so that freed memory is used again.
    favourite_bytes: [u64; 3],
}

impl Style {
    pub fn draw(
        rng: &mut ChaCha8Rng,
        theme: Theme,
        machine: &Machine,
        gpus: &[AgentId],
        available: &BTreeSet<Need>,
    ) -> Self {
        let has_wrong_arguments = theme == Theme::WrongArguments;
        let uses_ipc = available.contains(&Need::Ipc)
            && (theme == Theme::Ipc || (has_wrong_arguments && rng.random_ratio(1, 4)));
        let is_long = theme == Theme::Long;
        let moves = moves::draw(rng, theme, available.contains(&Need::Vmem));

        // Large objects come in small numbers, so that every case takes about as long.
        let shapes = [
            (PAGE, 8192),
            (16 * PAGE, 512),
            (MIB, 32),
            (4 * MIB, 8),
            (64 * MIB, 2),
        ];
        // A long case with the largest objects would spend its time on page faults.
        let choices = shapes.len() - usize::from(is_long);
        let (largest_bytes, largest_count) = shapes[rng.random_range(0..choices as u32) as usize];
        let usable = machine.memories.iter().filter(|memory| memory.allocatable);
        let smallest = usable.map(|memory| memory.size_bytes).min().unwrap_or(0);
        let tuned = TUNING.iter().filter(|_| rng.random_ratio(1, 16));
        Self {
            moves,
            env: tuned
                .map(|&(name, value)| (name, TuningValue(value)))
                .collect(),
            length: Distribution::Log.draw(16, 160, rng) as u32,
            sources: draw_sources(rng, machine, gpus),
            room_bytes: (smallest / 16).min(256 * MIB),
            uses_ipc,
            legacy_ipc: rng.random_ratio(1, 4),
            frees_shared_blocks: !is_long && rng.random_ratio(1, 4),
            restarts_with_objects: rng.random_ratio(1, 4),
            aligns_unregistered: !is_long && rng.random_ratio(1, 8) && !uses_ipc,
            races_for_handles: !is_long,
            wrong_calls: rng.random(),
            largest_bytes,
            largest_count,
            favourite_bytes: [(); 3].map(|()| draw_bytes(rng, largest_bytes)),
        }
    }
}

/// The CPUs and `gpus`, in the machine's order.
pub fn agents(machine: &Machine, gpus: &[AgentId]) -> impl Iterator<Item = AgentId> {
    (0..machine.agents.len()).filter(|&id| !machine.agents[id].is_gpu() || gpus.contains(&id))
}

/// Every memory of the CPUs and `gpus` that can be allocated from, by each call, at the agent that owns it.
pub fn sources(machine: &Machine, gpus: &[AgentId]) -> Vec<NamedPlace> {
    let mut all = Vec::new();
    for (agent, via) in agents(machine, gpus).flat_map(|a| [(a, Via::Pool), (a, Via::Region)]) {
        let usual = machine.place(agent, via, None).ok();
        for (index, &memory) in machine.listed(agent, via).iter().enumerate() {
            let (place, about) = (Place { agent, via, memory }, &machine.memories[memory]);
            let mut keys = [
                about.grain.map(MemoryRef::Grain),
                Some(MemoryRef::Index(index as u16)),
            ]
            .into_iter();
            let key = keys.find(|&key| machine.place(agent, via, key) == Ok(place));
            if about.allocatable && about.owner == agent {
                all.push((place, key.flatten().filter(|_| usual != Some(place))));
            }
        }
    }
    all
}

/// A few memories. Those that programs use most are the likeliest.
fn draw_sources(rng: &mut ChaCha8Rng, machine: &Machine, gpus: &[AgentId]) -> Vec<NamedPlace> {
    let weight = |(place, key): &NamedPlace| {
        let traits = [
            key.is_none(),
            place.via == Via::Pool,
            machine.agents[place.agent].is_gpu(),
        ];
        traits
            .iter()
            .map(|&has| if has { 3 } else { 1 })
            .product::<u32>()
    };
    let all = sources(machine, gpus);
    let draws = 0..rng.random_range(1..=5);
    draws
        .filter_map(|_| all.choose_weighted(rng, weight).ok().copied())
        .collect()
}

/// A size at or beside a boundary, a power of two, or any size at all.
fn draw_bytes(rng: &mut ChaCha8Rng, largest: u64) -> u64 {
    let any = Distribution::Log.draw(1, largest, rng);
    let near: Vec<u64> = BOUNDARIES.into_iter().filter(|&b| b <= largest).collect();
    let boundary = *near.choose(rng).unwrap_or(&PAGE);
    let choices = [
        any,
        any,
        any.next_multiple_of(PAGE),
        any.next_power_of_two(),
        boundary,
        boundary - 1,
        boundary + 1,
        boundary + PAGE,
    ];
    *choices.choose(rng).unwrap_or(&any)
}

impl Generator<'_> {
    pub(super) fn bytes(&mut self) -> u64 {
        let favourite = self
            .any(&self.style.favourite_bytes)
            .filter(|_| self.one_in(2));
        favourite.unwrap_or_else(|| draw_bytes(&mut self.rng, self.style.largest_bytes))
    }

    pub(super) fn count(&mut self) -> u64 {
        let few = self.setting.looped || self.setting.threads || !self.one_in(6);
        let most = self.style.largest_count.min(if few { 4 } else { u64::MAX });
        let most = most.min(self.affords(3));
        // Either end of the range, more often than a draw alone would give it.
        let drawn = Distribution::Log.draw(1, most, &mut self.rng);
        self.any(&[1, drawn, drawn, drawn, most]).unwrap_or(drawn)
    }
}
