//! The moves that a case may make, and how likely each is.

use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use super::{Move, Theme};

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
/// These follow each style of a long case.
pub const LOOPS: Family = &[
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

/// The moves of one case, each with its weight there.
pub fn draw(rng: &mut ChaCha8Rng, theme: Theme, has_vmem: bool) -> Vec<(Move, u32)> {
    let families = [
        (BLOCKS, 65),
        (PAGES, 30),
        (VMEM, if has_vmem { 55 } else { 0 }),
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
        (WRONG_ARGUMENTS, theme == Theme::WrongArguments),
    ] {
        moves.extend(family.iter().filter(|_| is_in));
    }
    moves.extend(
        UPHEAVALS
            .iter()
            .filter(|_| !is_long && rng.random_ratio(1, if theme == Theme::Plain { 2 } else { 4 })),
    );
    moves.extend(CONTROL.iter().filter(|_| rng.random_ratio(1, 3)));
    moves.extend(ALWAYS);
    for (_, weight) in &mut moves {
        *weight *= rng.random_range(1..=3);
    }
    moves
}
