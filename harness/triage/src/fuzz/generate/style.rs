//! What sets one case apart from the next: its moves, memories, sizes and counts.

use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_model::machine::{Machine, Place};
use hsa_stress_scenario::{Distribution, MemoryRef, Need, Tuning, TuningValue, Via};
use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use super::{Generator, Move, Theme};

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

/// Moves that belong together, each with its usual weight.
type Family = &'static [(Move, u32)];

const BLOCKS: Family = &[
    (|it| it.alloc(), 16),
    (|it| it.touch(), 6),
    (|it| it.allow_access(), 4),
    (|it| it.fill(), 3),
    (|it| it.copy(), 4),
    (|it| it.tag(), 2),
    (|it| it.watch(), 2),
    (|it| it.assign(), 1),
    (|it| it.refused_allocation(), 1),
    (|it| it.workload(), 1),
    (|it| it.everywhere(), 1),
];
const PAGES: Family = &[
    (|it| it.alloc_pages(), 3),
    (|it| it.lock(), 6),
    (|it| it.unlock(), 4),
    (|it| it.register(), 1),
    (|it| it.manage(), 2),
    (|it| it.touch(), 3),
    (|it| it.copy(), 2),
];
const VMEM: Family = &[
    (|it| it.reserve(), 2),
    (|it| it.create(), 5),
    (|it| it.map(), 8),
    (|it| it.set_access(), 10),
    (|it| it.retain(), 2),
    (|it| it.touch(), 5),
    (|it| it.copy(), 2),
    (|it| it.refused_vmem(), 2),
];
const SHARING: Family = &[
    (|it| it.export(), 2),
    (|it| it.import(), 3),
    (|it| it.cycle(), 1),
    (|it| it.touch(), 2),
];
const IPC: Family = &[
    (|it| it.ipc_create(), 3),
    (|it| it.attach(), 6),
    (|it| it.cycle(), 1),
    (|it| it.touch(), 2),
];
const PROCESSES: Family = &[
    (|it| it.spawn(), 3),
    (|it| it.race(), 1),
    (|it| it.fork(), 2),
];
const WRONG_ARGUMENTS: Family = &[(|it| it.wrong_object(), 24), (|it| it.wrong_range(), 6)];
const CONTROL: Family = &[
    (|it| it.repeat(), 2),
    (|it| it.parallel(), 1),
    (|it| it.contend(), 1),
    (|it| it.divide(), 1),
    (|it| it.settle(), 1),
    (|it| it.reference(), 1),
    (|it| it.misuse(), 2),
];
const UPHEAVALS: Family = &[
    (|it| it.exhaust(), 1),
    (|it| it.restart(), 1),
    (|it| it.driver_fault(), 1),
];
const LOOPS: Family = &[
    (|it| it.repeat(), 6),
    (|it| it.workload(), 2),
    (|it| it.parallel(), 1),
];
/// Every case has these.
const ALWAYS: Family = &[
    (|it| it.give_back(), 12),
    (|it| it.thin_out(), 2),
    (|it| it.query(), 4),
];

/// Tuning that changes how memory is managed, and nothing that a scenario may rely on.
const TUNING: [(Tuning, u32); 5] = [
    (Tuning::DisableFragmentAllocator, 1),
    (Tuning::UseSvm, 0),
    (Tuning::UserptrForPagedMem, 0),
    (Tuning::SvmGuardPages, 0),
    (Tuning::DisableCache, 1),
];

/// A memory, and the `memory` key that names it.
pub type NamedPlace = (Place, Option<MemoryRef>);

pub struct Style {
    pub moves: Vec<(Move, u32)>,
    /// How many moves the case makes.
    pub length: u32,
    /// About how many calls it makes.
    pub effort: u64,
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
    /// Whether it asks for an alignment of reservations that the driver is not told of.
    pub aligns_unregistered: bool,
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
        available: &BTreeSet<Need>,
    ) -> Self {
        let vmem = available.contains(&Need::Vmem);
        let has_wrong_arguments = theme == Theme::WrongArguments;
        let uses_ipc = available.contains(&Need::Ipc)
            && (theme == Theme::Ipc || (has_wrong_arguments && rng.random_ratio(1, 4)));
        let families = [
            (BLOCKS, 65),
            (PAGES, 30),
            (VMEM, if vmem { 55 } else { 0 }),
            (SHARING, 25),
        ];
        let mut moves = Vec::new();
        while moves.is_empty() {
            let chosen: Vec<_> = families
                .iter()
                .filter(|f| rng.random_ratio(f.1, 100))
                .collect();
            moves.extend(
                chosen
                    .iter()
                    .flat_map(|f| f.0)
                    .filter(|_| rng.random_ratio(2, 3)),
            );
        }
        let has_processes = theme == Theme::Processes || (theme == Theme::Ipc && rng.random());
        let is_long = theme == Theme::Long;
        for (family, is_in) in [
            (IPC, theme == Theme::Ipc),
            (PROCESSES, has_processes),
            (WRONG_ARGUMENTS, has_wrong_arguments),
            (LOOPS, is_long),
        ] {
            moves.extend(family.iter().filter(|_| is_in));
        }
        moves.extend(
            UPHEAVALS
                .iter()
                .filter(|_| !is_long && rng.random_ratio(1, 3)),
        );
        moves.extend(CONTROL.iter().filter(|_| rng.random_ratio(1, 3)));
        moves.extend(ALWAYS);
        for (_, weight) in &mut moves {
            *weight *= rng.random_range(1..=3);
        }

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
            effort: if is_long { 16_000 } else { 400 },
            sources: draw_sources(rng, machine),
            room_bytes: (smallest / 16).min(256 * MIB),
            uses_ipc,
            legacy_ipc: rng.random_ratio(1, 4),
            frees_shared_blocks: !is_long && rng.random_ratio(1, 4),
            restarts_with_objects: rng.random_ratio(1, 4),
            aligns_unregistered: !is_long && rng.random_ratio(1, 8),
            wrong_calls: rng.random(),
            largest_bytes,
            largest_count,
            favourite_bytes: [(); 3].map(|()| draw_bytes(rng, largest_bytes)),
        }
    }
}

/// Every memory that can be allocated from, by each call, at the agent that owns it.
pub fn sources(machine: &Machine) -> Vec<NamedPlace> {
    let mut all = Vec::new();
    for (agent, via) in (0..machine.agents.len()).flat_map(|a| [(a, Via::Pool), (a, Via::Region)]) {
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
fn draw_sources(rng: &mut ChaCha8Rng, machine: &Machine) -> Vec<NamedPlace> {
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
    let all = sources(machine);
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
