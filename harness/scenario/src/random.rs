//! The `random` operation, as a stream of ordinary steps.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::op::{self, Action, Random};
use crate::{AgentRef, Amount, Kind, Name, Op, Permission, Size, Sizes, Step, Via};

/// Numbered objects of one kind, whose numbers are used again once they are free.
#[derive(Default)]
struct Lives {
    /// Each live object's number, with how far through its life it is.
    live: Vec<(u32, u8)>,
    spare: Vec<u32>,
}

impl Lives {
    fn open(&mut self) -> usize {
        let number = self.spare.pop().unwrap_or(self.live.len() as u32);
        self.live.push((number, 0));
        self.live.len() - 1
    }

    fn close(&mut self, index: usize) -> u32 {
        let (number, _) = self.live.swap_remove(index);
        self.spare.push(number);
        number
    }
}

/// The steps of a `random` operation. The same keys, seed and stream give the same steps.
pub struct Workload<'k> {
    keys: &'k Random,
    rng: ChaCha8Rng,
    mix: Vec<(Action, u32)>,
    left: u64,
    blocks: Lives,
    locks: Lives,
    cycles: Lives,
}

impl<'k> Workload<'k> {
    /// Starts a workload. `stream` is 0 the first time that the main thread runs one.
    pub fn new(keys: &'k Random, run_seed: u64, stream: u64) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(keys.seed.map_or(run_seed, u64::from));
        rng.set_stream(stream);
        let mix = match &keys.mix {
            Some(mix) => mix
                .iter()
                .map(|(&action, &weight)| (action, weight.into()))
                .collect(),
            None => vec![(Action::Alloc, 1), (Action::Free, 1)],
        };
        let left = keys.times.unwrap_or(u64::MAX);
        let (blocks, locks, cycles) = Default::default();
        Self {
            keys,
            rng,
            mix,
            left,
            blocks,
            locks,
            cycles,
        }
    }

    /// Ends the workload early. The steps that remain give back what is live.
    pub fn wind_down(&mut self) {
        self.left = 0;
    }

    fn most_live(&self) -> usize {
        self.keys.most_live() as usize
    }

    /// Draws the size here where it can, so that a step keeps it when others are removed.
    fn size(&mut self) -> Sizes {
        match &self.keys.size {
            Sizes::List(sizes) => Sizes::One(sizes[self.rng.random_range(0..sizes.len())]),
            Sizes::Range(range)
                if let (Some(min), Some(max)) = (range.min.plain(), range.max.plain()) =>
            {
                range
                    .distribution
                    .unwrap_or_default()
                    .draw(min, max, &mut self.rng)
                    .into()
            }
            other => other.clone(),
        }
    }

    fn action(&mut self) -> Action {
        let mut ticket = self
            .rng
            .random_range(0..self.mix.iter().map(|m| m.1).sum::<u32>());
        for &(action, weight) in &self.mix {
            match ticket.checked_sub(weight) {
                Some(rest) => ticket = rest,
                None => return action,
            }
        }
        unreachable!("the ticket is below the sum of the weights")
    }

    /// One action on a block. With none live it allocates, and with too many it frees.
    fn block(&mut self, action: Action) -> Op {
        let live = self.blocks.live.len();
        if live == 0 || (action == Action::Alloc && live < self.most_live()) {
            let index = self.blocks.open();
            let name = Name::numbered(Kind::Block.prefix(), self.blocks.live[index].0);
            let (agent, via, memory) = (self.keys.agent, self.keys.via, self.keys.memory);
            return Op::Alloc(op::Alloc {
                name,
                size: self.size(),
                agent,
                via,
                memory,
                ..Default::default()
            });
        }
        let index = self.rng.random_range(0..live);
        let name = Name::numbered(Kind::Block.prefix(), self.blocks.live[index].0).all();
        match action {
            Action::Write => Op::Write(op::Touch {
                name,
                ..Default::default()
            }),
            Action::Verify => Op::Verify(op::Touch {
                name,
                ..Default::default()
            }),
            Action::Share if self.keys.via != Some(Via::System) => {
                Op::AllowAccess(op::AllowAccess {
                    name,
                    agents: AgentRef::GPU.into(),
                })
            }
            Action::Query | Action::Share => Op::Query(op::Query { name: Some(name) }),
            Action::Alloc | Action::Free | Action::Lock | Action::Vmem => {
                self.blocks.close(index);
                Kind::Block.undo(name, None, None)
            }
        }
    }

    /// Picks a life to move on, or starts one. Returns its number and the stage now due.
    fn advance(&mut self, of: fn(&mut Self) -> &mut Lives, stages: u8) -> (u32, u8) {
        let (live, most) = (of(self).live.len(), self.most_live());
        let starts = self.left > 0 && live < most && self.rng.random_ratio(1, stages.into());
        let index = if live == 0 || starts {
            of(self).open()
        } else {
            self.rng.random_range(0..live)
        };
        let (number, stage) = of(self).live[index];
        of(self).live[index].1 += 1;
        if stage + 1 == stages {
            of(self).close(index);
        }
        (number, stage)
    }

    fn lock(&mut self) -> Op {
        let (number, stage) = self.advance(|this| &mut this.locks, 4);
        let name = Name::numbered(Kind::Pages.prefix(), number);
        match stage {
            0 => Op::Alloc(op::Alloc {
                name,
                size: self.size(),
                via: Some(Via::System),
                ..Default::default()
            }),
            1 => Op::Lock(op::Lock {
                name: name.all(),
                ..Default::default()
            }),
            2 => Op::Unlock(op::On { name: name.all() }),
            _ => Kind::Pages.undo(name.all(), None, None),
        }
    }

    fn vmem(&mut self) -> Op {
        let (number, stage) = self.advance(|this| &mut this.cycles, 7);
        let name = |kind: Kind| Name::numbered(kind.prefix(), number);
        let [range, handle, mapping] = [Kind::Reservation, Kind::Handle, Kind::Mapping].map(name);
        let size = |granules| Sizes::One(Size::of(Amount::Granules(granules)));
        let undo = |kind: Kind| kind.undo(name(kind).all(), None, None);
        match stage {
            0 => Op::Reserve(op::Reserve {
                name: range,
                size: size(1024),
                ..Default::default()
            }),
            1 => {
                let size = size(1 << self.rng.random_range(0..=10));
                Op::Create(op::Alloc {
                    name: handle,
                    size,
                    agent: Some(AgentRef::GPU),
                    ..Default::default()
                })
            }
            2 => Op::Map(op::Map {
                name: mapping,
                handle: handle.all(),
                at: range.all(),
                ..Default::default()
            }),
            3 => {
                let access = [(AgentRef::GPU, Permission::ReadWrite)].into();
                Op::SetAccess(op::SetAccess {
                    name: mapping.all(),
                    access,
                    ..Default::default()
                })
            }
            // Even numbers unmap first, and odd ones release first.
            4 | 5 if (u32::from(stage) + number).is_multiple_of(2) => undo(Kind::Mapping),
            4 | 5 => undo(Kind::Handle),
            _ => undo(Kind::Reservation),
        }
    }
}

impl Iterator for Workload<'_> {
    type Item = Step;

    fn next(&mut self) -> Option<Step> {
        let action = if self.left > 0 {
            self.action()
        } else {
            let unfinished = [
                (&self.blocks, Action::Free),
                (&self.locks, Action::Lock),
                (&self.cycles, Action::Vmem),
            ];
            unfinished
                .iter()
                .find(|(lives, _)| !lives.live.is_empty())?
                .1
        };
        let op = match action {
            Action::Lock => self.lock(),
            Action::Vmem => self.vmem(),
            other => self.block(other),
        };
        self.left = self.left.saturating_sub(1);
        Some(op.into())
    }
}
