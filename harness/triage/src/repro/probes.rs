//! The one check that a program makes: for each flaw, the C that shows it, and when.

use hsa_stress_model::machine::AgentId;
use hsa_stress_model::signature::{Flaw, MemoryKind, Mismatch};
use hsa_stress_scenario::{AgentKind, Call, Grain, Permission};

use super::Program;
use super::objects::{Kind, Member};
use super::vmem::Stretch;

/// A point in an object's life.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    Made,
    /// A mapping's permissions have been set.
    Granted,
    /// Another step has acted on it.
    Used,
    /// It is about to be given back.
    Ending,
    Ended,
}

pub fn permission(permission: Permission) -> String {
    format!("HSA_ACCESS_PERMISSION_{}", permission.word().to_uppercase())
}

fn check(actual: impl AsRef<str>, relation: &str, expected: impl ToString) -> String {
    format!(
        "CHECK({}, {relation}, {});",
        actual.as_ref(),
        expected.to_string()
    )
}

impl Program<'_> {
    pub(super) fn seeks(&self, flaw: Flaw) -> bool {
        self.signature.mismatch == flaw.into()
    }

    /// Writes a line that checks for the bug.
    pub(super) fn probe(&mut self, line: &str) {
        self.probes += 1;
        self.code.line(line);
    }

    /// Whether an object is of the kind of memory that the finding names.
    fn concerns(&self, member: &Member) -> bool {
        let on_gpu = self.machine.owner(member.batch.place.memory).is_gpu();
        let kinds: &[MemoryKind] = match member.batch.kind {
            Kind::Block if on_gpu => &[MemoryKind::Vram, MemoryKind::VramFragment],
            Kind::Block => &[MemoryKind::Host],
            Kind::Pages => &[MemoryKind::System],
            Kind::Reservation | Kind::Handle | Kind::Mapping => &[MemoryKind::Vmem],
            _ => &[
                MemoryKind::Shared,
                MemoryKind::Vmem,
                MemoryKind::Vram,
                MemoryKind::VramFragment,
            ],
        };
        self.signature
            .memory
            .is_none_or(|kind| kinds.contains(&kind))
    }

    /// The same flaw after another vmem call would be another bug.
    fn is_due(&self, moment: Moment, member: &Member) -> bool {
        let now = (member.batch.kind, moment);
        match self.signature.call {
            Some(Call::Reserve | Call::ReserveAligned) => now == (Kind::Reservation, Moment::Made),
            Some(Call::Map) => now == (Kind::Mapping, Moment::Made),
            Some(Call::SetAccess) => now == (Kind::Mapping, Moment::Granted),
            Some(Call::Unmap) => now == (Kind::Mapping, Moment::Ended),
            _ => true,
        }
    }

    /// Writes the checks that are due for an object at a moment.
    pub(super) fn watch(&mut self, moment: Moment, member: &Member) {
        self.watch_content(moment, member);
        let lines = match self.signature.mismatch {
            Mismatch::Flaw(Flaw::Overlaps) => self.overlap(moment, member),
            Mismatch::Flaw(flaw)
                if (self.signature.call, self.signature.memory)
                    == (Some(Call::PointerInfo), Some(MemoryKind::Vmem)) =>
            {
                self.vmem_pointer_checks(flaw, moment, member)
            }
            Mismatch::Flaw(flaw) if self.concerns(member) && self.is_due(moment, member) => {
                match member.batch.kind {
                    Kind::Mapping => self.mapping_checks(flaw, moment, member),
                    _ => self.object_checks(flaw, moment, member),
                }
            }
            // The worker's own query is what crashed, hung or was refused.
            _ if self.signature.call == Some(Call::PointerInfo)
                && member.batch.kind == Kind::Block =>
            {
                let info = "&(hsa_amd_pointer_info_t){.size = sizeof(hsa_amd_pointer_info_t)}";
                let arguments = format!("{}, {info}, NULL, NULL, NULL", member.value);
                return self.call(Call::PointerInfo, &arguments, None);
            }
            _ => Vec::new(),
        };
        lines.iter().for_each(|line| self.probe(line));
    }

    fn overlap(
        &self,
        moment: Moment,
        Member {
            value, size, batch, ..
        }: &Member,
    ) -> Vec<String> {
        let (start, size) = match batch.kind {
            Kind::Block | Kind::Reservation => (value.clone(), size.as_str()),
            // Distinct handles must differ.
            Kind::Handle if self.signature.call == Some(Call::Create) => {
                (format!("(char *){value}.handle"), "1")
            }
            _ => return Vec::new(),
        };
        match moment {
            Moment::Made => vec![check(format!("track({start}, {size})"), "==", "NULL")],
            Moment::Ending => vec![format!("track({start}, 0);")],
            _ => Vec::new(),
        }
    }

    fn object_checks(&mut self, flaw: Flaw, moment: Moment, member: &Member) -> Vec<String> {
        let Member {
            value,
            size,
            batch,
            state,
            ..
        } = member;
        let memory = &self.machine.memories[batch.place.memory];
        let has_address = !batch.kind.is_descriptor() && batch.kind != Kind::Handle;
        let takes_memory = matches!(batch.kind, Kind::Block | Kind::Handle);
        let line = match (flaw, moment) {
            (Flaw::NullResult, Moment::Made) if batch.kind.is_descriptor() => check(value, ">=", 0),
            (Flaw::NullResult, Moment::Made) => check(batch.kind.presence(value).0, "!=", 0),
            (Flaw::UnusableResult | Flaw::Hole, Moment::Made) if has_address => {
                check(format!("is_mapped({value}, {size})"), "==", 1)
            }
            (Flaw::Misaligned, Moment::Made) if has_address => check(
                format!("(uintptr_t){value} % {}", memory.alignment_bytes),
                "==",
                0,
            ),
            (Flaw::Overcommitted, Moment::Made) if takes_memory => {
                let whole = format!(
                    "pool_info({}, HSA_AMD_MEMORY_POOL_INFO_SIZE)",
                    self.pool(batch.place.memory)
                );
                check(format!("granted_bytes += {size}"), "<=", whole)
            }
            (Flaw::RefusedEarly, Moment::Made) if batch.doubtful => {
                format!("granted_bytes += {size};")
            }
            (Flaw::Overcommitted | Flaw::RefusedEarly, Moment::Ending)
                if takes_memory && (batch.doubtful || flaw == Flaw::Overcommitted) =>
            {
                format!("granted_bytes -= {size};")
            }
            (Flaw::Denied, Moment::Made | Moment::Used) if batch.kind == Kind::Block => {
                check(format!("cpu_can(W_OK, {value})"), "==", 1)
            }
            (Flaw::Allowed, Moment::Made) if batch.kind == Kind::Reservation => {
                check(format!("cpu_can(R_OK, {value})"), "==", 0)
            }
            (Flaw::WrongCallback, Moment::Ending) if batch.kind == Kind::Block => {
                "callbacks = 0;".into()
            }
            (Flaw::WrongCallback, Moment::Ended) if batch.kind == Kind::Block && state.live => {
                check("callbacks", "==", u8::from(state.watched))
            }
            (Flaw::StillLive, Moment::Ended) if has_address => check(
                format!("info_at({value}, 0).type"),
                "==",
                "HSA_EXT_POINTER_TYPE_UNKNOWN",
            ),
            (Flaw::StillLive, Moment::Used) if batch.kind == Kind::Pages && state.locks == 0 => {
                check(
                    format!("info_at({value}, 0).type"),
                    "==",
                    "HSA_EXT_POINTER_TYPE_UNKNOWN",
                )
            }
            (_, Moment::Made | Moment::Used) if batch.kind == Kind::Block => {
                return self.pointer_checks(flaw, member);
            }
            _ => return Vec::new(),
        };
        vec![line]
    }

    /// What `hsa_amd_pointer_info` must say of a live block, at its first and its last byte.
    fn pointer_checks(&mut self, flaw: Flaw, member: &Member) -> Vec<String> {
        let Member {
            value,
            size,
            batch,
            state,
            ..
        } = member;
        let memory = &self.machine.memories[batch.place.memory];
        let (field, expected) = match flaw {
            Flaw::WrongType => ("type", "HSA_EXT_POINTER_TYPE_HSA".to_owned()),
            Flaw::WrongBase | Flaw::QueryAsBase => ("agentBaseAddress", value.clone()),
            Flaw::WrongSize | Flaw::RoundedSize => ("sizeInBytes", size.clone()),
            Flaw::WrongRegistered => ("registered", "1".to_owned()),
            Flaw::WrongOwner => ("agentOwner.handle", self.agent(memory.owner) + ".handle"),
            Flaw::WrongUserdata => (
                "userData",
                if state.tagged { value } else { "NULL" }.to_owned(),
            ),
            Flaw::WrongFlags => {
                let coarse = memory.grain == Some(Grain::Coarse);
                (
                    "global_flags & COARSE",
                    if coarse { "COARSE" } else { "0" }.to_owned(),
                )
            }
            Flaw::PastEnd | Flaw::SlackReported => {
                return vec![check(format!("is_part_of({value}, {size})"), "==", 0)];
            }
            Flaw::WrongAgents | Flaw::ExtraAgents => {
                let must = flaw == Flaw::WrongAgents;
                let granted =
                    |gpu: &AgentId| *gpu == memory.owner || state.access.contains_key(gpu);
                let gpus = self
                    .machine
                    .agents_of(AgentKind::Gpu)
                    .filter(|gpu| granted(gpu) == must);
                let listed = gpus.map(|gpu| format!("is_listed({value}, {})", self.agent(gpu)));
                return listed
                    .map(|listed| check(listed, "==", u8::from(must)))
                    .collect();
            }
            _ => return Vec::new(),
        };
        let offsets = ["0".to_owned(), format!("{size} - 1")];
        offsets
            .map(|at| check(format!("info_at({value}, {at}).{field}"), "==", &expected))
            .into()
    }

    /// What `hsa_amd_pointer_info` must say of a reservation or a mapping.
    fn vmem_pointer_checks(&mut self, flaw: Flaw, moment: Moment, member: &Member) -> Vec<String> {
        let Member {
            value, size, batch, ..
        } = member;
        let kind = |name| format!("HSA_EXT_POINTER_TYPE_{name}");
        let (field, relation, expected) = match (batch.kind, moment, flaw) {
            (Kind::Reservation, Moment::Made, Flaw::PastEnd) => {
                return vec![check(
                    format!("info_at({value}, {size}).hostBaseAddress"),
                    "!=",
                    value,
                )];
            }
            (Kind::Reservation, Moment::Made, Flaw::WrongType)
            | (Kind::Mapping, Moment::Ended, Flaw::WrongType) => {
                ("type", "==", kind("RESERVED_ADDR"))
            }
            (Kind::Reservation, Moment::Made, Flaw::WrongBase) => {
                ("hostBaseAddress", "==", value.clone())
            }
            (Kind::Reservation, Moment::Ended, Flaw::StillLive) => {
                ("type", "!=", kind("RESERVED_ADDR"))
            }
            (Kind::Mapping, Moment::Made, Flaw::WrongType) => ("type", "==", kind("HSA_VMEM")),
            (Kind::Mapping, Moment::Made, Flaw::WrongSize)
            | (Kind::Reservation, Moment::Made, Flaw::WrongSize) => {
                ("sizeInBytes", "==", size.clone())
            }
            (
                Kind::Mapping,
                Moment::Made,
                Flaw::WrongBase | Flaw::QueryAsBase | Flaw::WrongOwner | Flaw::WrongRegistered,
            ) => return self.pointer_checks(flaw, member),
            _ => return Vec::new(),
        };
        vec![check(
            format!("info_at({value}, {size} - 1).{field}"),
            relation,
            expected,
        )]
    }

    fn mapping_checks(&mut self, flaw: Flaw, moment: Moment, member: &Member) -> Vec<String> {
        let Member {
            value,
            size,
            batch,
            state,
            ..
        } = member;
        let granted = |agent: AgentId| {
            let set = state
                .access
                .get(&agent)
                .copied()
                .filter(|_| moment != Moment::Ended);
            set.unwrap_or(Permission::None)
        };
        let cpu = self.machine.agents_of(AgentKind::Cpu).map(granted).max();
        let cpu = cpu.unwrap_or(Permission::None);
        let cpu_can =
            |mode, can: bool| check(format!("cpu_can({mode}, {value})"), "==", u8::from(can));
        match (flaw, moment) {
            (_, Moment::Used | Moment::Ending) => Vec::new(),
            (Flaw::Hole, _) => vec![check(format!("is_mapped({value}, {size})"), "==", 1)],
            (Flaw::Denied, _) if cpu.reads() => {
                vec![cpu_can(if cpu.writes() { "W_OK" } else { "R_OK" }, true)]
            }
            (Flaw::Allowed, _) if !cpu.writes() => {
                vec![cpu_can(if cpu.reads() { "W_OK" } else { "R_OK" }, false)]
            }
            (Flaw::WrongPermission, Moment::Made | Moment::Granted)
            | (Flaw::StillLive, Moment::Ended) => {
                let gpus = self.machine.agents_of(AgentKind::Gpu);
                let asked = gpus.filter(|gpu| {
                    state.access.contains_key(gpu)
                        || (*gpu == batch.place.agent && moment != Moment::Granted)
                });
                let places =
                    asked.flat_map(|gpu| [(gpu, "0".to_owned()), (gpu, format!("{size} - 1"))]);
                let line = |(gpu, at)| {
                    check(
                        format!("access_at({value}, {at}, {})", self.agent(gpu)),
                        "==",
                        permission(granted(gpu)),
                    )
                };
                places.map(line).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Checks that a GPU has no access just outside mappings that have no neighbour there.
    pub(super) fn watch_edges(&mut self, stretch: &Stretch, granted: &[(AgentId, Permission)]) {
        let Stretch {
            start,
            reservation,
            offsets,
        } = stretch;
        let (offset, outside) = match self.signature.mismatch {
            Mismatch::Flaw(Flaw::PastEnd) => (
                super::code::number(offsets.end - offsets.start),
                offsets.end,
            ),
            Mismatch::Flaw(Flaw::BeforeStart) => ("-1".to_owned(), offsets.start.wrapping_sub(1)),
            _ => return,
        };
        let covers = |(at, range): &(String, std::ops::Range<u64>)| {
            at == reservation && range.contains(&outside)
        };
        if self
            .live()
            .filter_map(|slot| slot.site.as_ref())
            .any(covers)
        {
            return;
        }
        for &(gpu, _) in granted
            .iter()
            .filter(|(agent, _)| self.machine.agents[*agent].is_gpu())
        {
            let actual = format!("access_at({start}, {offset}, {})", self.agent(gpu));
            self.probe(&check(actual, "==", permission(Permission::None)));
        }
    }

    /// Saves the attributes that may not change across a restart. Returns the checks of them.
    pub(super) fn remember_attributes(&mut self) -> Vec<String> {
        let attributes: &[&str] = match self.signature.mismatch {
            Mismatch::Flaw(Flaw::MaxSizeChanged) => &["ALLOC_MAX_SIZE"],
            Mismatch::Flaw(Flaw::AttributeChanged) => {
                &["SIZE", "RUNTIME_ALLOC_GRANULE", "RUNTIME_ALLOC_ALIGNMENT"]
            }
            _ => &[],
        };
        let machine = self.machine;
        let on_host = self.signature.memory == Some(MemoryKind::Host);
        let kind = if on_host {
            AgentKind::Cpu
        } else {
            AgentKind::Gpu
        };
        let usual = machine
            .agents_of(kind)
            .find_map(|agent| machine.place(agent, Default::default(), None).ok());
        let mut checks = Vec::new();
        for (attribute, place) in attributes.iter().zip(usual.iter().cycle()) {
            let now = format!(
                "pool_info({}, HSA_AMD_MEMORY_POOL_INFO_{attribute})",
                self.pool(place.memory)
            );
            let before = self.identifiers.like("before");
            self.code.line(format!("size_t {before} = {now};"));
            checks.push(check(now, "==", before));
        }
        checks
    }
}
