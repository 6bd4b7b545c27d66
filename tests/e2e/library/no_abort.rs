//! Safe code gets errors, and never one of the assertions that Debian's builds of ROCr keep.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::{iter, mem};

use hsa_mem::managed::{Access, Managed};
use hsa_mem::vmem::{Handle, Mapping, Reservation};
use hsa_mem::{
    AllocFlags, Allocation, DmabufFlags, Error, Locked, Memory, MemoryType, Permission, Result,
    Runtime, Signal,
};
use proptest::collection::vec;
use proptest::prelude::any;
use rustix::process::{Resource, getrlimit, setrlimit};

use super::{MIB, THREE_GPUS, in_emulator, on, seeded};

const SIZES: [usize; 6] = [0, 1, 4096, 5000, 2 * MIB, 4 * MIB];
const OPERATIONS: usize = 17;
const CASES: u32 = 20;

/// An operation, and three numbers that choose its operands.
type Step = (usize, [u8; 3]);

#[derive(Default)]
struct Owned<'rt> {
    blocks: Vec<Allocation<'rt>>,
    locks: Vec<Locked<'rt>>,
    managed: Vec<Managed<'rt>>,
    handles: Vec<Handle<'rt>>,
    mappings: Vec<Mapping<'rt>>,
}

fn pick<T>(items: &mut [T], choice: usize) -> Result<&mut T> {
    let index = choice % items.len().max(1);
    items.get_mut(index).ok_or(Error::NoPool)
}

fn drop_one<T>(items: &mut Vec<T>, choice: usize) {
    if choice < items.len() {
        items.swap_remove(choice);
    }
}

impl<'rt> Owned<'rt> {
    /// Makes any call with any operands, however little sense they make together.
    fn perform(
        &mut self,
        runtime: &'rt Runtime,
        range: Option<&Reservation<'rt>>,
        step: Step,
    ) -> Result<()> {
        let (operation, [a, b, c]) = (step.0, step.1.map(usize::from));
        let agent = *pick(&mut Vec::from_iter(runtime.agents()), a)?;
        let pool = *pick(&mut Vec::from_iter(agent.pools()), b)?;
        let size = SIZES[c % SIZES.len()];
        match operation {
            0 => self.blocks.push(pool.allocate(size)?),
            1 => self
                .blocks
                .push(pool.allocate_with(size, AllocFlags::from_bits_retain(a as u32 / 16))?),
            2 => pick(&mut self.blocks, b)?.allow_access(&[agent])?,
            3 => {
                let flags = DmabufFlags::from_bits_retain(c as u64 % 2);
                let dmabuf = pick(&mut self.blocks, b)?.export_dmabuf_with(flags)?;
                let (_first, mut second) = (dmabuf.map(agent)?, dmabuf.map(agent)?);
                runtime.pointer_info(second.address())?;
                second.write_at(0, &[1])?;
            }
            4 => _ = pick(&mut self.blocks, b)?.export_ipc()?,
            5 => self.locks.push(Locked::new(vec![0; size], &[agent])?),
            6 => self.managed.push(Managed::new(runtime, size)?),
            7 => {
                let managed = pick(&mut self.managed, b)?;
                _ = managed.set_access(agent, [Access::None, Access::InPlace][c % 2]);
                managed.prefetch(agent)?;
                managed.prefetch_location()?;
            }
            8 => self
                .handles
                .push(Handle::new(pool, size, MemoryType(a as u32 / 100))?),
            9 => self.handles.push(Handle::new(
                runtime.gpu()?.default_pool()?,
                2 * MIB,
                MemoryType::NONE,
            )?),
            10 => self.mappings.push(
                range
                    .ok_or(Error::NoPool)?
                    .map(a * MIB, pick(&mut self.handles, b)?)?,
            ),
            11 => pick(&mut self.mappings, b)?.set_access(agent, Permission(c as u32 % 5))?,
            12 => _ = pick(&mut self.mappings, b)?.allow_cpu_access()?,
            13 => self.handles.push(pick(&mut self.mappings, b)?.retain()?),
            14 => {
                let shared = pick(&mut self.handles, b)?.export()?;
                self.handles.push(Handle::import(runtime, &shared)?);
            }
            15 => {
                let handles = self.handles.iter().map(|handle| handle.raw().0 as usize);
                let owners = (self.blocks.iter().map(Memory::address))
                    .chain(self.locks.iter().map(Memory::address))
                    .chain(self.managed.iter().map(Memory::address))
                    .chain(self.mappings.iter().map(Memory::address));
                for address in owners.chain(handles).chain(range.map(Reservation::address)) {
                    runtime.pointer_info(address + size)?;
                }
            }
            _ => {
                drop_one(&mut self.blocks, a % 8);
                drop_one(&mut self.locks, b % 8);
                drop_one(&mut self.managed, c % 8);
                drop_one(&mut self.handles, a / 32);
                drop_one(&mut self.mappings, b / 32);
            }
        }
        Ok(())
    }
}

/// Takes every free descriptor but `spare`.
fn take_descriptors(spare: usize) -> Vec<File> {
    let mut files = Vec::from_iter(iter::from_fn(|| File::open("/dev/null").ok()));
    files.truncate(files.len().saturating_sub(spare));
    files
}

/// Runs random steps. With `scarce`, every third one finds 0, 1 or 2 descriptors free.
fn survives(profiles: &[&str], scarce: bool) {
    on(profiles, |runtime| {
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = Some(256);
        setrlimit(Resource::Nofile, limit).unwrap();
        let range = Reservation::new(runtime, 256 * MIB).ok();
        let succeeded = RefCell::new(BTreeSet::new());
        let run = |steps: Vec<Step>| {
            let mut owned = Owned::default();
            for (index, step) in steps.into_iter().enumerate() {
                let _taken = (scarce && index % 3 == 0).then(|| take_descriptors(index / 3 % 3));
                // After an abort, the last line names the step.
                eprintln!("{step:?}");
                if owned.perform(runtime, range.as_ref(), step).is_ok() {
                    succeeded.borrow_mut().insert(step.0);
                }
            }
            Ok(())
        };
        let steps = vec((0..OPERATIONS, any::<[u8; 3]>()), 150);
        seeded(CASES).run(&steps, run).unwrap();
        // Steps that all failed early would prove nothing. IPC and CPU access depend on the setup.
        let (succeeded, ipc_and_cpu_access) = (succeeded.take(), [4, 12]);
        let mut needed =
            (0..OPERATIONS).filter(|operation| !ipc_and_cpu_access.contains(operation));
        assert!(
            range.is_none() || needed.all(|operation| succeeded.contains(&operation)),
            "{succeeded:?}"
        );
        Ok(())
    });
}

#[test]
fn random_calls_never_abort() {
    survives(&[THREE_GPUS, "apu", "small-bar"], false);
}

#[test]
fn random_calls_never_abort_for_want_of_descriptors() {
    survives(&[THREE_GPUS], true);
}

#[test]
fn the_runtime_stops_and_restarts_with_anything_forgotten() {
    in_emulator(&["radeon"], |_| {
        // Mappings come last, since one that is forgotten keeps ROCr from stopping.
        for forget_mapping in [false, false, true, true] {
            let runtime = Runtime::new()?;
            let (gpu, pool) = (runtime.gpu()?, runtime.gpu()?.default_pool()?);
            let block = Box::leak(Box::new(pool.allocate(MIB)?));
            block.write_at(0, b"works")?;
            assert!(block.to_vec()?.starts_with(b"works"));
            mem::forget((
                Signal::new(&runtime, 1)?,
                Locked::new(vec![0; 100], &[gpu])?,
                Managed::new(&runtime, MIB)?,
            ));
            if runtime.api().has("hsa_amd_vmem_map") {
                mem::forget(Box::leak(Box::new(block.export_dmabuf()?)).map(gpu)?);
                let range = Reservation::new(&runtime, 2 * MIB)?;
                let handle = Handle::new(pool, 2 * MIB, MemoryType::NONE)?;
                if forget_mapping {
                    mem::forget(range.map(0, &handle)?);
                }
                mem::forget((range, handle));
            }
            runtime.shut_down()?;
        }
        Ok(())
    });
}
