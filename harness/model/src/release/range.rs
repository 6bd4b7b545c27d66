//! A range of releases, as a known failure writes it.

use std::str::FromStr;

use semver::{Comparator, Op, Version, VersionReq};

use super::{Identity, RELEASES, RocmVersion};

/// No ROCr library has reached this major version, and no ROCm in use is below it.
const FIRST_ROCM_MAJOR: u64 = 3;

/// No series of ROCm has had more patch releases.
const LAST_PATCH: u64 = 9;

/// Bounds in Cargo's notation, on ROCm's numbers (`>=6.4, <7.3`), on the library's (`=1.13`), or
/// on both. A bare ROCm number means that release or series alone.
#[derive(Debug, Clone)]
pub struct ReleaseRange {
    on_rocm: Vec<Comparator>,
    on_library: Vec<Comparator>,
}

/// Text that is not a range of releases.
#[derive(Debug, thiserror::Error)]
#[error("`{text}` is not a range of releases, such as \">=6.4, <7.3\" or \"7.2.4\": {cause}")]
pub struct RangeError {
    text: String,
    cause: semver::Error,
}

impl FromStr for ReleaseRange {
    type Err = RangeError;

    fn from_str(text: &str) -> Result<Self, RangeError> {
        let range = VersionReq::parse(text).map_err(|cause| RangeError {
            text: text.to_owned(),
            cause,
        })?;
        let (mut on_rocm, mut on_library) = (Vec::new(), Vec::new());
        for (mut bound, written) in range.comparators.into_iter().zip(text.split(',')) {
            if bound.major < FIRST_ROCM_MAJOR {
                on_library.push(bound);
                continue;
            }
            // To Cargo, a bare 6.1 would take in every later 6.x.
            if bound.op == Op::Caret && !written.contains('^') {
                bound.op = Op::Exact;
            }
            on_rocm.push(bound);
        }
        Ok(Self {
            on_rocm,
            on_library,
        })
    }
}

impl<'de> serde::Deserialize<'de> for ReleaseRange {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        hsa_stress_scenario::text::deserialize_text(from, "a range of releases, in quotes")
    }
}

impl ReleaseRange {
    /// Whether it holds a runtime. One that is known only by its library is held if any release
    /// with that library is.
    pub fn holds(&self, identity: Identity, library: &Version) -> bool {
        let library = Version::new(library.major, library.minor, library.patch);
        let within =
            |bounds: &[Comparator], version: Version| bounds.iter().all(|b| b.matches(&version));
        // The table has only some patch releases, and all of a series have the same library.
        let patches = |rocm: RocmVersion| match identity {
            Identity::Packaged(_) => rocm.patch..=rocm.patch,
            Identity::Library(..) | Identity::Later(..) => 0..=LAST_PATCH,
        };
        let mut candidates = (identity.candidates().into_iter())
            .flat_map(|rocm| patches(rocm).map(move |patch| RocmVersion { patch, ..rocm }));
        within(&self.on_library, library)
            && (self.on_rocm.is_empty()
                || candidates.any(|rocm| within(&self.on_rocm, rocm.into())))
    }

    /// Whether it takes in every release to come.
    pub fn is_open(&self) -> bool {
        let newest = RELEASES[RELEASES.len() - 1].library;
        let library = Version::new(newest.0, u64::MAX, 0);
        self.holds(Identity::Packaged(RocmVersion::FUTURE), &library)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::release::tested;

    /// The tested releases in a range, when their packages name them.
    fn held(range: &str) -> String {
        let range: ReleaseRange = range.parse().unwrap();
        let held = tested().filter(|release| {
            let library = Version::new(release.library.0, release.library.1, 0);
            range.holds(Identity::Packaged(release.rocm), &library)
        });
        Vec::from_iter(held.map(|release| release.rocm.to_string())).join(" ")
    }

    #[test]
    fn rocm_numbers_pick_releases() {
        assert_eq!(held("<6.3"), "5.2.3 6.0.2 6.1.0 6.1.2");
        assert_eq!(held("=7.2.4"), "7.2.4");
        assert_eq!(held(">=6.1.2, <=6.4"), "6.1.2 6.3.3 6.4.3");
        assert_eq!(held("6.1"), "6.1.0 6.1.2");
        assert_eq!(held("6.1.0"), "6.1.0");
        assert_eq!(held("^6.3"), "6.3.3 6.4.3");
    }

    #[test]
    fn library_versions_keep_the_meaning_that_cargo_gives_them() {
        assert_eq!(held("=1.13"), "6.1.0 6.1.2");
        assert_eq!(held("1.15"), "6.4.3 7.2.4");
        assert_eq!(held(">=1.15, <2"), "6.4.3 7.2.4");
        assert_eq!(held(">=1.14, <7"), "6.3.3 6.4.3");
        assert_eq!(held("*").split(' ').count(), tested().count());
    }

    #[test]
    fn a_library_without_a_package_is_any_release_that_shipped_it() {
        let holds = |range: &str, minor| {
            let range: ReleaseRange = range.parse().unwrap();
            range.holds(Identity::Library(1, minor), &Version::new(1, minor, 0))
        };
        assert!(holds("=7.2.4", 18) && !holds("=7.2.4", 15));
        assert!(holds("6.3.2", 14) && !holds("6.4.1", 14));
        assert!(holds(">=6.0", 21) && !holds(">=6.0, <7.3", 21));
    }

    #[test]
    fn a_range_is_open_until_it_has_an_upper_bound() {
        let is_open = |range: &str| range.parse::<ReleaseRange>().unwrap().is_open();
        assert!(["*", ">=6.0", ">=1.12"].into_iter().all(is_open));
        assert!(!["<7.3", "=1.13", "7.2"].into_iter().any(is_open));
    }
}
