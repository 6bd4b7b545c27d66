//! Asks the runtime about what the model knows.

use hsa_stress_scenario::{Call, Check, Grain, Via};

use super::content::gpus_of;
use crate::PAGE_BYTES;
use crate::action::{Executor, Probe, Site};
use crate::allowance::VRAM_BLOCK_BYTES;
use crate::circumstance::Circumstance;
use crate::object::{Block, Extent, Handle, Import, Mapping};
use crate::pointer::{Fact, PointerType};
use crate::run::Run;
use crate::signature::MemoryKind;

pub(super) fn ask(run: &mut Run<impl Executor>, kind: MemoryKind, address: u64, facts: &[Fact]) {
    if run.world.runs(Check::Query) {
        let site = Site::at(Call::PointerInfo, kind, address);
        run.executor.probe(site, Probe::PointerInfo(address, facts));
    }
}

/// Whether the byte past an object may be asked about. ROCr can abort over an address that it is
/// giving to another thread, as it never gives a guard page. The scenario may race that; a check must not.
fn may_ask_past(run: &mut Run<impl Executor>, may_have_guard: bool) -> bool {
    let is_guarded = may_have_guard && run.world.has_guard_pages();
    let may_ask = is_guarded || run.is_alone();
    if !may_ask && run.world.runs(Check::Query) {
        run.not_checked(Check::Query, || {
            "the byte past an object with no guard page was not asked about, since another \
             thread may be given it"
                .into()
        });
    }
    may_ask
}

/// Asks about a live block at its base, inside it, at its last byte and just past it, and then
/// which GPUs have it mapped.
pub fn block(run: &mut Run<impl Executor>, block: &mut Block) {
    let (extent, extras) = (block.extent, block.extras());
    match block.kind {
        _ if !block.sound => return,
        MemoryKind::Shared => return view(run, block),
        MemoryKind::System => {
            let (offset, fact) = match extras.locks.last() {
                None => (0, (!extras.maybe_others).then_some(Fact::Vacant)),
                Some(lock) if extras.locks.iter().all(|it| it.part == lock.part) => {
                    (lock.part.start, Some(Fact::Locked))
                }
                // Which of several locks that overlap answers for an address is not said.
                Some(_) => (0, None),
            };
            return ask(run, block.kind, extent.address + offset, fact.as_slice());
        }
        _ => {}
    }
    let memory = &run.world.machine.memories[block.memory()];
    let rounded = extent.bytes.next_multiple_of(memory.granule_bytes.max(1));
    let mut facts = vec![
        Fact::Type(PointerType::Allocated, "a live allocation"),
        Fact::Base(extent.address),
        Fact::Size(extent.bytes, rounded),
        Fact::Userdata(extras.userdata),
        Fact::Owner(memory.owner),
        Fact::Registered(true),
    ];
    facts.extend((block.kind == MemoryKind::Host).then_some(Fact::HostBase(extent.address)));
    let grain = memory.grain.filter(|_| !extras.flagged);
    facts.extend(grain.map(|grain| Fact::Coarse(grain == Grain::Coarse)));
    for offset in [0, extent.bytes / 2, extent.bytes - 1] {
        ask(run, block.kind, extent.address + offset, &facts);
    }
    if extent.bytes < rounded || may_ask_past(run, true) {
        let facts = [Fact::PastBlock(extent, rounded)];
        ask(run, block.kind, extent.end(), &facts);
    }
    if run.world.runs(Check::Query) || run.world.runs(Check::Access) {
        gpus(run, block);
    }
}

/// Asks about an imported block. Only an IPC handle tells the runtime where in a buffer that lies.
fn view(run: &mut Run<impl Executor>, block: &Block) {
    let (Extent { address, bytes }, gpus) = (block.extent, gpus_of(run.world.machine, block));
    let mut ask = |facts: &[Fact]| ask(run, MemoryKind::Shared, address, facts);
    let is_attached = matches!(block.extras().import, Some(Import::Ipc(_)));
    if is_attached {
        ask(&[
            Fact::Imported,
            Fact::Base(address),
            Fact::Size(bytes, bytes),
        ]);
        ask(&[Fact::Type(PointerType::Ipc, "type Ipc")]);
    } else {
        ask(&[Fact::Type(PointerType::Graphics, "type Graphics")]);
    }
    ask(&[Fact::Gpus(
        &gpus,
        is_attached && !block.extras().maybe_others,
    )]);
}

/// Checks which GPUs have a block mapped. Where one that should has not, the model follows the
/// runtime, so that no later check makes that GPU fault.
fn gpus(run: &mut Run<impl Executor>, block: &mut Block) {
    let (machine, address) = (run.world.machine, block.extent.address);
    let mut granted = gpus_of(machine, block);
    // Fragments of one buffer share their GPUs, and regions map to every GPU that they can.
    let shares = block.kind == MemoryKind::VramFragment || block.via != Via::Pool;
    let facts = [Fact::Gpus(
        &granted,
        !shares && !block.extras().maybe_others,
    )];
    let unit = match block.kind {
        MemoryKind::Host => PAGE_BYTES,
        _ => VRAM_BLOCK_BYTES,
    };
    let odd = !block.extent.bytes.is_multiple_of(unit);
    let site = Site::at(Call::PointerInfo, block.kind, address).under(Circumstance::OddSize, odd);
    if !run
        .executor
        .probe(site, Probe::PointerInfo(address, &facts))
    {
        let listed = run.executor.mapped_gpus(site, address);
        granted.retain(|gpu| listed.contains(gpu));
        let extras = block.extras_mut();
        (extras.gpus, extras.maybe_others) = (Some(granted), true);
        let owner = machine.gpu_of(block.memory());
        block.sound = owner.is_none_or(|owner| listed.contains(&owner));
    }
}

/// Checks a handle's pool and type.
pub fn handle(run: &mut Run<impl Executor>, handle: &Handle) {
    // ROCr reads its table of handles without a lock here. The scenario may race it; a check
    // must not.
    if run.world.runs(Check::Query) && run.may_check(Check::Query, "a handle's properties") {
        let imported = handle.backing.state().imported;
        let kind = if imported {
            MemoryKind::Shared
        } else {
            MemoryKind::Vmem
        };
        let probe = Probe::Properties {
            handle: handle.value,
            pool: handle.backing.memory,
            imported,
            pinned: handle.pinned,
        };
        run.executor
            .probe(Site::at(Call::HandleProperties, kind, handle.value), probe);
    }
}

/// Asks about a reserved or mapped address, on releases that describe them.
pub(super) fn ask_vmem(run: &mut Run<impl Executor>, address: u64, facts: &[Fact]) {
    if run.world.contract.describes_vmem {
        ask(run, MemoryKind::Vmem, address, facts);
    }
}

/// Asks about a mapping at its first and its last byte.
pub fn mapping(run: &mut Run<impl Executor>, mapping: &Mapping) {
    let extent = mapping.extent;
    let facts = [
        Fact::Type(PointerType::Mapped, "a vmem mapping"),
        Fact::MappingBase(extent.address),
        Fact::Size(extent.bytes, extent.bytes),
        Fact::Owner(run.world.machine.memories[mapping.backing.memory].owner),
        Fact::Registered(true),
    ];
    ask_vmem(run, extent.address, &facts);
    ask_vmem(run, extent.end() - 1, &facts);
}

/// Asks about a reserved address, unless something is mapped there, or another thread may map it.
pub fn reserved(run: &mut Run<impl Executor>, address: u64) {
    let is_free = run.world.contract.describes_vmem
        && run.may_check(Check::Query, "the unmapped parts of a reservation")
        && !run.state().mapped.holds(address);
    let reservation = run.state().reservation_at(address);
    if let Some(reservation) = reservation.filter(|_| is_free) {
        let facts = [
            Fact::Type(PointerType::Reserved, "a reserved address"),
            Fact::HostBase(reservation.extent.address),
            Fact::Size(reservation.extent.bytes, reservation.extent.bytes),
            Fact::Registered(reservation.registered),
        ];
        ask_vmem(run, address, &facts);
    }
}

/// Asks about a reservation at its first and its last byte, and just past it.
pub fn reservation(run: &mut Run<impl Executor>, range: Extent) {
    reserved(run, range.address);
    reserved(run, range.end() - 1);
    let within = run.state().reservation_at(range.address);
    if run.world.contract.describes_vmem
        && may_ask_past(run, within.is_some_and(|it| it.registered))
    {
        ask_vmem(run, range.end(), &[Fact::PastReservation(range.address)]);
    }
}
