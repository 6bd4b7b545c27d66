//! Finding the ROCr to test, and fetching one where there is none. Nothing here loads it.

mod apt;
mod conda;
mod installed;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fmt, path};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::cache::{Cache, Entry, Filling};

/// The name that programs link against.
const SONAME: &str = "libhsa-runtime64.so.1";

/// What to fetch when nobody chose: the newest release on conda-forge.
const DEFAULT_RELEASE: &str = "6.3.3";

/// What `--runtime` asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RuntimeSpec {
    /// A ROCm release, such as `6.3.3`. A folder of that name is written `./6.3.3`.
    Release(String),
    /// The distribution's package.
    Apt,
    /// A library file or an install prefix.
    Path(PathBuf),
}

impl From<OsString> for RuntimeSpec {
    fn from(text: OsString) -> Self {
        let is_number = |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit());
        match text.to_str().map(str::trim) {
            Some(word) if word.eq_ignore_ascii_case("apt") => Self::Apt,
            Some(word) if word.contains('.') && word.split('.').all(is_number) => {
                Self::Release(word.to_owned())
            }
            _ => Self::Path(text.into()),
        }
    }
}

/// Where a runtime came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Given,
    Installed,
    CondaForge,
    Apt,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Given => "given by path",
            Self::Installed => "installed",
            Self::CondaForge => "conda-forge",
            Self::Apt => "apt",
        })
    }
}

/// A copy of ROCr on disk.
#[derive(Clone, Debug)]
pub(crate) struct Runtime {
    /// The shared library, as an absolute path.
    pub(crate) library: PathBuf,
    /// The ROCm release, where the package says. The library itself does not know it.
    pub(crate) release: Option<String>,
    pub(crate) origin: Origin,
}

impl Runtime {
    /// The runtime that `spec` names, fetched first if need be.
    pub(crate) fn resolve(spec: &RuntimeSpec, offline: bool) -> Result<Self> {
        match spec {
            RuntimeSpec::Path(path) => Self::at(path, Origin::Given),
            RuntimeSpec::Apt => Package::apt()?.get_or_fetch(offline),
            RuntimeSpec::Release(release) => Self::release(release, offline),
        }
    }

    /// The ROCm installed on the machine whose file system is at `root`.
    pub(crate) fn installed(root: &Path) -> Result<Self> {
        installed::candidates(root)
            .find_map(|place| Self::at(&place, Origin::Installed).ok())
            .context(
                "no HSA runtime is installed (looked in ROCM_PATH, /opt/rocm, the loader's path \
                 and Python's _rocm_sdk_core)\n  \
                 remedy: install ROCm, or name a runtime, as in --runtime 6.3.3, --runtime apt or \
                 --runtime PREFIX",
            )
    }

    /// The runtime for a machine with none installed.
    pub(crate) fn fetch_default(offline: bool) -> Result<Self> {
        let conda = Package::conda(DEFAULT_RELEASE)?;
        if let Some(runtime) = conda.cached() {
            return Ok(runtime);
        }
        if conda::client().is_some() && !offline {
            return conda.get_or_fetch(offline);
        }
        Package::apt()?
            .get_or_fetch(offline)
            .context("no HSA runtime is installed")
    }

    /// The folder that holds the library, and the libraries that came with it.
    pub(crate) fn folder(&self) -> &Path {
        self.library.parent().unwrap_or(Path::new("/"))
    }

    /// The value of `--runtime` that chooses it again.
    pub(crate) fn argument(&self) -> String {
        match (self.origin, &self.release) {
            (Origin::CondaForge | Origin::Apt, Some(release)) => release.clone(),
            _ => self.library.display().to_string(),
        }
    }

    /// 1 and 14 for a library whose real name is `libhsa-runtime64.so.1.14.0`.
    pub(crate) fn library_version(&self) -> Option<(u64, u64)> {
        let real = self.library.canonicalize().ok()?;
        let (_, version) = real.file_name()?.to_str()?.split_once(".so.")?;
        let mut numbers = version.split('.').map(|number| number.parse().ok());
        Some((numbers.next()??, numbers.next()??))
    }

    /// The folder that holds `hsa/hsa.h`, if the headers came with the library.
    pub(crate) fn include_folder(&self) -> Option<PathBuf> {
        let prefixes = self.folder().ancestors().skip(1).take(2);
        prefixes
            .map(|prefix| prefix.join("include"))
            .find(|folder| folder.join("hsa/hsa.h").is_file())
    }

    /// A release from conda-forge, or from the distribution if that is the one it ships.
    fn release(wanted: &str, offline: bool) -> Result<Self> {
        let is_wanted = |runtime: &Self| {
            let release = runtime.release.as_deref().unwrap_or_default();
            format!("{release}.").starts_with(&format!("{wanted}."))
        };
        let (conda, apt) = (Package::conda(wanted)?, Package::apt()?);
        if let Some(runtime) = conda.cached().or_else(|| apt.cached().filter(is_wanted)) {
            return Ok(runtime);
        }
        conda.get_or_fetch(offline).or_else(|from_conda| {
            if offline {
                return Err(from_conda);
            }
            let from_apt = match apt.get_or_fetch(offline) {
                Ok(runtime) if is_wanted(&runtime) => return Ok(runtime),
                Ok(other) => anyhow!("it has {}", other.release.unwrap_or_default()),
                Err(error) => error,
            };
            bail!("ROCr {wanted} is not to be had\n{from_conda:#}\nfrom apt: {from_apt:#}")
        })
    }

    /// The library at `path`, or under it if it is a folder.
    fn at(path: &Path, origin: Origin) -> Result<Self> {
        let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
        let folders = ["", "usr"].into_iter().flat_map(|prefix| {
            ["lib", "lib64", &multiarch, ""].map(|folder| path.join(prefix).join(folder))
        });
        let library = [path.to_owned()]
            .into_iter()
            .chain(folders.map(|folder| folder.join(SONAME)))
            .find(|candidate| candidate.is_file())
            .with_context(|| {
                format!(
                    "there is no {SONAME} at {}\n  remedy: give --runtime the library, its install \
                     prefix, a release such as {DEFAULT_RELEASE}, or apt",
                    path.display()
                )
            })?;
        let library = path::absolute(library)?;
        Ok(Self {
            release: installed::release_of(&library),
            library,
            origin,
        })
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.release {
            Some(release) => write!(f, "ROCr {release} ({})", self.origin),
            None => write!(f, "ROCr at {}", self.library.display()),
        }
    }
}

/// Installs a runtime in a cache entry, and returns its release.
type Install = Box<dyn Fn(&Filling) -> Result<String>>;

/// A runtime that a package manager can put in the cache.
struct Package {
    entry: Entry,
    origin: Origin,
    description: String,
    install: Install,
}

impl Package {
    fn conda(release: &str) -> Result<Self> {
        let wanted = release.to_owned();
        Ok(Self {
            entry: Self::entry(&format!("conda-{release}"))?,
            origin: Origin::CondaForge,
            description: format!("ROCr {release} from conda-forge"),
            install: Box::new(move |filling| conda::install(&wanted, filling)),
        })
    }

    fn apt() -> Result<Self> {
        Ok(Self {
            entry: Self::entry(&format!("apt-{}", apt::distribution()))?,
            origin: Origin::Apt,
            description: "the distribution's ROCr".to_owned(),
            install: Box::new(apt::install),
        })
    }

    /// Cluster nodes of different kinds often share a home folder.
    fn entry(name: &str) -> Result<Entry> {
        Ok(Cache::open()?.entry("runtimes", &format!("{name}-{}", env::consts::ARCH)))
    }

    fn cached(&self) -> Option<Runtime> {
        self.runtime(self.entry.get()?).ok()
    }

    fn get_or_fetch(&self, offline: bool) -> Result<Runtime> {
        let Self { description, .. } = self;
        let release = self.entry.get_or_fill(|filling| {
            ensure!(
                !offline,
                "it is not in the cache, and --offline forbids fetching it\n  \
                 remedy: run once without --offline, or give --runtime an install prefix"
            );
            let folder = filling.folder();
            eprintln!("Fetching {description} into {}", folder.display());
            let release = (self.install)(filling)?;
            Runtime::at(folder, self.origin)?;
            Ok(release)
        });
        self.runtime(release.with_context(|| format!("cannot get {description}"))?)
    }

    fn runtime(&self, release: String) -> Result<Runtime> {
        let folder = self.entry.folder();
        let found = Runtime::at(folder, self.origin).map_err(|_| {
            anyhow!(
                "the cached runtime is damaged\n  remedy: delete {}",
                folder.display()
            )
        })?;
        Ok(Runtime {
            release: Some(release),
            ..found
        })
    }
}

/// The first program called `name` on `PATH`.
fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|program| program.is_file())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn specs_are_told_apart_by_their_shape() {
        let spec = |text: &str| RuntimeSpec::from(OsString::from(text));
        assert_eq!(spec("6.3.3"), RuntimeSpec::Release("6.3.3".into()));
        assert_eq!(spec("6.1"), RuntimeSpec::Release("6.1".into()));
        assert_eq!(spec("APT"), RuntimeSpec::Apt);
        for path in ["./6.3.3", "/opt/rocm-6.3.3", ".", "..", "7", "build"] {
            assert_eq!(spec(path), RuntimeSpec::Path(path.into()));
        }
    }

    #[test]
    fn the_library_is_found_in_every_usual_layout() {
        let multiarch = format!("usr/lib/{}-linux-gnu", env::consts::ARCH);
        for layout in ["", "lib", "lib64", &multiarch] {
            let prefix = tempfile::tempdir().unwrap();
            assert!(Runtime::at(prefix.path(), Origin::Given).is_err());

            let library = prefix.path().join(layout).join(SONAME);
            fs::create_dir_all(library.parent().unwrap()).unwrap();
            fs::write(&library, "").unwrap();
            for given in [prefix.path(), &library] {
                assert_eq!(Runtime::at(given, Origin::Given).unwrap().library, library);
            }
        }
    }
}
