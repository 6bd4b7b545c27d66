//! Where the documented contract differs between releases. This is the only place in which a
//! check may depend on the runtime's version.

use semver::Version;

use crate::results::{Check, Flaw, Mismatch, Resource, Signature};

/// The newest library version that the checks have been held against: ROCm 6.3.
const NEWEST_KNOWN: (u64, u64) = (1, 14);

/// What one release's headers promise.
#[derive(Debug, Clone, Copy)]
pub struct Contract {
    /// Whether `set_access` takes access away from the agents that it does not list. The headers
    /// say so up to ROCm 6.1, and say the opposite from 6.3.
    pub unlisted_agents_lose_access: bool,
    /// Whether the release is newer than any that we know.
    pub is_newer: bool,
}

impl Contract {
    pub fn of(version: &Version) -> Self {
        let version = (version.major, version.minor);
        Self {
            unlisted_agents_lose_access: version < (1, 14),
            is_newer: version > NEWEST_KNOWN,
        }
    }

    /// Whether a finding is only a note: it rests on how known releases behave and not on what
    /// they promise, and this release is free to differ.
    pub fn only_notes(self, signature: Signature, scenario_is_undocumented: bool) -> bool {
        self.is_newer
            && match (signature.check, signature.mismatch) {
                (Check::Status, Mismatch::Returned(_)) => scenario_is_undocumented,
                // How much the runtime caches and pads is its own business.
                (Check::Cost, mismatch) => mismatch != Mismatch::Holds(Resource::Descriptors),
                (Check::Query, Mismatch::Flaw(flaw)) => {
                    matches!(
                        flaw,
                        Flaw::RoundedSize | Flaw::SlackReported | Flaw::WrongFlags
                    )
                }
                _ => false,
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_undocumented_behaviour_of_a_newer_release_is_a_note() {
        let notes = |minor, text: &str| {
            Contract::of(&Version::new(1, minor, 0)).only_notes(text.parse().unwrap(), false)
        };
        assert!(notes(18, "cost/-/vram/vram"));
        assert!(!notes(14, "cost/-/vram/vram"));
        assert!(!notes(18, "cost/-/vmem/descriptors"));
        assert!(!notes(18, "leak/-/vram/vram"));
        assert!(!notes(18, "status/-/vram/returned-ERROR"));
    }
}
