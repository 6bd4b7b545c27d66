//! What `hsa_amd_pointer_info` must say of a block, a reservation or a mapping.

use hsa_stress_scenario::Grain;

use super::Discrepancy;
use super::object::Extent;
use crate::machine::AgentId;
use crate::signature::Flaw;

/// How the runtime knows an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Known {
    Not,
    Allocated,
    Locked,
    /// As part of a reservation.
    Reserved,
    /// As part of a vmem mapping.
    Mapped,
    /// As an import, or in a way that we have no name for.
    Otherwise,
}

/// The runtime's answer, with agents as indices. One that the machine lacks is left out.
#[derive(Debug, Clone)]
pub struct Answer {
    pub known: Known,
    pub extent: Extent,
    pub host_base: u64,
    pub userdata: u64,
    pub owner: Option<AgentId>,
    pub coarse: bool,
    /// Whether the driver knows of it, from a runtime that says.
    pub registered: Option<bool>,
    pub gpus: Vec<AgentId>,
}

impl Answer {
    fn check_type(&self, known: Known, expected: &str) -> Option<Discrepancy> {
        let actual = || format!("type {:?}", self.known).replace("Not", "Unknown");
        (self.known != known).then(|| Discrepancy::new(Flaw::WrongType, expected, actual()))
    }

    fn check_owner(&self, owner: AgentId) -> Option<Discrepancy> {
        (self.owner != Some(owner)).then(|| {
            let actual =
                (self.owner).map_or("no known agent".to_owned(), |id| format!("agent {id}"));
            Discrepancy::new(Flaw::WrongOwner, format!("owned by agent {owner}"), actual)
        })
    }

    fn check_registered(&self, registered: bool) -> Option<Discrepancy> {
        let text = |registered| format!("registered: {registered}");
        compare(Flaw::WrongRegistered, registered, self.registered?, text)
    }
}

fn compare<T: PartialEq>(
    flaw: Flaw,
    expected: T,
    actual: T,
    text: impl Fn(T) -> String,
) -> Option<Discrepancy> {
    (expected != actual).then(|| Discrepancy::new(flaw, text(expected), text(actual)))
}

fn check_base(expected: u64, actual: u64) -> Option<Discrepancy> {
    compare(Flaw::WrongBase, expected, actual, |base| {
        format!("base {base:#x}")
    })
}

fn check_size(flaw: Flaw, expected: u64, actual: u64) -> Option<Discrepancy> {
    compare(flaw, expected, actual, |bytes| format!("size {bytes}"))
}

/// What is true of a live block from a region or a pool.
#[derive(Debug, Clone, Copy)]
pub struct Truth {
    pub extent: Extent,
    pub granule_bytes: u64,
    pub userdata: u64,
    pub owner: AgentId,
    pub grain: Option<Grain>,
    pub is_host: bool,
}

impl Truth {
    fn rounded_bytes(&self) -> u64 {
        self.extent
            .bytes
            .next_multiple_of(self.granule_bytes.max(1))
    }

    /// Judges the answer for an address inside the block.
    pub fn inside(&self, answer: &Answer) -> Vec<Discrepancy> {
        let Extent { address, bytes } = self.extent;
        if let Some(wrong) = answer.check_type(Known::Allocated, "a live allocation") {
            return vec![wrong];
        }
        let base = if self.is_host && answer.host_base != address {
            answer.host_base
        } else {
            answer.extent.address
        };
        let size_flaw = if answer.extent.bytes == self.rounded_bytes() {
            Flaw::RoundedSize
        } else {
            Flaw::WrongSize
        };
        let grain = |coarse| format!("{}-grained", if coarse { "coarse" } else { "fine" });
        let all = [
            check_base(address, base),
            check_size(size_flaw, bytes, answer.extent.bytes),
            compare(
                Flaw::WrongUserdata,
                self.userdata,
                answer.userdata,
                |data| format!("user data {data:#x}"),
            ),
            answer.check_owner(self.owner),
            (self.grain).and_then(|own| {
                compare(Flaw::WrongFlags, own == Grain::Coarse, answer.coarse, grain)
            }),
            answer.check_registered(true),
        ];
        all.into_iter().flatten().collect()
    }

    /// Judges the answer for the first byte past the block.
    pub fn past_end(&self, answer: &Answer) -> Option<Discrepancy> {
        let claimed = answer.known == Known::Allocated && answer.extent == self.extent;
        let in_slack = self.extent.bytes < self.rounded_bytes();
        let same_base =
            answer.known == Known::Allocated && answer.extent.address == self.extent.address;
        let flaw = match (claimed, in_slack && same_base) {
            (_, true) => Flaw::SlackReported,
            (true, false) => Flaw::PastEnd,
            (false, false) => return None,
        };
        let actual = format!(
            "it is reported as part of the block at {:#x}",
            self.extent.address
        );
        Some(Discrepancy::new(
            flaw,
            "the first byte past the block is no part of it",
            actual,
        ))
    }
}

/// Judges the answer for an address in a reservation, where nothing is mapped.
pub fn in_reservation(range: Extent, registered: bool, answer: &Answer) -> Vec<Discrepancy> {
    if let Some(wrong) = answer.check_type(Known::Reserved, "a reserved address") {
        return vec![wrong];
    }
    let all = [
        check_base(range.address, answer.host_base),
        check_size(Flaw::WrongSize, range.bytes, answer.extent.bytes),
        answer.check_registered(registered),
    ];
    all.into_iter().flatten().collect()
}

/// Judges the answer for the first byte past a reservation.
pub fn past_reservation(range: Extent, answer: &Answer) -> Option<Discrepancy> {
    (answer.known == Known::Reserved && answer.host_base == range.address).then(|| {
        let expected = "the first byte past the reservation is no part of it";
        let actual = format!(
            "it is reported as part of the reservation at {:#x}",
            range.address
        );
        Discrepancy::new(Flaw::PastEnd, expected, actual)
    })
}

/// Judges the answer for the address `asked`, in a mapping of `owner`'s memory.
pub fn in_mapping(
    mapping: Extent,
    owner: AgentId,
    asked: u64,
    answer: &Answer,
) -> Vec<Discrepancy> {
    if let Some(wrong) = answer.check_type(Known::Mapped, "a vmem mapping") {
        return vec![wrong];
    }
    let base_flaw = if answer.extent.address == asked {
        Flaw::QueryAsBase
    } else {
        Flaw::WrongBase
    };
    let all = [
        check_base(mapping.address, answer.extent.address).map(|wrong| Discrepancy {
            flaw: base_flaw,
            ..wrong
        }),
        check_size(Flaw::WrongSize, mapping.bytes, answer.extent.bytes),
        answer.check_owner(owner),
        answer.check_registered(true),
    ];
    all.into_iter().flatten().collect()
}

/// Judges the answer for an address in a reservation that has been freed.
pub fn unreserved(answer: &Answer) -> Option<Discrepancy> {
    matches!(answer.known, Known::Reserved | Known::Mapped).then(|| {
        let actual = format!("type {:?}", answer.known);
        Discrepancy::new(Flaw::StillLive, "unknown, since it was given back", actual)
    })
}

/// Judges the answer for an address at which nothing is live.
pub fn vacant(answer: &Answer) -> Option<Discrepancy> {
    let Extent { address, bytes } = answer.extent;
    matches!(answer.known, Known::Allocated | Known::Locked).then(|| {
        let actual = format!("{:?}: {bytes} bytes at {address:#x}", answer.known).to_lowercase();
        Discrepancy::new(Flaw::StillLive, "unknown, since it was given back", actual)
    })
}

/// Judges the list of GPUs that can reach a block. Unless `exact`, it may hold more.
pub fn gpus(granted: &[AgentId], exact: bool, listed: &[AgentId]) -> Option<Discrepancy> {
    let flaw = if !granted.iter().all(|gpu| listed.contains(gpu)) {
        Flaw::WrongAgents
    } else if exact && !listed.iter().all(|gpu| granted.contains(gpu)) {
        Flaw::ExtraAgents
    } else {
        return None;
    };
    Some(Discrepancy::new(
        flaw,
        format!("mapped to agents {granted:?}"),
        format!("mapped to agents {listed:?}"),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXTENT: Extent = Extent {
        address: 0x1000,
        bytes: 100,
    };
    const TRUTH: Truth = Truth {
        extent: EXTENT,
        granule_bytes: 4096,
        userdata: 0,
        owner: 1,
        grain: Some(Grain::Coarse),
        is_host: false,
    };

    fn flaws(change: impl FnOnce(&mut Answer)) -> Vec<Flaw> {
        let (known, owner) = (Known::Allocated, Some(1));
        let mut answer = Answer {
            known,
            extent: EXTENT,
            host_base: 0,
            userdata: 0,
            owner,
            coarse: true,
            registered: None,
            gpus: vec![],
        };
        change(&mut answer);
        TRUTH
            .inside(&answer)
            .iter()
            .map(|wrong| wrong.flaw)
            .collect()
    }

    #[test]
    fn each_wrong_field_is_a_flaw_of_its_own() {
        assert_eq!(flaws(|_| ()), []);
        assert_eq!(flaws(|answer| answer.known = Known::Not), [Flaw::WrongType]);
        assert_eq!(
            flaws(|answer| answer.extent.bytes = 4096),
            [Flaw::RoundedSize]
        );
        assert_eq!(
            flaws(|answer| answer.extent.bytes = 8192),
            [Flaw::WrongSize]
        );
        assert_eq!(
            flaws(|answer| (answer.extent.address, answer.owner) = (0, None)),
            [Flaw::WrongBase, Flaw::WrongOwner]
        );
        assert_eq!(
            flaws(|answer| (answer.userdata, answer.coarse) = (7, false)),
            [Flaw::WrongUserdata, Flaw::WrongFlags]
        );
    }

    #[test]
    fn reservations_and_mappings_are_told_apart_and_described_whole() {
        let flaws = |wrong: Vec<Discrepancy>| Vec::from_iter(wrong.iter().map(|wrong| wrong.flaw));
        let inside = EXTENT.address + 50;
        let mut answer = Answer {
            known: Known::Reserved,
            extent: EXTENT,
            host_base: EXTENT.address,
            userdata: 0,
            owner: Some(1),
            coarse: true,
            registered: Some(true),
            gpus: vec![],
        };
        assert_eq!(in_reservation(EXTENT, true, &answer), []);
        assert_eq!(
            flaws(in_reservation(EXTENT, false, &answer)),
            [Flaw::WrongRegistered]
        );
        assert_eq!(
            flaws(in_mapping(EXTENT, 1, inside, &answer)),
            [Flaw::WrongType]
        );
        assert!(past_reservation(EXTENT, &answer).is_some() && unreserved(&answer).is_some());

        answer.known = Known::Mapped;
        assert_eq!(in_mapping(EXTENT, 1, inside, &answer), []);
        answer.extent.address = inside;
        assert_eq!(
            flaws(in_mapping(EXTENT, 2, inside + 1, &answer)),
            [Flaw::WrongBase, Flaw::WrongOwner]
        );
        assert_eq!(
            flaws(in_mapping(EXTENT, 1, inside, &answer)),
            [Flaw::QueryAsBase]
        );
    }

    #[test]
    fn extra_gpus_are_wrong_only_where_the_list_is_exact() {
        assert_eq!(gpus(&[1], false, &[1, 2]), None);
        assert_eq!(gpus(&[1], true, &[1, 2]).unwrap().flaw, Flaw::ExtraAgents);
        assert_eq!(gpus(&[1, 2], false, &[1]).unwrap().flaw, Flaw::WrongAgents);
    }
}
