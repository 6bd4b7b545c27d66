//! What `hsa_amd_pointer_info` must say, as C.

use hsa_stress_model::action::Value;
use hsa_stress_model::pointer::{Fact, PointerType};
use hsa_stress_model::signature::Flaw;
use hsa_stress_scenario::AgentKind;

use super::fold::term;
use super::printer::Printer;

impl Printer<'_> {
    /// Checks a fact about an address, if its being wrong is this flaw.
    pub fn check_fact(&mut self, address: u64, fact: Fact, flaw: Flaw) {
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
            (Fact::Type(PointerType::Graphics, _), Flaw::WrongType) => {
                ("type", "==", of_type("GRAPHICS"))
            }
            (Fact::Type(PointerType::Ipc, _), Flaw::WrongType | Flaw::GraphicsForIpc) => {
                ("type", "==", of_type("IPC"))
            }
            (Fact::Imported, Flaw::WrongType) => ("type", ">=", of_type("GRAPHICS")),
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
            (Fact::Locked, Flaw::WrongType | Flaw::WrongBase) => {
                // Pages that were locked through SVM are unknown.
                let (start, unknown) = (self.address(address), of_type("UNKNOWN"));
                let (field, expected) = match flaw {
                    Flaw::WrongType => ("type", of_type("LOCKED")),
                    _ => ("hostBaseAddress", start.clone()),
                };
                let info = format!("info_at({start})");
                self.checks += 1;
                return self.write(&format!(
                    "if ({info}.type != {unknown}) CHECK({info}.{field}, ==, {expected});"
                ));
            }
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
}
