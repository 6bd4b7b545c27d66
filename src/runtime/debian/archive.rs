//! One suite of Debian's archive, read through apt as if nothing were installed.

use std::fs;
use std::process::Command;

use anyhow::{Result, bail};

use super::mirror;
use crate::cache::Filling;
use crate::runtime::apt::{Apt, HEADER_PACKAGE, LIBRARY_PACKAGE};

/// apt's settings that differ from the system's.
const SETTINGS: [(&str, &str); 10] = [
    ("Dir::Etc::SourceParts", "/dev/null"),
    ("Dir::Etc::Preferences", "/dev/null"),
    ("Dir::Etc::PreferencesParts", "/dev/null"),
    ("Dir::State::Status", "/dev/null"),
    ("APT::Default-Release", ""),
    // The lists of other suites stay, for the next fetch.
    ("APT::Get::List-Cleanup", "false"),
    // An unreachable mirror is otherwise only a warning.
    ("APT::Update::Error-Mode", "any"),
    ("Acquire::AllowInsecureRepositories", "false"),
    ("Acquire::AllowDowngradeToInsecureRepositories", "false"),
    ("APT::Get::AllowUnauthenticated", "false"),
];

/// A suite whose package list is fresh and verified.
pub(super) struct Suite<'a> {
    name: String,
    pub(super) apt: Apt,
    lists: &'a Filling<'a>,
}

impl<'a> Suite<'a> {
    /// Updates the suite's list among `lists`. apt downloads only what has changed.
    pub(super) fn open(name: &str, lists: &'a Filling<'a>) -> Result<Self> {
        let mut apt = Apt::new(lists.folder())?;
        for (setting, value) in SETTINGS {
            apt.set(setting, value);
        }
        apt.set("Dir::Cache::pkgcache", "pkgcache.bin");
        let sources = apt.scratch().join("sources.list");
        apt.set("Dir::Etc::SourceList", &sources);
        let keyring = mirror::keyring()?;
        let architecture = lists.run(Command::new("dpkg").arg("--print-architecture"))?;
        let options = format!(
            "[arch={} signed-by={}]",
            architecture.trim(),
            keyring.path().display()
        );

        let mut failures = Vec::new();
        for mirror in mirror::candidates(lists)? {
            let lines = [name].into_iter().chain(base_of(name));
            let lines = lines.map(|suite| format!("deb {options} {mirror} {suite} main\n"));
            fs::write(&sources, lines.collect::<String>())?;
            // A suite's label changes when Debian makes a release, which apt wants confirmed.
            let update = ["update", "--allow-releaseinfo-change"];
            match lists.run(apt.command("apt-get").args(update)) {
                Ok(_) => {
                    let name = name.to_owned();
                    return Ok(Self { name, apt, lists });
                }
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        bail!(
            "cannot read Debian's suite {name}: {}\n  \
             remedy: check the suite's name and the network, or set {} to a mirror that has it",
            failures.join("\n"),
            mirror::MIRROR_VARIABLE
        )
    }

    /// The versions of the runtime's package, newest first.
    pub(super) fn versions(&self) -> Result<Vec<String>> {
        let mut madison = self.apt.command("apt-cache");
        let table = self.lists.run(madison.args(["madison", LIBRARY_PACKAGE]))?;
        let origin = format!(" {}/main ", self.name);
        let rows = table.lines().filter(|row| row.contains(&origin));
        let versions = rows.filter_map(|row| Some(row.split('|').nth(1)?.trim().to_owned()));
        Ok(versions.collect())
    }

    /// Downloads the runtime of that `version`, its headers, and all that the runtime depends on.
    pub(super) fn download(&self, version: &str) -> Result<()> {
        let plan = |options: &[&str]| {
            self.lists.run(
                (self.apt.command("apt-get"))
                    .args(["install", "--simulate", "--no-install-recommends"])
                    .args(options)
                    .arg(format!("{LIBRARY_PACKAGE}={version}")),
            )
        };
        // Dependencies come from the base suite if they can, since experimental has a C library too.
        let base = base_of(&self.name).unwrap_or(&self.name);
        let plan = plan(&["--target-release", base])
            .or_else(|_| plan(&["--target-release", &self.name]))?;
        // Each line is `Inst PACKAGE (VERSION ORIGIN [ARCHITECTURE])`.
        let packages = plan.lines().filter_map(|line| {
            let (package, rest) = line.strip_prefix("Inst ")?.split_once(" (")?;
            Some(format!("{package}={}", rest.split(' ').next()?))
        });
        self.lists.run(
            (self.apt.command("apt-get").arg("download"))
                .args(packages)
                .arg(format!("{HEADER_PACKAGE}={version}")),
        )?;
        Ok(())
    }
}

/// The complete suite that a partial one adds packages to.
fn base_of(suite: &str) -> Option<&str> {
    match suite {
        "experimental" => Some(super::NEWEST_SUITE),
        _ => Some(suite.split_once('-')?.0),
    }
}
