use std::sync::mpsc;
use std::thread;

use hsa_mem::tracker::{Entry, Residence};
use hsa_mem::{Agent, Error, Locked, Memory, Tracker};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::{MIB, THREE_GPUS, assert_error, on, pattern, seeded, vram_used};

/// Below any real mapping, so that made-up foreign blocks collide only with each other.
const MADE_UP: usize = 0x1000;

#[derive(Clone, Debug)]
enum Step {
    Allocate {
        gpu: usize,
        size: usize,
        on_host: bool,
    },
    Add {
        gpu: usize,
        host: Option<usize>,
        device: usize,
        size: usize,
    },
    Free(Spot),
    Remove(Spot),
    Update(Spot, i32, u32),
    Copy(Spot, Spot, usize),
    Reset {
        gpu: usize,
    },
}

/// One of the model's blocks, and an offset that may lie past its end.
type Spot = (Index, usize);

fn step() -> impl Strategy<Value = Step> {
    let spot = || (any::<Index>(), prop_oneof![Just(0), 0..150usize]);
    let made_up = || MADE_UP..MADE_UP + 1000;
    prop_oneof![
        4 => (0..2usize, 0..200usize, any::<bool>()).prop_map(|(gpu, size, on_host)| Step::Allocate { gpu, size, on_host }),
        3 => (0..2usize, proptest::option::of(made_up()), made_up(), 0..200usize)
            .prop_map(|(gpu, host, device, size)| Step::Add { gpu, host, device, size }),
        2 => spot().prop_map(Step::Free),
        1 => spot().prop_map(Step::Remove),
        1 => (spot(), any::<i32>(), any::<u32>()).prop_map(|(spot, id, flags)| Step::Update(spot, id, flags)),
        4 => (spot(), spot(), 0..60usize).prop_map(|(to, from, size)| Step::Copy(to, from, size)),
        1 => (0..2usize).prop_map(|gpu| Step::Reset { gpu }),
    ]
}

/// A list of entries and their bytes, searched from end to end.
#[derive(Default)]
struct Model<'rt>(Vec<(Entry<'rt>, Vec<u8>)>);

impl<'rt> Model<'rt> {
    /// The block that holds `address`, and the offset in it.
    fn find(&self, address: usize) -> Option<(usize, usize)> {
        self.0.iter().enumerate().find_map(|(index, (entry, _))| {
            let starts = entry.host_address.into_iter().chain([entry.device_address]);
            let mut offsets = starts.filter_map(|start| address.checked_sub(start));
            Some((index, offsets.find(|&offset| offset < entry.size_bytes)?))
        })
    }

    fn address(&self, (index, offset): Spot) -> usize {
        match self.0.is_empty() {
            true => MADE_UP,
            false => index.get(&self.0).0.device_address + offset,
        }
    }

    fn apply(&mut self, tracker: &Tracker<'rt>, gpus: &[Agent<'rt>], step: Step) {
        match step {
            Step::Allocate { gpu, size, on_host } => {
                let residence = if on_host {
                    Residence::Host
                } else {
                    Residence::Device
                };
                let address = tracker.allocate(gpus[gpu], size, residence).unwrap();
                assert_eq!(address.is_some(), size > 0);
                let Some(address) = address else { return };
                let mut entry = match on_host {
                    true => Entry::host(gpus[gpu], address, address, size),
                    false => Entry::device(gpus[gpu], address, size),
                };
                entry.owned = true;
                let bytes = pattern(size, self.0.len() as u8);
                tracker.write(address, &bytes).unwrap();
                self.0.push((entry, bytes));
            }
            Step::Add {
                gpu,
                host,
                device,
                size,
            } => {
                let entry = match host {
                    Some(host) => Entry::host(gpus[gpu], host, device, size),
                    None => Entry::device(gpus[gpu], device, size),
                };
                let mut addresses = host
                    .into_iter()
                    .chain([device])
                    .flat_map(|start| start..start + size);
                let twisted = host.is_some_and(|host| (1..size).contains(&host.abs_diff(device)));
                let fits =
                    size > 0 && !twisted && addresses.all(|address| self.find(address).is_none());
                // SAFETY: no step copies a foreign block.
                assert_eq!(unsafe { tracker.add(entry) }.is_ok(), fits);
                self.0.extend(fits.then(|| (entry, Vec::new())));
            }
            Step::Free(spot) => {
                let address = self.address(spot);
                let found = self
                    .find(address)
                    .filter(|&(index, offset)| offset == 0 && self.0[index].0.owned);
                assert_eq!(tracker.free(address).is_ok(), found.is_some());
                found.inspect(|&(index, _)| _ = self.0.remove(index));
            }
            Step::Remove(spot) => {
                let address = self.address(spot);
                let expected = self.find(address).map(|(index, _)| self.0.remove(index).0);
                let removed = tracker
                    .remove(address)
                    .ok()
                    .map(|(entry, block)| (entry, block.is_some()));
                assert_eq!(removed, expected.map(|entry| (entry, entry.owned)));
            }
            Step::Update(spot, id, flags) => {
                let address = self.address(spot);
                assert_eq!(
                    tracker.update(address, id, flags).is_ok(),
                    self.find(address).is_some()
                );
                if let Some((index, _)) = self.find(address) {
                    (self.0[index].0.app_id, self.0[index].0.app_flags) = (id, flags);
                }
            }
            Step::Copy(to, from, size) => {
                self.copy(tracker, self.address(to), self.address(from), size)
            }
            Step::Reset { gpu } => {
                let dropped = self.0.extract_if(.., |(entry, _)| entry.agent == gpus[gpu]);
                assert_eq!(dropped.count(), tracker.reset(gpus[gpu]));
            }
        }
    }

    fn copy(&mut self, tracker: &Tracker<'rt>, to: usize, from: usize, size: usize) {
        let ends = [to, from].map(|address| self.find(address));
        if ends
            .iter()
            .flatten()
            .any(|&(index, _)| !self.0[index].0.owned)
        {
            return;
        }
        let ends =
            ends.map(|end| end.filter(|&(index, offset)| offset + size <= self.0[index].1.len()));
        assert_eq!(tracker.copy(to, from, size).is_ok(), !ends.contains(&None));
        if let [Some((to, to_offset)), Some((from, from_offset))] = ends {
            let bytes = self.0[from].1[from_offset..][..size].to_vec();
            self.0[to].1[to_offset..][..size].copy_from_slice(&bytes);
        }
    }

    fn check(&self, tracker: &Tracker<'rt>, gpus: &[Agent<'rt>]) {
        assert_eq!(tracker.entries().len(), self.0.len());
        for (entry, _) in &self.0 {
            for start in entry.host_address.into_iter().chain([entry.device_address]) {
                for address in [
                    start - 1,
                    start,
                    start + entry.size_bytes - 1,
                    start + entry.size_bytes,
                ] {
                    assert_eq!(
                        tracker.get(address),
                        self.find(address).map(|(index, _)| self.0[index].0)
                    );
                }
            }
        }
        for &gpu in gpus {
            let mut sums = [0; 3];
            for (entry, _) in self.0.iter().filter(|(entry, _)| entry.agent == gpu) {
                sums[if entry.owned {
                    entry.residence as usize
                } else {
                    2
                }] += entry.size_bytes;
            }
            let totals = tracker.totals(gpu);
            assert_eq!(
                [totals.device_bytes, totals.host_bytes, totals.user_bytes],
                sums
            );
        }
    }
}

#[test]
fn it_agrees_with_a_model() {
    on(&[THREE_GPUS], |runtime| {
        let gpus = Vec::from_iter(runtime.gpus().take(2));
        let outcome = seeded(60).run(&vec(step(), 0..50), |steps| {
            let (tracker, mut model) = (Tracker::new(), Model::default());
            for step in steps {
                model.apply(&tracker, &gpus, step);
                model.check(&tracker, &gpus);
            }
            for (entry, expected) in model.0.iter().filter(|(entry, _)| entry.owned) {
                let mut bytes = vec![0; entry.size_bytes];
                tracker.read(entry.device_address, &mut bytes)?;
                prop_assert_eq!(&bytes, expected);
            }
            Ok(())
        });
        outcome.unwrap();
        Ok(())
    });
}

#[test]
fn foreign_memory_is_copied_and_printed_but_never_freed() {
    on(&["radeon"], |runtime| {
        let gpu = runtime.gpu()?;
        let (vram, locked) = (
            gpu.default_pool()?.allocate(5)?,
            Locked::new(b"hello".to_vec(), &[gpu])?,
        );
        let host = locked.slice().bytes().unwrap().as_ptr().expose_provenance();
        let tracker = Tracker::new();
        // SAFETY: both entries are true, and the host buffer is only read.
        unsafe {
            tracker.add(Entry::device(gpu, vram.address(), 5))?;
            tracker.add(Entry::host(gpu, host, locked.address(), 5))?;
        }
        tracker.copy(vram.address(), host, 5)?;
        assert_error!(tracker.free(vram.address()), Error::NotOwned(_));
        let row = format!("{:#x} - 5 GPU:0 Device no -1 0x0", vram.address());
        assert!(
            tracker
                .to_string()
                .lines()
                .any(|line| line.split_whitespace().eq(row.split(' '))),
            "{tracker}"
        );

        let before = vram_used(runtime)?;
        tracker.allocate(gpu, 8 * MIB, Residence::Device)?;
        assert_eq!(tracker.reset(gpu), 3);
        assert_eq!(vram_used(runtime)?, before);
        assert_eq!(vram.to_vec()?, b"hello");
        Ok(())
    });
}

#[test]
fn opposite_copies_and_a_free_can_race() {
    on(&["radeon"], |runtime| {
        let (gpu, tracker) = (runtime.gpu()?, &Tracker::new());
        let allocate = || {
            tracker
                .allocate(gpu, MIB, Residence::Host)
                .unwrap()
                .unwrap()
        };
        let (first, second) = (allocate(), allocate());
        let (sender, copied) = mpsc::channel();
        thread::scope(|scope| {
            for (to, from) in [(first, second), (second, first)] {
                let sender = sender.clone();
                scope.spawn(move || {
                    while tracker.copy(to, from, MIB).is_ok() {
                        sender.send(()).unwrap();
                    }
                    assert_error!(tracker.copy(to, from, MIB), Error::NotTracked(_));
                });
            }
            assert_eq!(copied.iter().take(200).count(), 200);
            tracker.free(first)
        })
    });
}
