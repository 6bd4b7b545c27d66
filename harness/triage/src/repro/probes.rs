//! Probes as C. A program makes only those that can show its finding.

use std::ops::Range;

use hsa_stress_model::action::{Claim, Probe, Site, Surface, Value};
use hsa_stress_model::pattern::Pattern;
use hsa_stress_model::pointer::{Fact, PointerType};
use hsa_stress_model::signature::{Circumstance, Flaw, MemoryKind, Mismatch};
use hsa_stress_scenario::{AgentKind, Call, Check, Permission};

use super::code::number;
use super::fold::term;
use super::printer::Printer;
use super::values::permission;

impl Printer<'_> {
    /// Whether the finding is of this call, on this kind of memory.
    pub fn concerns(&self, site: Site) -> bool {
        // Whether a block is a fragment may depend on the user's environment.
        let whole = |kind| {
            if kind == MemoryKind::VramFragment {
                MemoryKind::Vram
            } else {
                kind
            }
        };
        self.sought.call == Some(site.call)
            && self.sought.memory.map(whole) == site.memory.map(whole)
    }

    pub fn seeks(&self, site: Site, flaw: Flaw) -> bool {
        self.sought.mismatch == flaw.into() && self.concerns(site)
    }

    /// Whether the finding is that a call crashed, hung or failed.
    fn seeks_failure(&self) -> bool {
        matches!(self.sought.check, Check::Crash | Check::Timeout)
            || matches!(self.sought.mismatch, Mismatch::Returned(_))
    }

    fn check(&mut self, actual: &str, relation: &str, expected: impl std::fmt::Display) {
        self.checks += 1;
        self.write(&format!("CHECK({actual}, {relation}, {expected});"));
    }

    pub fn write_probe(&mut self, site: Site, probe: Probe) {
        match (probe, self.sought.mismatch) {
            (Probe::Completion, _) if self.seeks(site, Flaw::SignalFailed) => {
                self.check("await_signal()", "==", 0)
            }
            (Probe::Completion, _) => self.write("SETUP(await_signal());"),
            (Probe::Attributes, _) => self.write("find_devices();"),
            (Probe::Contents(surface, part, pattern, flaw), _) => {
                self.read_pattern(site, surface, &part, pattern, flaw)
            }
            (Probe::Reserved(range), _)
                if site.under == Some(Circumstance::CpuAccess) && !self.seeks(site, Flaw::Hole) =>
            {
                let (start, size) = (
                    self.address(range.address),
                    self.value(Value::Bytes(range.bytes)),
                );
                self.write(&format!("plug_hole({start}, {size});"));
            }
            _ if !self.concerns(site) => {}
            (probe, _) if self.seeks_failure() => self.observe(probe),
            (probe, Mismatch::Flaw(flaw)) => self.check_flaw(probe, flaw),
            _ => {}
        }
    }

    /// Makes a probe's call, for the sake of the call itself.
    fn observe(&mut self, probe: Probe) {
        let call = match probe {
            Probe::PointerInfo(address, _) => format!("info_at({})", self.address(address)),
            Probe::GpuAccess(address, gpu, _) | Probe::Unmapped(address, gpu, ..) => {
                format!("access_at({}, {})", self.address(address), self.agent(gpu))
            }
            Probe::Properties { handle, .. } => {
                format!("properties_of({})", self.value(Value::Handle(handle)))
            }
            _ => return,
        };
        self.checks += 1;
        self.write(&(call + ";"));
    }

    fn check_flaw(&mut self, probe: Probe, flaw: Flaw) {
        match (probe, flaw) {
            (Probe::PointerInfo(address, facts), _) => facts
                .iter()
                .for_each(|&fact| self.check_fact(address, fact, flaw)),
            (Probe::Usable(range), Flaw::UnusableResult) | (Probe::Reserved(range), Flaw::Hole) => {
                let (start, size) = (
                    self.address(range.address),
                    self.value(Value::Bytes(range.bytes)),
                );
                self.check(&format!("is_mapped({start}, {size})"), "==", 1);
            }
            (Probe::CpuAccess(address, may), Flaw::Denied | Flaw::Allowed) => {
                let (mode, can) = match (flaw, may) {
                    (Flaw::Denied, Permission::None) => return,
                    (Flaw::Denied, _) => (if may.writes() { "W_OK" } else { "R_OK" }, 1),
                    _ if may.writes() => return,
                    _ => (if may.reads() { "W_OK" } else { "R_OK" }, 0),
                };
                let address = self.address(address);
                self.check(&format!("cpu_can({mode}, {address})"), "==", can);
            }
            (Probe::GpuAccess(address, gpu, may), Flaw::WrongPermission) => {
                let actual = format!("access_at({}, {})", self.address(address), self.agent(gpu));
                self.check(&actual, "==", permission(may));
            }
            (Probe::Unmapped(address, gpu, own, _), _) if own == flaw => {
                let (address, gpu) = (self.address(address), self.agent(gpu));
                let out = "&(hsa_access_permission_t){0}";
                let call = format!("{}({address}, {out}, {gpu})", Call::GetAccess);
                self.check(&call, "!=", "HSA_STATUS_SUCCESS");
            }
            (
                Probe::Properties {
                    handle,
                    pool,
                    imported: false,
                    pinned,
                },
                Flaw::WrongProperties,
            ) => {
                let mut of = |field| {
                    format!(
                        "properties_of({}).{field}",
                        self.value(Value::Handle(handle))
                    )
                };
                let (actual, pool) = (of("pool.handle"), self.pool(pool));
                self.check(&actual, "==", pool + ".handle");
                if let Some(pinned) = pinned {
                    let handle = self.value(Value::Handle(handle));
                    self.check(
                        &format!("properties_of({handle}).type"),
                        "==",
                        u8::from(pinned),
                    );
                }
            }
            (Probe::Callback(token, address), Flaw::WrongCallback) => {
                let actual = format!("take_callbacks({})", self.value(Value::Token(token)));
                self.check(&actual, "==", u8::from(address.is_some()));
            }
            // These do not show this flaw.
            (
                Probe::Usable(_)
                | Probe::Reserved(_)
                | Probe::CpuAccess(..)
                | Probe::GpuAccess(..)
                | Probe::Unmapped(..)
                | Probe::Properties { .. }
                | Probe::Callback(..),
                _,
            ) => {}
            // These have no C form, or `write_probe` has written them.
            (
                Probe::Svm(..)
                | Probe::Fault(_)
                | Probe::Contents(..)
                | Probe::Completion
                | Probe::Attributes,
                _,
            ) => {}
        }
    }

    fn check_fact(&mut self, address: u64, fact: Fact, flaw: Flaw) {
        let of_type = |name| format!("HSA_EXT_POINTER_TYPE_{name}");
        let (field, relation, expected) = match (fact, flaw) {
            (Fact::Type(PointerType::Allocated, _), Flaw::WrongType) => {
                ("type", "==", of_type("HSA"))
            }
            (Fact::Type(PointerType::Reserved, _), Flaw::WrongType) => {
                ("type", "==", of_type("RESERVED_ADDR"))
            }
            (Fact::Type(PointerType::Mapped, _), Flaw::WrongType) => {
                ("type", "==", of_type("HSA_VMEM"))
            }
            (Fact::Base(base) | Fact::MappingBase(base), Flaw::WrongBase | Flaw::QueryAsBase) => {
                ("agentBaseAddress", "==", self.address(base))
            }
            (Fact::HostBase(base), Flaw::WrongBase) => {
                ("hostBaseAddress", "==", self.address(base))
            }
            (Fact::Size(bytes, _), Flaw::WrongSize | Flaw::RoundedSize) => {
                ("sizeInBytes", "==", self.value(Value::Bytes(bytes)))
            }
            (Fact::Userdata(data), Flaw::WrongUserdata) => ("userData", "==", term(data as i64)),
            (Fact::Owner(agent), Flaw::WrongOwner) => {
                ("agentOwner.handle", "==", self.agent(agent) + ".handle")
            }
            (Fact::Coarse(is), Flaw::WrongFlags) => (
                "global_flags & COARSE",
                if is { "!=" } else { "==" },
                "0".into(),
            ),
            (Fact::Registered(is), Flaw::WrongRegistered) => {
                ("registered", "==", u8::from(is).to_string())
            }
            (Fact::PastBlock(block, _), Flaw::PastEnd | Flaw::SlackReported) => {
                ("agentBaseAddress", "!=", self.address(block.address))
            }
            (Fact::PastReservation(start), Flaw::PastEnd) => {
                ("hostBaseAddress", "!=", self.address(start))
            }
            (Fact::NoBase, Flaw::StillLive) => ("agentBaseAddress", "!=", self.address(address)),
            (Fact::Vacant, Flaw::StillLive) => ("type", "==", of_type("UNKNOWN")),
            (Fact::Unreserved, Flaw::StillLive) => ("type", "!=", of_type("RESERVED_ADDR")),
            (Fact::Gpus(granted, exact), Flaw::WrongAgents | Flaw::ExtraAgents) => {
                let must = flaw == Flaw::WrongAgents;
                let gpus = self.world.machine.agents_of(AgentKind::Gpu);
                for gpu in gpus.filter(|gpu| granted.contains(gpu) == must && (must || exact)) {
                    let actual =
                        format!("is_listed({}, {})", self.address(address), self.agent(gpu));
                    self.check(&actual, "==", u8::from(must));
                }
                return;
            }
            _ => return,
        };
        let actual = format!("info_at({}).{field}", self.address(address));
        self.check(&actual, relation, expected);
    }

    pub fn write_claim(&mut self, site: Site, claim: Claim) {
        let latest = self.latest.clone();
        let (flaw, actual, relation, expected) = match claim {
            Claim::Aligned(_, to) => (
                Flaw::Misaligned,
                format!("(size_t){} % {to}", latest.word),
                "==",
                "0".into(),
            ),
            Claim::SameHandle(_, mapped) if self.seeks(site, Flaw::WrongHandle) => (
                Flaw::WrongHandle,
                latest.word,
                "==",
                self.symbol(mapped).0.word,
            ),
            Claim::Granted(_) => (Flaw::RefusedEarly, latest.word, "!=", "0".into()),
            Claim::Refused(_) => (Flaw::Overcommitted, latest.word, "==", "0".into()),
            _ if self.sought.mismatch != Flaw::Overlaps.into() => return,
            Claim::Disjoint(range) => return self.track(range.address, range.bytes),
            Claim::Vacated(address) => return self.track(address, 0),
            Claim::SameHandle(..) => return,
        };
        if self.seeks(site, flaw) {
            self.guards.extend(
                latest
                    .guards
                    .into_iter()
                    .filter(|_| flaw == Flaw::WrongHandle),
            );
            self.check(&actual, relation, expected);
        }
    }

    fn track(&mut self, start: u64, bytes: u64) {
        let (start, size) = (self.symbol(start).0.word, self.value(Value::Bytes(bytes)));
        self.check(&format!("track((char *){start}, {size})"), "==", "NULL");
    }

    /// Whether the bug shows in what memory holds, or when a check writes or reads that.
    fn needs_patterns(&self) -> bool {
        let touches = [
            Call::CpuWrite,
            Call::CpuRead,
            Call::AsyncCopy,
            Call::SignalWait,
        ];
        let in_touch = touches.iter().any(|&call| self.sought.call == Some(call));
        self.sought.check == Check::Content || (in_touch && self.seeks_failure())
    }

    /// The agent that reaches a surface, and its address, as two arguments.
    fn surface(&mut self, surface: Surface) -> String {
        if surface.kind == MemoryKind::Shared {
            self.give_up("it touches memory through an import");
        }
        self.reach_into(surface.extent.bytes);
        let by = self.agent(surface.gpu.unwrap_or(self.world.host.agent));
        format!("{by}, {}", self.address(surface.extent.address))
    }

    fn pattern(&mut self, action: &str, surface: Surface, part: &Range<u64>, identity: u64) {
        let (surface, tag) = (self.surface(surface), term(identity as i64));
        let (start, end) = (number(part.start), number(part.end));
        self.write(&format!(
            "pattern({action}, {surface}, {start}, {end}, {tag});"
        ));
    }

    pub fn write_pattern(&mut self, surface: Surface, part: &Range<u64>, pattern: Pattern) {
        if let (Pattern::Of(identity), true) = (pattern, self.needs_patterns()) {
            self.pattern("WRITE", surface, part, identity);
        }
    }

    fn read_pattern(
        &mut self,
        site: Site,
        surface: Surface,
        part: &Range<u64>,
        pattern: Pattern,
        flaw: Flaw,
    ) {
        let sought = self.seeks(site, flaw)
            || (flaw == Flaw::WrongFill && self.seeks(site, Flaw::LowByteFill));
        match pattern {
            Pattern::Of(identity) if sought || (self.seeks_failure() && self.needs_patterns()) => {
                self.checks += 1;
                self.pattern("VERIFY", surface, part, identity);
            }
            Pattern::Repeating(word) if sought => {
                for offset in [part.start, part.end - 4] {
                    let actual = format!("word_at({}, {offset})", self.surface(surface));
                    self.check(&actual, "==", format!("{word:#x}"));
                }
            }
            _ => {}
        }
    }
}
