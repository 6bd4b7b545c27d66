//! Unpacking the distribution's ROCr into the cache, without root.
//!
//! apt runs with the system's sources and proxies, but on package lists of our own: the system's
//! are often empty or stale, and only root can refresh them.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::on_path;
use crate::cache::Filling;

const LIBRARY_PACKAGE: &str = "libhsa-runtime64-1";
const HEADER_PACKAGE: &str = "libhsa-runtime-dev";

/// The system's hooks and locks guard the system's lists, which we leave alone.
const SETTINGS: &str = r#"
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear Acquire::IndexTargets::deb::DEP-11;
Acquire::Languages "none";
Debug::NoLocking "true";
"#;

/// Such as `debian-12`. Packages from one distribution need not load on another.
pub(super) fn distribution() -> String {
    let text = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let field = |key| text.lines().find_map(|line| line.strip_prefix(key));
    ["ID=", "VERSION_ID="]
        .map(|key| field(key).unwrap_or("unknown").trim_matches(['"', '\'']))
        .join("-")
}

/// Unpacks the library, its headers and whichever dependencies the system lacks into the entry,
/// and returns the release.
pub(super) fn install(filling: &Filling) -> Result<String> {
    let program = on_path("apt-get").context(
        "apt-get is not on PATH\n  \
         remedy: install ROCm, or put micromamba, mamba or conda on PATH",
    )?;
    let state = filling.folder().join("apt");
    fs::create_dir_all(state.join("lists/partial"))?;
    fs::create_dir_all(state.join("archives/partial"))?;
    fs::write(state.join("apt.conf"), SETTINGS)?;
    let apt_get = || {
        let mut command = Command::new(&program);
        command
            .args(["--quiet", "--yes", "--config-file"])
            .arg(state.join("apt.conf"))
            .args(option("Dir::State::Lists", &state.join("lists")))
            .args(option("Dir::Cache", &state))
            .args(option("Dir::Cache::Archives", &state.join("archives")));
        command
    };

    // An update fails if any one source does, which matters only if the download then fails.
    let update = filling.run(apt_get().arg("update"));
    let download = filling.run(
        apt_get()
            .args(["install", "--download-only", "--reinstall"])
            .args(["--no-install-recommends", LIBRARY_PACKAGE, HEADER_PACKAGE]),
    );
    download.or_else(|error| update.and(Err(error)))?;

    let mut release = None;
    for archive in fs::read_dir(state.join("archives"))? {
        let archive = archive?;
        let name = archive.file_name();
        match package_and_release(&name.to_string_lossy()) {
            // A C library must stay with the loader that it was built with.
            None | Some(("libc6", _)) => continue,
            Some((LIBRARY_PACKAGE, found)) => release = Some(found.to_owned()),
            Some(_) => {}
        }
        let mut unpack = Command::new("dpkg-deb");
        filling.run(
            unpack
                .arg("--extract")
                .args([&archive.path(), filling.folder()]),
        )?;
    }
    fs::remove_dir_all(state)?;
    release.with_context(|| format!("apt-get did not download {LIBRARY_PACKAGE}"))
}

fn option(name: &str, path: &Path) -> [OsString; 2] {
    let mut setting = OsString::from(format!("{name}="));
    setting.push(path);
    ["--option".into(), setting]
}

/// Reads `PACKAGE_[EPOCH%3a]RELEASE[+-~REVISION]_ARCH.deb`.
fn package_and_release(file_name: &str) -> Option<(&str, &str)> {
    let (package, rest) = file_name.strip_suffix(".deb")?.split_once('_')?;
    let version = rest.rsplit("%3a").next()?;
    Some((package, version.split(['+', '-', '~', '_']).next()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_read_from_an_archive_name() {
        for name in ["a-1_5.2.3-3_amd64.deb", "a-1_1%3a5.2.3+dfsg-1_amd64.deb"] {
            assert_eq!(package_and_release(name), Some(("a-1", "5.2.3")));
        }
        assert_eq!(package_and_release("partial"), None);
    }
}
