//! The one table of ROCm releases, and how a runtime is placed in it.
//!
//! ROCr has two version numbers. People know the ROCm release, such as 7.2.4, but only a package
//! records it. The library reports a version of its own, such as 1.18, which several releases share.

mod contract;
mod range;

use std::fmt;
use std::str::FromStr;

use semver::Version;

pub use self::contract::Contract;
pub use self::range::{RangeError, ReleaseRange};

/// Where a tested release is fetched from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// The `rocr-runtime` package of conda-forge.
    CondaForge,
    /// The Debian suite in which it was last seen.
    Debian(&'static str),
}

/// A row of [`RELEASES`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Release {
    /// The ROCm release.
    pub rocm: RocmVersion,
    /// The major and minor version of its ROCr library.
    pub library: (u64, u64),
    /// Where to fetch it, if it is one that the project tests.
    pub source: Option<Source>,
}

/// The first release of each ROCm series, and each release that the project tests, oldest first.
pub const RELEASES: &[Release] = {
    const fn row(rocm: [u64; 3], library: (u64, u64), source: Option<Source>) -> Release {
        Release {
            rocm: RocmVersion::new(rocm[0], rocm[1], rocm[2]),
            library,
            source,
        }
    }
    use Source::{CondaForge, Debian};
    &[
        row([5, 0, 0], (1, 5), None),
        row([5, 1, 0], (1, 5), None),
        row([5, 2, 0], (1, 5), None),
        row([5, 2, 3], (1, 5), Some(Debian("bookworm"))),
        row([5, 3, 0], (1, 7), None),
        row([5, 4, 0], (1, 7), None),
        row([5, 5, 0], (1, 8), None),
        row([5, 6, 0], (1, 9), None),
        row([5, 7, 0], (1, 11), None),
        row([6, 0, 0], (1, 12), None),
        row([6, 0, 2], (1, 12), Some(CondaForge)),
        row([6, 1, 0], (1, 13), Some(CondaForge)),
        row([6, 1, 2], (1, 13), Some(Debian("trixie"))),
        row([6, 2, 0], (1, 14), None),
        row([6, 3, 0], (1, 14), None),
        row([6, 3, 3], (1, 14), Some(CondaForge)),
        row([6, 4, 0], (1, 15), None),
        row([6, 4, 3], (1, 15), Some(Debian("sid"))),
        row([7, 0, 0], (1, 18), None),
        row([7, 1, 0], (1, 18), None),
        row([7, 2, 0], (1, 18), None),
        row([7, 2, 4], (1, 18), Some(Debian("experimental"))),
    ]
};

/// The version of AMD's extensions in the table's newest release.
const NEWEST_INTERFACE: (u16, u16) = (1, 15);

/// The releases that the project tests, oldest first.
pub fn tested() -> impl DoubleEndedIterator<Item = &'static Release> {
    RELEASES.iter().filter(|release| release.source.is_some())
}

/// A ROCm release number, such as 7.2.4.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RocmVersion {
    /// The 7 of 7.2.4.
    pub major: u64,
    /// The 2.
    pub minor: u64,
    /// The 4.
    pub patch: u64,
}

impl RocmVersion {
    /// Stands for any release after those of the table.
    pub const FUTURE: Self = Self::new(u64::MAX, 0, 0);

    /// The release `major.minor.patch`.
    pub const fn new(major: u64, minor: u64, patch: u64) -> Self {
        Self {
            major,
            minor,
            patch,
        }
    }

    /// The series that it belongs to: 7.2 for 7.2.4.
    fn series(self) -> (u64, u64) {
        (self.major, self.minor)
    }
}

/// Text that does not start with a release number.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`{0}` is not a ROCm release such as 7.2.4")]
pub struct NotARelease(String);

impl FromStr for RocmVersion {
    type Err = NotARelease;

    /// Reads a packager's version, and drops whatever follows the release number:
    /// `7.2.4+dfsg-1~exp1`, `6.3.3-74` and `7.14.0a20260101` are all understood.
    fn from_str(text: &str) -> Result<Self, NotARelease> {
        let mut pieces = text.trim().split(|c: char| !c.is_ascii_digit() && c != '.');
        let numbers = pieces.next().unwrap_or_default().split('.');
        let mut numbers = numbers.map_while(|number| number.parse().ok());
        match (numbers.next(), numbers.next()) {
            (Some(major), Some(minor)) => Ok(Self::new(major, minor, numbers.next().unwrap_or(0))),
            _ => Err(NotARelease(text.to_owned())),
        }
    }
}

impl fmt::Display for RocmVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

impl From<RocmVersion> for Version {
    fn from(rocm: RocmVersion) -> Self {
        Self::new(rocm.major, rocm.minor, rocm.patch)
    }
}

hsa_stress_scenario::text_form!(RocmVersion, "a ROCm release", { "type": "string" });

/// Which release a runtime is, as far as that can be told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Identity {
    /// Its package says so.
    Packaged(RocmVersion),
    /// Only the major and minor version of the library are known.
    Library(u64, u64),
    /// The same, for a build with extensions that no release of the table has.
    Later(u64, u64),
}

impl Identity {
    /// Believes the package, unless the library is not the one that its series shipped, as when a
    /// developer has copied a build over an installed one.
    pub fn new(packaged: Option<RocmVersion>, library: (u64, u64)) -> Self {
        let fits = |rocm: &RocmVersion| {
            let mut series = RELEASES.iter().filter(|r| r.rocm.series() == rocm.series());
            series.all(|release| release.library == library)
        };
        match packaged.filter(fits) {
            Some(rocm) => Self::Packaged(rocm),
            None => Self::Library(library.0, library.1),
        }
    }

    /// Tells a development build from the releases whose library version it still has.
    pub fn with_interface(self, interface: Option<(u16, u16)>) -> Self {
        match self {
            Self::Library(major, minor) if interface > Some(NEWEST_INTERFACE) => {
                Self::Later(major, minor)
            }
            other => other,
        }
    }

    /// The releases that it may be, oldest first. A library newer than the table's is
    /// [`RocmVersion::FUTURE`], and another that the table lacks is no release.
    pub fn candidates(self) -> Vec<RocmVersion> {
        match self {
            Self::Packaged(rocm) => vec![rocm],
            Self::Later(..) => vec![RocmVersion::FUTURE],
            Self::Library(major, minor) if RELEASES.iter().all(|r| r.library < (major, minor)) => {
                vec![RocmVersion::FUTURE]
            }
            Self::Library(major, minor) => (RELEASES.iter())
                .filter(|release| release.library == (major, minor))
                .map(|release| release.rocm)
                .collect(),
        }
    }
}

impl fmt::Display for Identity {
    /// `ROCm 7.2.4`, or `ROCm 6.2 to 6.3 (judging by ROCr 1.14)`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = match *self {
            Self::Packaged(rocm) => return write!(f, "ROCm {rocm}"),
            Self::Library(major, minor) | Self::Later(major, minor) => (major, minor),
        };
        let series = |rocm: &RocmVersion| format!("{}.{}", rocm.major, rocm.minor);
        let newest = RELEASES[RELEASES.len() - 1].rocm;
        let candidates = self.candidates();
        let range = match (candidates.first(), candidates.last()) {
            (Some(&RocmVersion::FUTURE), _) => format!("after {}", series(&newest)),
            (Some(first), Some(last)) if *last == newest => format!("{} or later", series(first)),
            (Some(first), Some(last)) if first.series() == last.series() => series(first),
            (Some(first), Some(last)) => format!("{} to {}", series(first), series(last)),
            _ => return write!(f, "no known ROCm release (ROCr {major}.{minor})"),
        };
        write!(f, "ROCm {range} (judging by ROCr {major}.{minor})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_in_order_of_both_numbers() {
        assert!(RELEASES.is_sorted_by(|a, b| a.rocm < b.rocm && a.library <= b.library));
    }

    #[test]
    fn a_release_is_read_from_each_packagers_version() {
        for (text, release) in [
            ("7.2.4+dfsg-1~exp1", "7.2.4"),
            ("6.3.3-74\n", "6.3.3"),
            ("7.14.0a20260101", "7.14.0"),
            ("7.13.0.dev0+1a2b", "7.13.0"),
            ("10.0", "10.0.0"),
        ] {
            assert_eq!(text.parse::<RocmVersion>().unwrap().to_string(), release);
        }
        for text in ["", "7", "7.", "v7.2", "sid"] {
            assert!(text.parse::<RocmVersion>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_runtime_is_named_by_its_package_or_else_by_its_library() {
        let name = |packaged: Option<&str>, minor| {
            Identity::new(packaged.map(|text| text.parse().unwrap()), (1, minor)).to_string()
        };
        assert_eq!(name(Some("7.2.4"), 18), "ROCm 7.2.4");
        assert_eq!(name(Some("7.14.0"), 21), "ROCm 7.14.0");
        assert_eq!(name(None, 13), "ROCm 6.1 (judging by ROCr 1.13)");
        assert_eq!(name(None, 14), "ROCm 6.2 to 6.3 (judging by ROCr 1.14)");
        assert_eq!(name(None, 18), "ROCm 7.0 or later (judging by ROCr 1.18)");
        assert_eq!(name(None, 21), "ROCm after 7.2 (judging by ROCr 1.21)");
        assert_eq!(name(None, 16), "no known ROCm release (ROCr 1.16)");
        assert_eq!(name(Some("6.3.3"), 18), name(None, 18));
        let build = |interface| {
            Identity::Library(1, 18)
                .with_interface(Some((1, interface)))
                .to_string()
        };
        assert_eq!(build(15), name(None, 18));
        assert_eq!(build(16), "ROCm after 7.2 (judging by ROCr 1.18)");
    }
}
