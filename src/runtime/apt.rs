//! Running apt without root, and unpacking the distribution's own ROCr with it.
//!
//! apt runs with the system's settings and proxies, but on package lists of our own: the system's
//! are often empty or stale, and only root can refresh them.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::on_path;
use crate::cache::Filling;

pub(super) const LIBRARY_PACKAGE: &str = "libhsa-runtime64-1";
pub(super) const HEADER_PACKAGE: &str = "libhsa-runtime-dev";
pub(super) const LIBC_PACKAGE: &str = "libc6";

/// The system's hooks and locks guard the system's lists, which we leave alone.
const SETTINGS: &str = r#"
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear Acquire::IndexTargets::deb::DEP-11;
#clear Acquire::IndexTargets::deb::Contents-deb;
#clear Acquire::IndexTargets::deb::CNF;
Acquire::Languages "none";
Debug::NoLocking "true";
"#;

/// apt, with its lists in one folder and all else that it writes in a temporary one.
pub(super) struct Apt {
    scratch: TempDir,
    options: Vec<OsString>,
}

impl Apt {
    /// Keeps its files in `folder`, where the package lists remain afterwards.
    pub(super) fn new(folder: &Path) -> Result<Self> {
        on_path("apt-get").context(
            "apt-get is not on PATH\n  \
             remedy: install ROCm, or put micromamba, mamba or conda on PATH",
        )?;
        let lists = folder.join("lists");
        fs::create_dir_all(lists.join("partial"))?;
        let scratch = TempDir::new_in(folder)?;
        let path = scratch.path().to_owned();
        fs::write(path.join("apt.conf"), SETTINGS)?;
        let options = vec!["--config-file".into(), path.join("apt.conf").into()];
        let mut apt = Self { scratch, options };
        fs::create_dir_all(apt.archives().join("partial"))?;
        apt.set("Dir::State::Lists", lists);
        apt.set("Dir::Cache", path);
        apt.set("Dir::Cache::Archives", apt.archives());
        Ok(apt)
    }

    pub(super) fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        let mut setting = OsString::from(format!("{name}="));
        setting.push(value);
        self.options.extend(["--option".into(), setting]);
    }

    /// A private folder that goes when this does.
    pub(super) fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// `apt-get` or `apt-cache`, with our settings.
    pub(super) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .arg("--quiet")
            .args(&self.options)
            .env("LC_ALL", "C")
            // `apt-get download` writes to the current folder.
            .current_dir(self.archives());
        command
    }

    /// Unpacks each downloaded package into the folder that `place` gives for its name, if any,
    /// and returns the release of the runtime among them.
    pub(super) fn unpack(
        &self,
        filling: &Filling,
        place: impl Fn(&str) -> Option<PathBuf>,
    ) -> Result<String> {
        let mut release = None;
        for archive in fs::read_dir(self.archives())? {
            let archive = archive?;
            let name = archive.file_name().to_string_lossy().into_owned();
            let Some((package, version)) = package_and_version(&name) else {
                continue;
            };
            if package == LIBRARY_PACKAGE {
                release = Some(upstream_version(version).to_owned());
            }
            if let Some(folder) = place(package) {
                let mut unpack = Command::new("dpkg-deb");
                filling.run(unpack.arg("--extract").args([archive.path(), folder]))?;
            }
        }
        release.with_context(|| format!("apt-get did not download {LIBRARY_PACKAGE}"))
    }

    fn archives(&self) -> PathBuf {
        self.scratch().join("archives")
    }
}

/// A field of `/etc/os-release`.
pub(super) fn os_release(key: &str) -> Option<String> {
    let text = fs::read_to_string("/etc/os-release").ok()?;
    let mut values = (text.lines()).filter_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    Some(values.next()?.trim_matches(['"', '\'']).to_owned())
}

/// Such as `debian-12`. Packages from one distribution need not load on another.
pub(super) fn distribution() -> String {
    ["ID", "VERSION_ID"]
        .map(|key| os_release(key).unwrap_or_else(|| "unknown".to_owned()))
        .join("-")
}

/// Unpacks the distribution's library, its headers and whichever dependencies the system lacks
/// into the entry, and returns the release.
pub(super) fn install(filling: &Filling) -> Result<String> {
    let state = filling.folder().join("apt");
    let apt = Apt::new(&state)?;
    // An update fails if any one source does, which matters only if the download then fails.
    let update = filling.run(apt.command("apt-get").arg("update"));
    let download = filling.run(
        apt.command("apt-get")
            .args(["install", "--yes", "--download-only", "--reinstall"])
            .args(["--no-install-recommends", LIBRARY_PACKAGE, HEADER_PACKAGE]),
    );
    download.or_else(|error| update.and(Err(error)))?;
    // A C library must stay with the loader that it was built with.
    let place = |package: &str| (package != LIBC_PACKAGE).then(|| filling.folder().to_owned());
    let release = apt.unpack(filling, place)?;
    fs::remove_dir_all(state)?;
    Ok(release)
}

/// The release of the distribution's package, if dpkg installed `library` from it.
pub(super) fn version_owning(library: &Path) -> Option<String> {
    let query = |arguments: &[&str]| {
        let mut query = Command::new("dpkg-query");
        let output = query.args(arguments).arg(LIBRARY_PACKAGE).output().ok()?;
        String::from_utf8(output.stdout).ok()
    };
    let files = query(&["--listfiles"])?;
    files.lines().find(|&file| Path::new(file) == library)?;
    let version = query(&["--show", "--showformat=${Version}"])?;
    Some(upstream_version(&version).to_owned())
}

/// Reads `PACKAGE_VERSION_ARCH.deb`.
fn package_and_version(file_name: &str) -> Option<(&str, &str)> {
    let mut fields = file_name.strip_suffix(".deb")?.split('_');
    fields.next().zip(fields.next())
}

/// Reads `[EPOCH:]RELEASE[+-~REVISION]`. In a file name, the colon is `%3a`.
pub(super) fn upstream_version(version: &str) -> &str {
    let epoch = version.split_once(':').or(version.split_once("%3a"));
    let version = epoch.map_or(version, |(_, rest)| rest);
    version.split(['+', '-', '~']).next().unwrap_or(version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_read_from_an_archive_name() {
        for name in ["a-1_5.2.3-3_amd64.deb", "a-1_1%3a5.2.3+dfsg-1_amd64.deb"] {
            let (package, version) = package_and_version(name).unwrap();
            assert_eq!((package, upstream_version(version)), ("a-1", "5.2.3"));
        }
        assert_eq!(package_and_version("partial"), None);
        assert_eq!(upstream_version("1:7.2.4+dfsg-1~exp1"), "7.2.4");
    }
}
