//! Fetching a release from conda-forge, through the user's own client and so their mirrors.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use rustix::fs::{Access, access};

use super::on_path;
use crate::cache::{Filling, env_path};

/// Holds both the library and its headers.
const PACKAGE: &str = "rocr-runtime";

/// The quickest client on `PATH`.
pub(super) fn client() -> Option<PathBuf> {
    ["micromamba", "mamba", "conda"]
        .into_iter()
        .find_map(on_path)
}

/// Makes the entry a conda prefix holding `release`, and returns that release in full.
pub(super) fn install(release: &str, filling: &Filling) -> Result<String> {
    let client = client().context(
        "none of micromamba, mamba and conda is on PATH\n  \
         remedy: install one, or use --runtime apt",
    )?;
    let mut create = Command::new(client);
    create
        .args(["create", "--yes", "--override-channels"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(filling.folder())
        .arg(format!("{PACKAGE}={release}"));

    // The clients keep their lists and downloads in the home folder, and fail without one.
    let spare_home = tempfile::tempdir()?;
    if env_path("HOME").is_none_or(|home| access(&home, Access::WRITE_OK).is_err()) {
        create.env("HOME", spare_home.path());
    }
    // They also want to make the prefix themselves.
    fs::remove_dir(filling.folder())?;
    filling.run(&mut create)?;
    release_in(filling.folder()).context("the client did not install the package")
}

/// The release in a conda prefix, which lists each package as `NAME-VERSION-BUILD.json`.
pub(super) fn release_in(prefix: &Path) -> Option<String> {
    let mut records = fs::read_dir(prefix.join("conda-meta")).ok()?.flatten();
    records.find_map(|record| {
        let name = record.file_name();
        let mut fields = name.to_str()?.rsplitn(3, '-').skip(1);
        let (version, package) = (fields.next()?, fields.next()?);
        (package == PACKAGE).then(|| version.to_owned())
    })
}
