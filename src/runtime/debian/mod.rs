//! Fetching a release from any suite of Debian, whichever one the host runs.

mod archive;
mod mirror;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use archive::Suite;
use hsa_stress_model::release::{self, Source};

use super::Wanted;
use super::apt::{LIBC_PACKAGE, upstream_version};
use super::layout::multiarch;
use crate::cache::{self, Cache, Filling};

/// The complete suite with the newest C library.
pub(super) const NEWEST_SUITE: &str = "sid";

/// Between them, these hold every release that Debian has.
const CURRENT_SUITES: [&str; 5] = [
    NEWEST_SUITE,
    "experimental",
    "testing",
    "stable",
    "oldstable",
];

/// The suites that are known to be Debian's.
fn suites() -> Vec<&'static str> {
    let tested = release::tested().filter_map(|release| suite_of(release.source?));
    tested.chain(CURRENT_SUITES).collect()
}

fn suite_of(source: Source) -> Option<&'static str> {
    match source {
        Source::Debian(suite) => Some(suite),
        Source::CondaForge => None,
    }
}

/// The package lists, which all fetches share.
fn with_lists<T>(work: impl FnOnce(&Filling) -> Result<T>) -> Result<T> {
    Cache::open()?.entry("lists", "debian").update(work)
}

/// The newest release in `suite`.
pub(super) fn release_in(suite: &str) -> Result<String> {
    with_lists(|lists| {
        let versions = Suite::open(suite, lists)?.versions()?;
        let newest = (versions.first()).with_context(|| format!("{suite} has no ROCr"))?;
        Ok(upstream_version(newest).to_owned())
    })
}

/// Unpacks a release from whichever suite has it now, and returns that release in full.
/// `likeliest` is the suite to ask first.
pub(super) fn install(
    wanted: &Wanted,
    likeliest: Option<&str>,
    filling: &Filling,
) -> Result<String> {
    let last_seen = wanted.tested().find_map(suite_of);
    let mut names = Vec::new();
    for name in likeliest.into_iter().chain(last_seen).chain(CURRENT_SUITES) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    with_lists(|lists| {
        let (mut offers, mut unread) = (Vec::new(), None);
        for name in names {
            let suite = match Suite::open(name, lists) {
                Ok(suite) => suite,
                Err(error) => {
                    unread.get_or_insert(error);
                    continue;
                }
            };
            for version in suite.versions()? {
                let release = upstream_version(&version);
                if wanted.matches(release) {
                    suite.download(&version)?;
                    let unpacked = Unpacked(filling.folder().to_owned());
                    return (suite.apt).unpack(filling, |package| Some(unpacked.place(package)));
                }
                offers.push(format!("{release} (debian:{name})"));
            }
        }
        let offers = match offers.is_empty() {
            true => "none".to_owned(),
            false => offers.join(", "),
        };
        match (unread, last_seen) {
            (Some(error), _) if offers == "none" => Err(error),
            (Some(error), _) => bail!("{error:#}\nThe suites that could be read have: {offers}"),
            // Scripts look for these words, which are said only if every suite was read.
            (None, Some(_)) => bail!("ROCm {wanted} has left Debian's archive. On offer: {offers}"),
            (None, None) => bail!("Debian has no ROCm {wanted}. On offer: {offers}"),
        }
    })
}

/// A cache entry. It is the runtime's install prefix, with two more prefixes inside it.
pub(super) struct Unpacked(PathBuf);

impl Unpacked {
    const LIBC: &str = "libc";
    const DEPENDENCIES: &str = "dependencies";

    /// The entry that `file` is part of.
    pub(super) fn holding(file: &Path) -> Option<Self> {
        let (entry, _) = cache::entry_holding(file)?;
        entry.join(Self::LIBC).is_dir().then_some(Self(entry))
    }

    pub(super) fn runtime_folders(&self) -> Vec<PathBuf> {
        self.library_folders("")
    }

    pub(super) fn libc_folders(&self) -> Vec<PathBuf> {
        self.library_folders(Self::LIBC)
    }

    pub(super) fn dependency_folders(&self) -> Vec<PathBuf> {
        self.library_folders(Self::DEPENDENCIES)
    }

    /// Debian 12 still has some libraries outside `/usr`.
    fn library_folders(&self, prefix: &str) -> Vec<PathBuf> {
        let folders = ["", "usr"].map(|usr| self.0.join(prefix).join(usr).join(multiarch()));
        folders.into_iter().filter(|it| it.is_dir()).collect()
    }

    fn place(&self, package: &str) -> PathBuf {
        match package {
            // The runtime, its headers, and libhsakmt where that is a library of its own.
            _ if package.starts_with("libhsa") => self.0.clone(),
            LIBC_PACKAGE => self.0.join(Self::LIBC),
            _ => self.0.join(Self::DEPENDENCIES),
        }
    }
}
