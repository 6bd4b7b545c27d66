//! Fetching AMD's own build, through the user's pip and so their index settings.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow};

use super::on_path;
use crate::cache::Filling;

/// Holds both the library and its headers.
pub(super) const PACKAGE: &str = "rocm-sdk-core";

/// The install prefix inside the wheel.
pub(super) const FOLDER: &str = "_rocm_sdk_core";

/// Unpacks the wheel of `version` into the entry, and returns that version in full.
pub(super) fn install(version: &str, filling: &Filling) -> Result<String> {
    let pip = ["pip", "pip3"].into_iter().find_map(on_path).context(
        "neither pip nor pip3 is on PATH\n  remedy: install pip, or activate an environment",
    )?;
    let mut install = Command::new(pip);
    install
        .args(["install", "--no-input", "--no-deps", "--no-compile"])
        // Building a source package would run its code.
        .args(["--only-binary", ":all:", "--no-user", "--target"])
        .arg(filling.folder())
        // Nothing is installed into any environment.
        .env("PIP_REQUIRE_VIRTUALENV", "0")
        // An exact version admits a pre-release, and so a nightly.
        .arg(format!("{PACKAGE}=={version}"));
    filling.run(&mut install).map_err(|error| {
        anyhow!(
            "{error:#}\n  remedy: name one of the versions on offer, and AMD's index in \
             PIP_INDEX_URL or pip's configuration"
        )
    })?;
    version_of(&filling.folder().join(FOLDER)).context("pip did not install the package")
}

/// The version of the wheel that `prefix` came from, which is recorded beside it.
pub(super) fn version_of(prefix: &Path) -> Option<String> {
    let site = prefix.parent().filter(|_| prefix.ends_with(FOLDER))?;
    fs::read_dir(site).ok()?.flatten().find_map(|entry| {
        let name = entry.file_name();
        let record = name.to_str()?.strip_suffix(".dist-info")?;
        Some(record.strip_prefix("rocm_sdk_core-")?.to_owned())
    })
}
