//! Finding the ROCr to test, and fetching one where there is none. Nothing here loads it.

mod apt;
mod conda;
mod debian;
mod fetch;
mod installed;
mod layout;
mod loading;
mod pip;
mod sanitized;
mod spec;

use std::path::{self, Path, PathBuf};
use std::{env, fmt};

use anyhow::{Context, Result};
use fetch::Package;
use hsa_stress_model::machine::Machine;
use hsa_stress_model::release::{Identity, RocmVersion};
use layout::SONAME;
pub(crate) use loading::Loading;
pub(crate) use spec::RuntimeSpec;
use spec::Wanted;

/// Where a runtime came from.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Origin {
    Given,
    Installed,
    CondaForge,
    Apt,
    Debian,
    /// With the wheel's version, which tells one nightly from the next.
    Pip(String),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Given => "given by path",
            Self::Installed => "installed",
            Self::CondaForge => "conda-forge",
            Self::Apt => "apt",
            Self::Debian => "Debian",
            Self::Pip(version) => return write!(f, "pip:{version}"),
        })
    }
}

/// A copy of ROCr on disk.
#[derive(Clone, Debug)]
pub(crate) struct Runtime {
    /// The shared library, as an absolute path.
    pub(crate) library: PathBuf,
    /// The ROCm release, where the package says. The library itself does not know it.
    pub(crate) release: Option<RocmVersion>,
    /// Its major and minor version, if the file shows them or it has been started.
    pub(crate) library_version: Option<(u64, u64)>,
    origin: Origin,
}

impl Runtime {
    /// The runtime that `spec` names, fetched first if need be.
    pub(crate) fn resolve(spec: &RuntimeSpec, offline: bool) -> Result<Self> {
        match spec {
            RuntimeSpec::Path(path) => Self::at(path, Origin::Given).with_context(|| {
                format!(
                    "there is no {SONAME} at {}\n  remedy: give --runtime the library, its install \
                     prefix, a release such as 7.2.4, debian:SUITE, pip:VERSION or apt",
                    path.display()
                )
            }),
            RuntimeSpec::Release(wanted) => fetch::release(wanted, offline),
            RuntimeSpec::Apt => Package::apt()?.get_or_fetch(offline),
            RuntimeSpec::DebianRelease(wanted) => {
                Package::debian(wanted, None)?.get_or_fetch(offline)
            }
            RuntimeSpec::DebianSuite(suite) => fetch::suite(suite, offline),
            RuntimeSpec::Pip(version) => Package::pip(version)?.get_or_fetch(offline),
        }
    }

    /// The ROCm installed on the machine whose file system is at `root`.
    pub(crate) fn installed(root: &Path) -> Result<Self> {
        installed::candidates(root)
            .find_map(|place| Self::at(&place, Origin::Installed))
            .context(
                "no HSA runtime is installed (looked in ROCM_PATH, /opt/rocm, the loader's path, \
                 and Python's _rocm_sdk_core and torch)\n  \
                 remedy: install ROCm, or name a runtime, as in --runtime 7.2.4, --runtime apt or \
                 --runtime PREFIX",
            )
    }

    /// The runtime for a machine with none installed.
    pub(crate) fn fetch_default(offline: bool) -> Result<Self> {
        fetch::default(offline)
    }

    /// Takes the library's version from a worker that has started it.
    pub(crate) fn learn_from(&mut self, machine: &Machine) {
        self.library_version = Some((machine.version.major, machine.version.minor));
    }

    /// The folder that holds the library, and the libraries that came with it.
    pub(crate) fn folder(&self) -> &Path {
        self.library.parent().unwrap_or(Path::new("/"))
    }

    /// The value of `--runtime` that chooses it again, even once a suite has moved on.
    pub(crate) fn argument(&self) -> String {
        match (&self.origin, self.release) {
            (Origin::Debian, Some(release)) if !Wanted::from(release).is_debians() => {
                format!("debian:{release}")
            }
            (Origin::CondaForge | Origin::Apt | Origin::Debian, Some(release)) => {
                release.to_string()
            }
            (Origin::Pip(_), _) => self.origin.to_string(),
            _ => self.library.display().to_string(),
        }
    }

    /// The folder that holds `hsa/hsa.h`, if the headers came with the library.
    pub(crate) fn include_folder(&self) -> Option<PathBuf> {
        let prefixes = self.folder().ancestors().skip(1).take(2);
        prefixes
            .map(|prefix| prefix.join("include"))
            .find(|folder| folder.join("hsa/hsa.h").is_file())
    }

    /// The library at `path`, or under it if it is a folder.
    fn at(path: &Path, origin: Origin) -> Option<Self> {
        let library = path::absolute(layout::library_at(path)?).ok()?;
        Some(Self {
            release: layout::release_of(&library),
            library_version: layout::library_version(&library),
            library,
            origin,
        })
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let identity = (self.library_version)
            .map(|version| Identity::new(self.release, version))
            .or(self.release.map(Identity::Packaged));
        let library = self.library.display();
        match identity {
            Some(named @ Identity::Packaged(_)) => write!(f, "{named} ({})", self.origin),
            Some(inferred) => write!(f, "{inferred} at {library}"),
            None => write!(f, "ROCr at {library}"),
        }
    }
}

/// The first program called `name` on `PATH`.
fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|program| program.is_file())
}
