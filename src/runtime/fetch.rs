//! Getting a runtime into the cache, from whichever package manager has it.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hsa_stress_model::release::{self, Source};

use super::{Origin, Runtime, Wanted, apt, conda, debian, pip};
use crate::cache::{Cache, Entry, Filling};
use crate::note::note;

/// How long a Debian suite is taken to have the release that it had when last asked.
const SUITE_MEMORY: Duration = Duration::from_secs(24 * 60 * 60);

const OFFLINE: &str = "it is not in the cache, and --offline forbids fetching it\n  \
                       remedy: run once without --offline, or give --runtime an install prefix";

/// The runtime for a machine with none installed: conda-forge's newest, or the distribution's.
pub(super) fn default(offline: bool) -> Result<Runtime> {
    let newest = release::tested().rfind(|release| release.source == Some(Source::CondaForge));
    let conda = Package::conda(&newest.context("no release is on conda-forge")?.rocm.into())?;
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

/// A release from conda-forge or Debian, or from the distribution if that is the one it ships.
pub(super) fn release(wanted: &Wanted, offline: bool) -> Result<Runtime> {
    let is_wanted = |runtime: &Runtime| {
        (runtime.release).is_some_and(|release| wanted.matches(&release.to_string()))
    };
    let (conda, debian) = (Package::conda(wanted)?, Package::debian(wanted, None)?);
    let mut packages = match wanted.is_debians() {
        true => vec![debian, Package::apt()?, conda],
        false => vec![conda, debian, Package::apt()?],
    };
    if let Some(runtime) = packages.iter().filter_map(Package::cached).find(is_wanted) {
        return Ok(runtime);
    }
    // Asking takes a while, so whoever is known not to have it is not asked.
    packages.retain(|package| match package.origin {
        Origin::CondaForge => !wanted.is_debians(),
        Origin::Debian => !wanted.is_conda_forges(),
        _ => true,
    });
    let mut failures = Vec::new();
    for package in packages {
        failures.push(match package.get_or_fetch(offline) {
            Ok(runtime) if is_wanted(&runtime) => return Ok(runtime),
            Ok(other) => format!("The distribution's own package is {other}"),
            Err(error) if offline => return Err(error),
            Err(error) => format!("{error:#}"),
        });
    }
    bail!("{}", failures.join("\n"))
}

/// The release that a Debian suite has. A run a day asks the archive, and the others remember.
pub(super) fn suite(name: &str, offline: bool) -> Result<Runtime> {
    let answer = entry("suites", name)?;
    let release = match offline {
        true => answer.get().context(OFFLINE),
        false => answer.get_or_refresh(SUITE_MEMORY, || debian::release_in(name)),
    };
    let release = release.with_context(|| format!("cannot get debian:{name}"))?;
    let wanted = Wanted::parse(&release).with_context(|| format!("{name} has `{release}`"))?;
    Package::debian(&wanted, Some(name))?.get_or_fetch(offline)
}

/// Cluster nodes of different kinds often share a home folder.
fn entry(kind: &str, name: &str) -> Result<Entry> {
    Ok(Cache::open()?.entry(kind, &format!("{name}-{}", env::consts::ARCH)))
}

/// Installs a runtime in a cache entry, and returns its release.
type Install<'a> = Box<dyn Fn(&Filling) -> Result<String> + 'a>;

/// A runtime that a package manager can put in the cache.
pub(super) struct Package<'a> {
    entry: Entry,
    origin: Origin,
    description: String,
    install: Install<'a>,
}

impl<'a> Package<'a> {
    fn conda(wanted: &Wanted) -> Result<Self> {
        let release = wanted.to_string();
        Ok(Self {
            entry: entry("runtimes", &format!("conda-{wanted}"))?,
            origin: Origin::CondaForge,
            description: format!("ROCm {wanted} from conda-forge"),
            install: Box::new(move |filling| conda::install(&release, filling)),
        })
    }

    pub(super) fn apt() -> Result<Self> {
        Ok(Self {
            entry: entry("runtimes", &format!("apt-{}", apt::distribution()))?,
            origin: Origin::Apt,
            description: "the distribution's ROCr".to_owned(),
            install: Box::new(apt::install),
        })
    }

    pub(super) fn debian(wanted: &'a Wanted, suite: Option<&'a str>) -> Result<Self> {
        Ok(Self {
            entry: entry("runtimes", &format!("debian-{wanted}"))?,
            origin: Origin::Debian,
            description: format!("ROCm {wanted} from Debian"),
            install: Box::new(move |filling| debian::install(wanted, suite, filling)),
        })
    }

    pub(super) fn pip(version: &'a str) -> Result<Self> {
        Ok(Self {
            entry: entry("runtimes", &format!("pip-{version}"))?,
            origin: Origin::Pip(version.to_owned()),
            description: format!("{} {version} through pip", pip::PACKAGE),
            install: Box::new(move |filling| pip::install(version, filling)),
        })
    }

    fn cached(&self) -> Option<Runtime> {
        self.entry.get()?;
        self.runtime().ok()
    }

    pub(super) fn get_or_fetch(&self, offline: bool) -> Result<Runtime> {
        let Self { description, .. } = self;
        let filled = self.entry.get_or_fill(|filling| {
            ensure!(!offline, OFFLINE);
            let folder = filling.folder();
            note(&format!("Fetching {description} into {}", folder.display()));
            let release = (self.install)(filling)?;
            Runtime::at(folder, self.origin.clone()).context("the package holds no runtime")?;
            Ok(release)
        });
        filled.with_context(|| format!("cannot get {description}"))?;
        self.runtime()
    }

    fn runtime(&self) -> Result<Runtime> {
        let folder = self.entry.folder();
        Runtime::at(folder, self.origin.clone()).ok_or_else(|| {
            let folder = folder.display();
            anyhow!("the cached runtime is damaged\n  remedy: delete {folder}")
        })
    }
}
