//! What `hsa_amd_pointer_info` must say of a block.

use super::Discrepancy;
use super::object::Extent;
use crate::machine::AgentId;
use crate::results::Flaw;
use crate::scenario::Grain;

/// How the runtime knows an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Known {
    Not,
    Allocated,
    Locked,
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
    pub gpus: Vec<AgentId>,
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
        if answer.known != Known::Allocated {
            let actual = format!("type {:?}", answer.known).replace("Not", "Unknown");
            return vec![Discrepancy::new(
                Flaw::WrongType,
                "a live allocation",
                actual,
            )];
        }
        let mut wrong = Vec::new();
        let base = if self.is_host && answer.host_base != address {
            answer.host_base
        } else {
            answer.extent.address
        };
        if base != address {
            wrong.push(Discrepancy::new(
                Flaw::WrongBase,
                format!("base {address:#x}"),
                format!("base {base:#x}"),
            ));
        }
        if answer.extent.bytes != bytes {
            let rounded = answer.extent.bytes == self.rounded_bytes();
            let flaw = if rounded {
                Flaw::RoundedSize
            } else {
                Flaw::WrongSize
            };
            wrong.push(Discrepancy::new(
                flaw,
                format!("size {bytes}"),
                format!("size {}", answer.extent.bytes),
            ));
        }
        if answer.userdata != self.userdata {
            let [expected, actual] =
                [self.userdata, answer.userdata].map(|data| format!("user data {data:#x}"));
            wrong.push(Discrepancy::new(Flaw::WrongUserdata, expected, actual));
        }
        if answer.owner != Some(self.owner) {
            let actual = answer
                .owner
                .map_or("no known agent".to_owned(), |id| format!("agent {id}"));
            wrong.push(Discrepancy::new(
                Flaw::WrongOwner,
                format!("owned by agent {}", self.owner),
                actual,
            ));
        }
        if self
            .grain
            .is_some_and(|grain| (grain == Grain::Coarse) != answer.coarse)
        {
            let [expected, actual] = [!answer.coarse, answer.coarse].map(|coarse| {
                if coarse {
                    "coarse-grained"
                } else {
                    "fine-grained"
                }
            });
            wrong.push(Discrepancy::new(Flaw::WrongFlags, expected, actual));
        }
        wrong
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
    fn extra_gpus_are_wrong_only_where_the_list_is_exact() {
        assert_eq!(gpus(&[1], false, &[1, 2]), None);
        assert_eq!(gpus(&[1], true, &[1, 2]).unwrap().flaw, Flaw::ExtraAgents);
        assert_eq!(gpus(&[1, 2], false, &[1]).unwrap().flaw, Flaw::WrongAgents);
    }
}
