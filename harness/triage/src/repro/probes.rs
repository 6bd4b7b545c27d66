//! Probes as C. A program makes only those that can show its finding.

use std::ops::Range;

use hsa_stress_model::action::{Claim, Probe, Site, Surface, SvmAttribute, Value};
use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::object::Extent;
use hsa_stress_model::pattern::Pattern;
use hsa_stress_model::pointer::Fact;
use hsa_stress_model::signature::{Flaw, MemoryKind, Mismatch};
use hsa_stress_scenario::{Call, Check, Permission};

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

    /// Whether the finding is that a call crashed, hung, failed or drew a sanitizer's report.
    pub fn seeks_failure(&self) -> bool {
        self.sought.check.is_fatal()
            || matches!(
                self.sought.mismatch,
                Mismatch::Returned(_) | Mismatch::Flaw(Flaw::SignalFailed)
            )
    }

    pub fn check(&mut self, actual: &str, relation: &str, expected: impl std::fmt::Display) {
        self.checks += 1;
        self.write(&format!("CHECK({actual}, {relation}, {expected});"));
    }

    pub fn write_probe(&mut self, site: Site, probe: Probe) {
        match (probe, self.sought.mismatch) {
            (Probe::Completion, _) if self.seeks(site, Flaw::SignalFailed) => {
                self.check("await_signal()", "==", 0)
            }
            (Probe::Completion, _) => self.write("SETUP(await_signal());"),
            (Probe::Signalled(signal), _) => {
                let wait = format!("wait_for({})", self.value(Value::MadeSignal(signal)));
                match self.seeks(site, Flaw::SignalFailed) {
                    true => self.check(&wait, "==", 0),
                    false => self.write(&format!("SETUP({wait});")),
                }
            }
            (Probe::Fault(address), Mismatch::Flaw(Flaw::Allowed | Flaw::GpuFault))
                if self.concerns(site) =>
            {
                let page = format!("(size_t)({}) & ~4095UL", self.address(address));
                self.check("faulted_page()", "==", page)
            }
            (Probe::Fault(_), _) => self.write("faulted_page();"),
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
            Probe::PointerInfo(address, [Fact::Gpus(..)]) => {
                format!("is_listed({}, (hsa_agent_t){{0}})", self.address(address))
            }
            Probe::PointerInfo(address, _) => format!("info_at({})", self.address(address)),
            Probe::Svm(range, wanted) => {
                let calls = wanted.iter().map(|&it| self.svm_attribute(range, it).0);
                Vec::from_iter(calls).join(";\n")
            }
            Probe::GpuAccess(address, gpu, _) | Probe::Unmapped(address, gpu, ..) => {
                format!("access_at({}, {})", self.address(address), self.agent(gpu))
            }
            Probe::Properties { handle, .. } => {
                format!("properties_of({})", self.value(Value::Handle(handle)))
            }
            Probe::Refused(call, values, _) => self.plain_call(call, values),
            _ => return,
        };
        self.checks += 1;
        self.write(&(call + ";"));
    }

    /// The call that reads an attribute of managed memory back, the field of its answer that holds
    /// that, and what this must be.
    fn svm_attribute(
        &mut self,
        range: Extent,
        attribute: SvmAttribute,
    ) -> (String, &'static str, String) {
        let [name, value] = self.svm_pair(attribute.pair());
        let question = self.svm_pair(attribute.question()).join(", ");
        let (field, expected) = match attribute {
            SvmAttribute::Access(..) => ("attribute", name),
            _ if attribute.is_boolean() => ("value != 0", value),
            _ => ("value", value),
        };
        let (start, size) = (
            self.address(range.address),
            self.value(Value::Bytes(range.bytes)),
        );
        (
            format!("svm_attribute({start}, {size}, {question})"),
            field,
            expected,
        )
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
                    imported,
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
                let actual = of("pool");
                if imported {
                    let owner = self.agent(self.world.machine.memories[pool].owner);
                    self.check(&format!("lists_pool({owner}, {actual})"), "==", 1);
                } else {
                    let pool = self.pool(pool);
                    self.check(&(actual + ".handle"), "==", pool + ".handle");
                }
                if let Some(pinned) = pinned {
                    let handle = self.value(Value::Handle(handle));
                    self.check(
                        &format!("properties_of({handle}).type"),
                        "==",
                        u8::from(pinned),
                    );
                }
            }
            (Probe::Svm(range, wanted), Flaw::WrongProperties) => {
                for &attribute in wanted {
                    let (call, field, expected) = self.svm_attribute(range, attribute);
                    self.check(&format!("{call}.{field}"), "==", expected);
                }
            }
            (Probe::Callback(token, address), Flaw::WrongCallback) => {
                let actual = format!("take_callbacks({})", self.value(Value::Token(token)));
                self.check(&actual, "==", u8::from(address.is_some()));
            }
            (Probe::Pending(signal), Flaw::RanEarly) => {
                let actual = format!("after_a_moment({})", self.value(Value::MadeSignal(signal)));
                self.check(&actual, "==", 1);
            }
            (Probe::Refused(call, values, _), Flaw::StillLive) => {
                let call = self.plain_call(call, values);
                self.check(&call, "!=", "HSA_STATUS_SUCCESS");
            }
            (Probe::Descriptor(fd, is_open @ true), Flaw::Closed)
            | (Probe::Descriptor(fd, is_open @ false), Flaw::StillLive) => {
                let actual = format!("fcntl({}, F_GETFD)", self.value(Value::Descriptor(fd)));
                self.check(&actual, if is_open { "!=" } else { "==" }, -1);
            }
            // These do not show this flaw.
            (
                Probe::Pending(_)
                | Probe::Refused(..)
                | Probe::Descriptor(..)
                | Probe::Usable(_)
                | Probe::Reserved(_)
                | Probe::CpuAccess(..)
                | Probe::GpuAccess(..)
                | Probe::Unmapped(..)
                | Probe::Properties { .. }
                | Probe::Svm(..)
                | Probe::Callback(..),
                _,
            ) => {}
            // `write_probe` has written these.
            (
                Probe::Fault(_)
                | Probe::Contents(..)
                | Probe::Completion
                | Probe::Signalled(_)
                | Probe::Attributes,
                _,
            ) => {}
        }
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
            Claim::FreeMemory {
                gpu,
                least_bytes,
                ample_bytes,
            } => {
                if self.seeks(site, Flaw::FreeMemory)
                    && self.failure.finding.line == self.position.line
                {
                    let [least, ample] = [least_bytes, ample_bytes].map(number);
                    self.free_memory = Some(format!("{}, {least}, {ample}", self.agent(gpu)));
                }
                return;
            }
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
    pub fn needs_patterns(&self) -> bool {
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
