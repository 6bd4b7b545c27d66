//! Moves on reservations, handles and mappings.

use std::collections::BTreeMap;

use hsa_stress_model::machine::AgentId;
use hsa_stress_model::plan::KERNEL_COPY_BYTES;
use hsa_stress_scenario::op::{CopyKeys, HandleType, Map, Reserve, SetAccess};
use hsa_stress_scenario::{Kind, Need, Offset, Op, Permission, ReserveFlag, Size, Via};
use rand::RngExt;

use super::Generator;
use super::object::{Live, Mark};
use super::style::{NamedPlace, agents, sources};

/// The most handles in one group. Each mapping costs the runtime several driver calls.
const MOST_HANDLES: u64 = 64;

/// The keys that map handles at an offset.
pub fn map_keys(mapping: &Live, handles: &Live, reservation: &Live, offset: u64) -> Map {
    Map {
        name: mapping.name.clone(),
        handle: handles.all(),
        at: reservation.all(),
        offset: (offset != 0).then_some(Offset::At(Size::bytes(offset))),
        size: None,
    }
}

impl Generator<'_> {
    /// A pool that handles can come from: one of the case's, if it has any on a GPU.
    pub(super) fn handle_source(&mut self) -> Option<NamedPlace> {
        self.has(Need::Vmem)?;
        let suits = |&(place, _): &NamedPlace| place.via == Via::Pool && self.is_gpu(place.agent);
        let own: Vec<NamedPlace> = self.style.sources.iter().copied().filter(suits).collect();
        let first = sources(self.machine, self.gpus).into_iter().find(suits);
        self.any(&own).or(first)
    }

    pub(super) fn granule(&self, (place, _): NamedPlace) -> u64 {
        self.machine.memories[place.memory].granule_bytes.max(1)
    }

    pub(super) fn reserve(&mut self) -> Option<()> {
        let source = self.handle_source()?;
        let bytes = self.bytes().next_multiple_of(self.granule(source));
        self.reserve_for(bytes).map(drop)
    }

    /// Makes a reservation of `bytes`, or of a few times as much.
    fn reserve_for(&mut self, bytes: u64) -> Option<Live> {
        let (place, _) = self.handle_source()?;
        let bytes = bytes * self.any(&[1, 1, 2, 3, 8])?;
        let reservation = self.describe(Kind::Reservation, place, bytes, 1);
        let align = Size::bytes(1 << self.rng.random_range(12..=30));
        let align = self.has(Need::AlignedReserve).and(self.maybe(&[align]));
        let flags = (self.has(Need::UnregisteredReserve))
            .filter(|()| align.is_none() || self.style.aligns_unregistered)
            .and_then(|()| self.maybe(&[ReserveFlag::NO_REGISTER]));
        let keys = Reserve {
            name: reservation.name.clone(),
            size: bytes.into(),
            count: None,
            align,
            flags: flags.map(Into::into),
        };
        self.step(Op::Reserve(keys), Some(&reservation));
        self.objects.push(reservation.clone());
        Some(reservation)
    }

    pub(super) fn create(&mut self) -> Option<()> {
        let source = self.handle_source()?;
        let bytes = self.bytes().next_multiple_of(self.granule(source));
        let count = self.make_room(bytes)?.min(MOST_HANDLES);
        let mut handles = self.describe(Kind::Handle, source.0, bytes, count);
        handles.marks.insert(Mark::Vmem);
        let mut keys = self.keys(&handles, source);
        keys.handle_type = self.maybe(&[HandleType::Pinned]);
        self.step(Op::Create(keys), Some(&handles));
        self.objects.push(handles);
        Some(())
    }

    /// The offsets at which `bytes` would fit in a reservation: beside a mapping, or at an end.
    fn gaps(&self, reservation: &Live, bytes: u64) -> Vec<u64> {
        let sites = self.objects.iter().filter_map(|it| it.site.as_ref());
        let taken = Vec::from_iter(sites.filter(|s| s.0 == reservation.name).map(|s| &s.1));
        let ends = taken.iter().map(|it| it.start).chain([reservation.bytes]);
        let starts = taken.iter().map(|it| it.end).chain([0]);
        let clear = |&start: &u64| {
            let end = start + bytes;
            end <= reservation.bytes && taken.iter().all(|t| end <= t.start || t.end <= start)
        };
        starts
            .chain(ends.filter_map(|end| end.checked_sub(bytes)))
            .filter(clear)
            .collect()
    }

    /// Maps handles. Those that are mapped already get an alias.
    pub(super) fn map(&mut self) -> Option<()> {
        let handles = self.obtain(Kind::Handle, Live::is_whole)?;
        let granule = self.granule((handles.place, None));
        let some = granule * self.rng.random_range(1..=handles.bytes / granule);
        let each = if self.one_in(8) { some } else { handles.bytes };
        let bytes = each * handles.count;
        let roomy = self.find(|object| object.kind == Kind::Reservation);
        let roomy = roomy.filter(|reservation| !self.gaps(reservation, bytes).is_empty());
        let reservation = roomy.or_else(|| self.reserve_for(bytes))?;
        let offset = self.any(&self.gaps(&reservation, bytes))?;
        let mapping = Live {
            bytes: each,
            site: Some((reservation.name.clone(), offset..offset + bytes)),
            ..self.derive(Kind::Mapping, &handles)
        };
        let mut keys = map_keys(&mapping, &handles, &reservation, offset);
        keys.size = (each != handles.bytes).then_some(Size::bytes(each));
        self.step(Op::Map(keys), Some(&handles));
        self.objects.push(mapping);
        Some(())
    }

    pub(super) fn set_access(&mut self) -> Option<()> {
        let mapping = self.obtain(Kind::Mapping, |_| true)?;
        // Taking the CPU's access away unmaps its pages, and another thread could take their place.
        let suits = |&agent: &AgentId| {
            self.machine.can_reach(agent, mapping.place.memory)
                && (self.is_gpu(agent) || !self.setting.threads)
        };
        let mut able = Vec::from_iter(agents(self.machine, self.gpus).filter(suits));
        able.push(mapping.place.agent);
        let (mut access, mut users) = (BTreeMap::new(), Vec::new());
        for agent in self.some_of(&able) {
            let permission = self.maybe(Permission::ALL).unwrap_or(Permission::ReadWrite);
            access.insert(self.label(agent), permission);
            users.extend((permission == Permission::ReadWrite).then_some(agent));
        }
        // One call can leave out whole mappings of a row.
        let row_bytes = if mapping.is_whole() {
            mapping.bytes * mapping.count
        } else {
            0
        };
        let window = self.window(row_bytes, mapping.bytes);
        let is_all = window == Default::default();
        users.retain(|_| is_all);
        let keys = SetAccess {
            name: mapping.all(),
            access,
            separately: self.maybe(&[true]).filter(|_| mapping.count > 1 && is_all),
            offset: window.offset,
            size: window.size,
        };
        self.step(Op::SetAccess(keys), Some(&mapping));
        let on_gpu = users.iter().any(|&agent| self.is_gpu(agent));
        self.mark(&mapping, Mark::OnGpu, on_gpu);
        // Whether an agent that is not listed keeps its access depends on the release.
        let is_for_owner = users.contains(&mapping.place.agent);
        self.update(&mapping, |mapping| mapping.users = users);
        if is_for_owner && mapping.bytes >= KERNEL_COPY_BYTES && mapping.is_whole() {
            self.read_by_kernel(&mapping);
        }
        Some(())
    }

    /// The checks read a mapping by DMA. A translation that is left from an earlier mapping may show
    /// only in the shaders, so this has ROCr copy from it by a kernel too.
    fn read_by_kernel(&mut self, mapping: &Live) -> Option<()> {
        let source = self.handle_source();
        let source = source.filter(|(place, _)| place.agent == mapping.place.agent)?;
        let count = self.make_room(KERNEL_COPY_BYTES)?.min(mapping.count);
        // Making room may have ended it.
        self.find(|it| it.name == mapping.name && it.is_whole())?;
        let block = self.describe(Kind::Block, source.0, KERNEL_COPY_BYTES, count);
        self.step(Op::Alloc(self.keys(&block, source)), Some(&block));
        let keys = CopyKeys {
            from: mapping.all(),
            to: block.all(),
            how: None,
            offset: None,
            from_offset: None,
            size: None,
            chain: None,
        };
        self.step(Op::Copy(keys), Some(mapping));
        self.destroy(&block);
        Some(())
    }
}
