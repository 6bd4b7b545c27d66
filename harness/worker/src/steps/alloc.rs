//! `alloc` and `create`.

use hsa_stress_model::Discrepancy;
use hsa_stress_model::allowance::{Cost, VRAM_BLOCK_BYTES};
use hsa_stress_model::machine::{MemoryId, Place};
use hsa_stress_model::object::{Backing, Block, Extent, Extras, Handle, Object};
use hsa_stress_model::pattern::{Cover, Stamp};
use hsa_stress_model::plan::{Context, Planned};
use hsa_stress_model::signature::{Flaw, MemoryKind};
use hsa_stress_model::table::Table;
use hsa_stress_scenario::op::{Alloc, HandleType};
use hsa_stress_scenario::{Call, Check, Op, Size, Sizes, Status, Via};

use crate::hsa::Reply;
use crate::runner::{Runner, Site, status_of};
use crate::world::Uses;
use crate::{Flow, Stop, cpu, lock};

/// The sizes of the objects that one step makes.
pub struct SizeSource<'k> {
    sizes: &'k Sizes,
    fixed_bytes: Option<u64>,
    memory: MemoryId,
    /// What was free as the step began.
    free_bytes: u64,
    /// What a size drawn from a range is rounded to.
    unit_bytes: u64,
}

impl Runner<'_> {
    /// What is free in a memory now, as far as anything says.
    pub fn free_bytes(&self, memory: MemoryId) -> u64 {
        let world = self.world;
        let size = world.machine.memories[memory].size_bytes;
        let on_gpu = |gpu| {
            self.runtime_free_bytes(gpu)
                .or_else(|| self.driver_free_bytes(gpu))
        };
        let free = world.gpu_of(memory).and_then(on_gpu).unwrap_or(size);
        if world.machine.owner(memory).uses_host_ram {
            free.min(world.budget.host_left())
        } else {
            free
        }
    }

    /// One size in bytes, measured in a memory.
    pub fn bytes_of(&self, size: Size, memory: MemoryId) -> u64 {
        let free = if size.follows_free_memory() {
            self.free_bytes(memory)
        } else {
            0
        };
        self.world.machine.bytes(size, memory, free)
    }

    #[inline(always)]
    pub fn size_source<'k>(
        &self,
        step: &Planned,
        sizes: &'k Sizes,
        memory: MemoryId,
    ) -> SizeSource<'k> {
        let follows = step.fixed_bytes.is_none()
            && sizes
                .written()
                .iter()
                .any(|size| size.follows_free_memory());
        let in_granules = !matches!(step.step.op, Op::Alloc(_));
        SizeSource {
            sizes,
            fixed_bytes: step.fixed_bytes,
            memory,
            free_bytes: if follows { self.free_bytes(memory) } else { 0 },
            unit_bytes: if in_granules {
                self.world.machine.memories[memory].granule_bytes.max(1)
            } else {
                1
            },
        }
    }

    /// The size of a step's object number `index`.
    #[inline(always)]
    pub fn next_size(&mut self, source: &SizeSource, index: u64) -> u64 {
        let bytes = |size| {
            self.world
                .machine
                .bytes(size, source.memory, source.free_bytes)
        };
        match (source.fixed_bytes, source.sizes) {
            (Some(fixed), _) => fixed,
            (None, Sizes::One(size)) => bytes(*size),
            (None, Sizes::List(sizes)) => bytes(sizes[index as usize % sizes.len()]),
            (None, Sizes::Range(range)) => {
                let drawn = range.distribution.unwrap_or_default().draw(
                    bytes(range.min),
                    bytes(range.max),
                    &mut self.rng,
                );
                drawn
                    .div_ceil(source.unit_bytes)
                    .saturating_mul(source.unit_bytes)
            }
        }
    }

    #[inline]
    pub(super) fn make(&mut self, table: &mut Table, step: &Planned, keys: &Alloc) -> Flow {
        let place = step.place.expect("the planner places every allocation");
        let Some(count) = keys.objects() else {
            return self.until_refused(table, step, keys, place);
        };
        let sizes = self.size_source(step, &keys.size, place.memory);
        let group = &mut table.groups[step.makes];
        group.reserve(count as usize);
        for index in 0..count {
            let bytes = self.next_size(&sizes, index);
            if let Err(figures) = self.world.budget.admit(place.memory, bytes)
                && !self.is_hopeless(&step.context, place, bytes)
            {
                return Err(Stop::skip(format!(
                    "needs more memory: on line {}, {figures}",
                    self.line
                )));
            }
            if let Ok(object) = self.make_one(step, &step.context, keys, bytes) {
                group.push(object, self.line);
            }
        }
        Ok(())
    }

    /// Whether a request is there to be refused, and is so large that it takes nothing first.
    fn is_hopeless(&self, context: &Context, place: Place, bytes: u64) -> bool {
        let machine = self.world.machine;
        let beyond_ram = bytes > machine.ram_bytes && !context.may_succeed();
        place.via != Via::System && (bytes > machine.memories[place.memory].max_bytes || beyond_ram)
    }

    /// Makes one block or handle, and checks it.
    #[inline(always)]
    pub(super) fn make_one(
        &mut self,
        step: &Planned,
        context: &Context,
        keys: &Alloc,
        bytes: u64,
    ) -> Reply<Object> {
        let place = step.place.expect("the planner places every allocation");
        let object = match step.step.op {
            Op::Create(_) => self.create(context, keys, place, bytes),
            _ => self.allocate(context, place, bytes, keys.flag_bits()),
        }?;
        self.world.budget.take(place.memory, bytes);
        Ok(object)
    }

    #[inline(always)]
    fn allocate(
        &mut self,
        context: &Context,
        place: Place,
        bytes: u64,
        flags: u32,
    ) -> Reply<Object> {
        let (world, memory) = (self.world, place.memory);
        let gpu = world.gpu_of(memory);
        let kind = match gpu {
            _ if place.via == Via::System => MemoryKind::System,
            None => MemoryKind::Host,
            // A request with a flag gets a buffer of its own.
            Some(_)
                if world.fragments
                    && (1..=VRAM_BLOCK_BYTES).contains(&bytes)
                    && flags & world.contract.pool_flags == 0 =>
            {
                MemoryKind::VramFragment
            }
            Some(_) => MemoryKind::Vram,
        };
        let call = if place.via == Via::Region {
            Call::RegionAllocate
        } else {
            Call::PoolAllocate
        };
        let site = Site::new(call, kind, [bytes, flags.into()], bytes);
        let reply = match place.via {
            Via::Pool => {
                self.call_making(context, site, |hsa| hsa.pool_allocate(memory, bytes, flags))
            }
            Via::Region => {
                self.call_making(context, site, |hsa| hsa.region_allocate(memory, bytes))
            }
            Via::System => cpu::map_pages(bytes).map_err(|_| Status::OUT_OF_RESOURCES),
        };
        if place.via != Via::System {
            self.trace(Some(place.agent), reply.unwrap_or(0), status_of(&reply));
        }
        let extent = Extent {
            address: reply?,
            bytes,
        };

        self.check_alignment(
            site,
            extent.address,
            world.machine.memories[memory].alignment_bytes,
        );
        let listed = self.enter(site, extent);
        world.account(|allowance| match (kind, gpu) {
            (MemoryKind::VramFragment, Some(gpu)) => allowance.charge_fragment(gpu, memory, extent),
            _ => allowance.charge(Cost::buffer(gpu, bytes)),
        });
        let (memory, via, cover, sound) = (
            memory as u16,
            place.via,
            Cover::Nothing,
            listed && bytes > 0,
        );
        let extras = (flags != 0).then(|| {
            Box::new(Extras {
                flagged: true,
                ..Extras::default()
            })
        });
        let mut object = Object::Block(Block {
            extent,
            identity: 0,
            extras,
            memory,
            via,
            kind,
            cover,
            listed,
            sound,
        });
        if world.inspects() {
            self.inspect_new(site, &mut object);
        }
        Ok(object)
    }

    #[inline(never)]
    fn inspect_new(&mut self, site: Site, object: &mut Object) {
        if let Object::Block(block) = object {
            self.check_usable(site, block);
            self.query_block(block);
            self.query_gpus(block);
        }
        self.refresh(object);
    }

    #[inline(always)]
    pub(super) fn check_alignment(&self, site: Site, address: u64, alignment: u64) {
        if address & alignment.saturating_sub(1) != 0 {
            let wrong = Discrepancy::new(
                Flaw::Misaligned,
                format!("a multiple of {alignment}"),
                format!("{address:#x}"),
            );
            self.flag(Check::Alignment, site, wrong);
        }
    }

    /// Puts a new range in the ledger. Returns false if it overlaps a live one.
    #[inline(always)]
    pub(super) fn enter(&self, site: Site, extent: Extent) -> bool {
        if !self.world.keeps_ledger() {
            return true;
        }
        let entered = lock(&self.world.state.ledger).insert(extent.range());
        entered
            .map_err(|other| self.flag_overlap(site, extent, other))
            .is_ok()
    }

    #[cold]
    pub(super) fn flag_overlap(&self, site: Site, new: Extent, other: std::ops::Range<u64>) {
        let actual = format!("{:#x?} overlaps {other:#x?}, which is live", new.range());
        self.flag(
            Check::Overlap,
            site,
            Discrepancy::new(Flaw::Overlaps, "a range apart from every live one", actual),
        );
    }

    fn create(
        &mut self,
        context: &Context,
        keys: &Alloc,
        place: Place,
        bytes: u64,
    ) -> Reply<Object> {
        let (world, flags, pinned) = (
            self.world,
            keys.flag_bits(),
            keys.handle_type == Some(HandleType::Pinned),
        );
        let site = Site::new(Call::Create, MemoryKind::Vmem, [bytes, flags.into()], bytes);
        let reply = self.call_making(context, site, |hsa| {
            hsa.create(place.memory, bytes, pinned, flags)
        });
        self.trace(Some(place.agent), reply.unwrap_or(0), status_of(&reply));
        let value = reply?;
        let cost = Cost::buffer(world.gpu_of(place.memory), bytes);
        world.account(|allowance| allowance.charge(cost));
        let handle = Handle {
            value,
            backing: Backing::new(place.memory, bytes, Stamp::default(), cost),
            pinned: Some(pinned),
        };
        if world.use_handle(value, |uses| uses.references += 1) != Uses::default() {
            let actual = format!("handle {value:#x}, which is live");
            self.flag(
                Check::Overlap,
                site,
                Discrepancy::new(Flaw::Overlaps, "a handle apart from every live one", actual),
            );
            handle.backing.state().forfeit = true;
        }
        self.query_handle(&handle);
        Ok(Object::Handle(handle))
    }
}
