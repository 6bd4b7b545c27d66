//! The values of `--runtime`.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use hsa_stress_model::release::{self, Source};

/// What `--runtime` asks for. A folder whose name reads as something else is written `./NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RuntimeSpec {
    /// A ROCm release, from whoever has it.
    Release(Wanted),
    /// The distribution's package.
    Apt,
    /// A release from any suite of Debian.
    DebianRelease(Wanted),
    /// Whatever a suite of Debian has.
    DebianSuite(String),
    /// A version of AMD's wheel.
    Pip(String),
    /// A library file or an install prefix.
    Path(PathBuf),
}

impl RuntimeSpec {
    pub(crate) fn parse(text: OsString) -> Result<Self> {
        let word = text.to_str().unwrap_or_default().trim().to_lowercase();
        // The name becomes part of a path in the cache, and of a package manager's arguments.
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && (name.chars()).all(|c| c.is_ascii_alphanumeric() || ".+-_".contains(c))
        };
        Ok(
            match word.split_once(':').map(|(a, b)| (a.trim(), b.trim())) {
                Some(("debian", name)) => {
                    ensure!(
                        is_name(name),
                        "`{word}` names no suite or release, as debian:sid and debian:7.2.4 do"
                    );
                    match (Wanted::parse(name), name) {
                        (Some(release), _) => Self::DebianRelease(release),
                        (None, "unstable") => {
                            Self::DebianSuite(super::debian::NEWEST_SUITE.to_owned())
                        }
                        (None, suite) => Self::DebianSuite(suite.to_owned()),
                    }
                }
                Some(("pip", version)) => {
                    ensure!(
                        is_name(version) && version.starts_with(|c: char| c.is_ascii_digit()),
                        "`{word}` names no exact version, as pip:7.14.0 and pip:7.14.0a20260101 do"
                    );
                    Self::Pip(version.to_owned())
                }
                _ if word == "apt" => Self::Apt,
                _ => Wanted::parse(&word).map_or_else(|| Self::Path(text.into()), Self::Release),
            },
        )
    }
}

/// A release such as 6.3.3, or any release of a series such as 6.3.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Wanted(String);

impl Wanted {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let is_number = |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit());
        (text.contains('.') && text.split('.').all(is_number)).then(|| Self(text.to_owned()))
    }

    pub(super) fn matches(&self, release: &str) -> bool {
        format!("{release}.").starts_with(&format!("{self}."))
    }

    /// Where the tested releases that match come from.
    pub(super) fn tested(&self) -> impl Iterator<Item = Source> {
        let matching = release::tested().filter(|it| self.matches(&it.rocm.to_string()));
        matching.filter_map(|release| release.source)
    }

    /// Whether the table of releases has it from Debian, and from nowhere else.
    pub(super) fn is_debians(&self) -> bool {
        self.is_only_from(|source| matches!(source, Source::Debian(_)))
    }

    /// The same, for conda-forge.
    pub(super) fn is_conda_forges(&self) -> bool {
        self.is_only_from(|source| source == Source::CondaForge)
    }

    fn is_only_from(&self, is_source: impl Fn(Source) -> bool) -> bool {
        self.tested().next().is_some() && self.tested().all(is_source)
    }
}

impl From<release::RocmVersion> for Wanted {
    fn from(release: release::RocmVersion) -> Self {
        Self(release.to_string())
    }
}

impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::RuntimeSpec::*;
    use super::*;

    #[test]
    fn specs_are_told_apart_by_their_shape() {
        let spec = |text: &str| RuntimeSpec::parse(text.into()).unwrap();
        assert_eq!(spec("6.3.3"), Release(Wanted("6.3.3".into())));
        assert_eq!(spec("6.1"), Release(Wanted("6.1".into())));
        assert_eq!(spec("APT"), Apt);
        assert_eq!(spec("Debian: Unstable "), DebianSuite("sid".into()));
        assert_eq!(spec("debian:7.2"), DebianRelease(Wanted("7.2".into())));
        assert_eq!(spec("pip:7.13.0.dev0+1a"), Pip("7.13.0.dev0+1a".into()));
        for path in [
            "./6.3.3",
            "/opt/rocm-6.3.3",
            ".",
            "..",
            "7",
            "Build",
            "./pip:7",
        ] {
            assert_eq!(spec(path), Path(path.into()));
        }
        for bad in ["debian:", "debian:../sid", "pip:", "pip:latest", "pip:7.*"] {
            assert!(RuntimeSpec::parse(bad.into()).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_series_matches_its_own_releases_only() {
        let series = Wanted("7.1".into());
        assert!(series.matches("7.1.1") && !series.matches("7.14.0"));
    }
}
