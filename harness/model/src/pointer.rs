//! What `hsa_amd_pointer_info` must say of a block, a reservation or a mapping.

use crate::Discrepancy;
use crate::machine::AgentId;
use crate::object::Extent;
use crate::signature::Flaw;

/// How the runtime knows an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PointerType {
    Unknown,
    Allocated,
    Locked,
    /// As part of a reservation.
    Reserved,
    /// As part of a vmem mapping.
    Mapped,
    /// As an import of a descriptor.
    Graphics,
    /// As an import of an IPC handle.
    Ipc,
    /// In a way that we have no name for.
    Otherwise,
}

/// The runtime's answer, with agents as indices. One that the machine lacks is left out.
#[derive(Debug, Clone)]
pub struct Answer {
    pub pointer_type: PointerType,
    pub extent: Extent,
    pub host_base: u64,
    pub userdata: u64,
    pub owner: Option<AgentId>,
    pub coarse: bool,
    /// Whether the driver knows of it, from a runtime that says.
    pub registered: Option<bool>,
    pub gpus: Vec<AgentId>,
}

/// One thing that is true of an address.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fact<'a> {
    /// It is of this type, which the text describes. If not, no later fact is judged.
    Type(PointerType, &'static str),
    /// It lies in an import of either type. If not, no later fact is judged.
    Imported,
    /// Its block starts here, as agents see it.
    Base(u64),
    /// Its block or reservation starts here, as the host sees it.
    HostBase(u64),
    /// Its mapping starts here.
    MappingBase(u64),
    /// The size that was asked for, and that size rounded up to a granule.
    Size(u64, u64),
    Userdata(u64),
    Owner(AgentId),
    Coarse(bool),
    Registered(bool),
    /// These GPUs have it mapped; and if the flag is set, no others do.
    Gpus(&'a [AgentId], bool),
    /// It is the first byte past a block, whose size rounds up to the number.
    PastBlock(Extent, u64),
    /// It is the first byte past the reservation that starts here.
    PastReservation(u64),
    /// No block, lock or import holds it.
    Vacant,
    /// No block or lock starts at it, though a later one may hold it.
    NoBase,
    /// No import starts at it.
    NoImport,
    /// No reservation holds it.
    Unreserved,
    /// Locked pages start at it. Locked through SVM, they are unknown.
    Locked,
}

impl Answer {
    /// Whether it describes a reservation that ends just before the address `asked`. That is the
    /// reservation's fault, whatever lies there.
    pub fn overruns_reservation(&self, asked: u64) -> bool {
        let end = self.host_base.saturating_add(self.extent.bytes);
        self.pointer_type == PointerType::Reserved && end == asked
    }
}

/// Every way in which the answer for the address `asked` differs from the facts.
pub fn judge(asked: u64, facts: &[Fact], answer: &Answer) -> Vec<Discrepancy> {
    let mut wrong = Vec::from_iter(facts.iter().filter_map(|fact| fact.judge(asked, answer)));
    if wrong
        .first()
        .is_some_and(|first| first.flaw == Flaw::WrongType)
    {
        wrong.truncate(1);
        if answer.overruns_reservation(asked) {
            return Vec::from_iter(Fact::PastReservation(answer.host_base).judge(asked, answer));
        }
    }
    wrong
}

fn compare<T: PartialEq>(
    flaw: Flaw,
    expected: T,
    actual: T,
    text: impl Fn(T) -> String,
) -> Option<Discrepancy> {
    (expected != actual).then(|| Discrepancy::new(flaw, text(expected), text(actual)))
}

impl Fact<'_> {
    fn judge(self, asked: u64, answer: &Answer) -> Option<Discrepancy> {
        use PointerType::*;
        const GIVEN_BACK: &str = "unknown, since it was given back";
        let (found, Extent { address, bytes }) = (answer.pointer_type, answer.extent);
        let base = |base| format!("base {base:#x}");
        let wrong =
            |flaw, expected: &str, actual: String| Some(Discrepancy::new(flaw, expected, actual));
        match self {
            Self::Type(Ipc, what) if found == Graphics => {
                wrong(Flaw::GraphicsForIpc, what, format!("type {found:?}"))
            }
            Self::Type(expected, what) if found != expected => {
                wrong(Flaw::WrongType, what, format!("type {found:?}"))
            }
            Self::Imported if !matches!(found, Graphics | Ipc) => {
                Self::Type(Graphics, "an imported block").judge(asked, answer)
            }
            Self::HostBase(start) => compare(Flaw::WrongBase, start, answer.host_base, base),
            Self::MappingBase(start) if address == asked => {
                compare(Flaw::QueryAsBase, start, address, base)
            }
            Self::Base(start) | Self::MappingBase(start) => {
                compare(Flaw::WrongBase, start, address, base)
            }
            Self::Size(expected, rounded) => {
                let flaw = if bytes == rounded {
                    Flaw::RoundedSize
                } else {
                    Flaw::WrongSize
                };
                compare(flaw, expected, bytes, |bytes| format!("size {bytes}"))
            }
            Self::Userdata(data) => {
                let text = |data| format!("user data {data:#x}");
                compare(Flaw::WrongUserdata, data, answer.userdata, text)
            }
            Self::Owner(owner) if answer.owner != Some(owner) => {
                let actual = answer
                    .owner
                    .map_or("no known agent".into(), |id| format!("agent {id}"));
                wrong(Flaw::WrongOwner, &format!("owned by agent {owner}"), actual)
            }
            Self::Coarse(coarse) => {
                let text = |coarse| format!("{}-grained", if coarse { "coarse" } else { "fine" });
                compare(Flaw::WrongFlags, coarse, answer.coarse, text)
            }
            Self::Registered(registered) => {
                let text = |registered| format!("registered: {registered}");
                compare(Flaw::WrongRegistered, registered, answer.registered?, text)
            }
            Self::Gpus(granted, exact) if matches!(found, Allocated | Graphics | Ipc) => {
                let flaw = if !granted.iter().all(|gpu| answer.gpus.contains(gpu)) {
                    Flaw::WrongAgents
                } else if exact && !answer.gpus.iter().all(|gpu| granted.contains(gpu)) {
                    Flaw::ExtraAgents
                } else {
                    return None;
                };
                compare(flaw, granted, &answer.gpus, |gpus| {
                    format!("mapped to agents {gpus:?}")
                })
            }
            Self::PastBlock(block, rounded) if found == Allocated && address == block.address => {
                let flaw = if block.bytes < rounded {
                    Flaw::SlackReported
                } else {
                    (bytes == block.bytes).then_some(Flaw::PastEnd)?
                };
                let expected = "the first byte past the block is no part of it";
                let actual = format!("it is reported as part of the block at {address:#x}");
                wrong(flaw, expected, actual)
            }
            Self::PastReservation(start) if found == Reserved && answer.host_base == start => {
                let expected = "the first byte past the reservation is no part of it";
                let actual = format!("it is reported as part of the reservation at {start:#x}");
                wrong(Flaw::PastEnd, expected, actual)
            }
            Self::NoBase if address != asked => None,
            Self::NoImport if matches!(found, Graphics | Ipc) => Self::NoBase.judge(asked, answer),
            Self::Vacant | Self::NoBase if matches!(found, Allocated | Locked | Graphics | Ipc) => {
                let actual = format!("{found:?}: {bytes} bytes at {address:#x}");
                wrong(Flaw::StillLive, GIVEN_BACK, actual.to_lowercase())
            }
            Self::Unreserved if matches!(found, Reserved | Mapped) => {
                wrong(Flaw::StillLive, GIVEN_BACK, format!("type {found:?}"))
            }
            Self::Locked if found == Locked => Self::HostBase(asked).judge(asked, answer),
            Self::Locked if found != Unknown => {
                Self::Type(Locked, "locked memory").judge(asked, answer)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCK: Extent = Extent::new(0x1000, 100);
    const INSIDE: u64 = 0x1032;

    /// The flaws of an answer that describes `BLOCK`, after a change.
    fn flaws(facts: &[Fact], change: impl FnOnce(&mut Answer)) -> Vec<Flaw> {
        let mut answer = Answer {
            pointer_type: PointerType::Allocated,
            extent: BLOCK,
            host_base: BLOCK.address,
            userdata: 0,
            owner: Some(1),
            coarse: true,
            registered: Some(true),
            gpus: vec![1, 2],
        };
        change(&mut answer);
        Vec::from_iter(judge(INSIDE, facts, &answer).iter().map(|wrong| wrong.flaw))
    }

    #[test]
    fn each_wrong_field_is_a_flaw_of_its_own() {
        use Fact::*;
        use Flaw::*;
        let block = Type(PointerType::Allocated, "");
        let facts = [
            block,
            Base(0x1000),
            Size(100, 4096),
            Userdata(0),
            Owner(1),
            Coarse(true),
            Registered(true),
        ];
        let flaws = |change: fn(&mut Answer)| flaws(&facts, change);
        assert_eq!(flaws(|_| ()), []);
        assert_eq!(
            flaws(|it| (it.pointer_type, it.owner) = (PointerType::Unknown, None)),
            [WrongType]
        );
        assert_eq!(flaws(|it| it.extent.bytes = 4096), [RoundedSize]);
        assert_eq!(flaws(|it| it.extent.bytes = 8192), [WrongSize]);
        assert_eq!(flaws(|it| it.extent.address = INSIDE), [WrongBase]);
        assert_eq!(flaws(|it| it.owner = None), [WrongOwner]);
        assert_eq!(flaws(|it| it.userdata = 7), [WrongUserdata]);
        assert_eq!(flaws(|it| it.coarse = false), [WrongFlags]);
        assert_eq!(flaws(|it| it.registered = Some(false)), [WrongRegistered]);
        assert_eq!(flaws(|it| it.registered = None), []);
    }

    #[test]
    fn a_mapping_whose_base_is_the_address_asked_about_has_its_own_flaw() {
        let base = |address| {
            flaws(&[Fact::MappingBase(0x1000)], |it| {
                it.extent.address = address
            })
        };
        assert_eq!(base(0x1000), []);
        assert_eq!(base(INSIDE), [Flaw::QueryAsBase]);
        assert_eq!(base(0), [Flaw::WrongBase]);
    }

    #[test]
    fn what_is_gone_or_beyond_the_end_is_no_part_of_an_object() {
        let of_block = |fact| flaws(&[fact], |_| ());
        assert_eq!(
            of_block(Fact::PastBlock(BLOCK, 4096)),
            [Flaw::SlackReported]
        );
        assert_eq!(of_block(Fact::PastBlock(BLOCK, 100)), [Flaw::PastEnd]);
        assert_eq!(of_block(Fact::Vacant), [Flaw::StillLive]);
        assert_eq!(of_block(Fact::NoBase), []);
        let at_base = |pointer_type| {
            flaws(&[Fact::NoImport], |it| {
                (it.pointer_type, it.extent.address) = (pointer_type, INSIDE)
            })
        };
        assert_eq!(at_base(PointerType::Graphics), [Flaw::StillLive]);
        assert_eq!(at_base(PointerType::Allocated), []);
        let of_range = |fact| flaws(&[fact], |it| it.pointer_type = PointerType::Reserved);
        assert_eq!(of_range(Fact::PastReservation(0x1000)), [Flaw::PastEnd]);
        assert_eq!(of_range(Fact::Unreserved), [Flaw::StillLive]);
        assert_eq!(of_range(Fact::Locked), [Flaw::WrongType]);
        let just_before = |it: &mut Answer| {
            (it.pointer_type, it.host_base) = (PointerType::Reserved, INSIDE - BLOCK.bytes)
        };
        assert_eq!(flaws(&[Fact::Locked], just_before), [Flaw::PastEnd]);
    }

    #[test]
    fn extra_gpus_are_wrong_only_where_the_list_is_exact() {
        let gpus = |granted, exact| flaws(&[Fact::Gpus(granted, exact)], |_| ());
        assert_eq!(gpus(&[1], false), []);
        assert_eq!(gpus(&[1], true), [Flaw::ExtraAgents]);
        assert_eq!(gpus(&[1, 3], false), [Flaw::WrongAgents]);
    }
}
