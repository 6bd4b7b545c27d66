//! Which of apt's sources is a mirror of Debian, and the keys that must have signed it.

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::cache::{Filling, env_path};
use crate::runtime::apt;

pub(super) const MIRROR_VARIABLE: &str = "HSA_STRESS_DEBIAN_MIRROR";
const KEYRING_VARIABLE: &str = "HSA_STRESS_DEBIAN_KEYRING";
const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The only keys to trust. apt's other keys would let a third party's source pass for Debian.
///
/// It is a copy, since apt takes no space in the path, and reads it as another user when run by root.
pub(super) fn keyring() -> Result<NamedTempFile> {
    let keyring = env_path(KEYRING_VARIABLE).unwrap_or_else(|| DEBIAN_KEYRING.into());
    let keys = fs::read(&keyring).with_context(|| {
        format!(
            "cannot read the keys that verify Debian's packages from {}\n  \
             remedy: install debian-archive-keyring, or name a keyring in {KEYRING_VARIABLE}",
            keyring.display()
        )
    })?;
    // apt tells the two forms of keyring apart by name.
    let is_armored = keys.starts_with(b"-----");
    let copy = NamedTempFile::with_suffix(if is_armored { ".asc" } else { ".gpg" })?;
    fs::write(&copy, keys)?;
    fs::set_permissions(&copy, Permissions::from_mode(0o644))?;
    Ok(copy)
}

/// The addresses to try, likeliest first. Only a signature shows which one really is Debian.
pub(super) fn candidates(filling: &Filling) -> Result<Vec<String>> {
    let chosen = env::var(MIRROR_VARIABLE).unwrap_or_default();
    let chosen = chosen.trim().replace(' ', "%20");
    if chosen.starts_with('/') {
        return Ok(vec![format!("file:{chosen}")]);
    } else if !chosen.is_empty() {
        ensure!(
            chosen.contains(':') && !chosen.contains(char::is_whitespace),
            "{MIRROR_VARIABLE} must be an address, as in a sources list, or an absolute path"
        );
        return Ok(vec![chosen]);
    }
    // apt reads both formats of its sources for us.
    let sources = filling.run(Command::new("apt-get").args([
        "indextargets",
        "--no-release-info",
        "--format",
        "$(RELEASE) $(COMPONENT) $(REPO_URI)",
        "Created-By: Packages",
    ]))?;
    let codename = apt::os_release("VERSION_CODENAME");
    let codename = codename.filter(|_| apt::os_release("ID").as_deref() == Some("debian"));
    Some(rank(&sources, codename.as_deref()))
        .filter(|mirrors| !mirrors.is_empty())
        .with_context(|| {
            format!(
                "none of apt's sources is a mirror of Debian\n  \
                 remedy: set {MIRROR_VARIABLE} to the address of one"
            )
        })
}

/// Picks from lines of `SUITE COMPONENT ADDRESS`, on a host that runs Debian's suite `codename`.
fn rank(sources: &str, codename: Option<&str>) -> Vec<String> {
    let mains = sources.lines().filter_map(|line| line.split_once(" main "));
    let mains: Vec<_> = mains.collect();
    let is_debians = |suite: &str| Some(suite) == codename || super::suites().contains(&suite);
    let mut mirrors = Vec::new();
    for &(suite, address) in &mains {
        if is_debians(suite) && !mirrors.contains(&address) {
            mirrors.push(address);
        }
    }
    // Vendors name their suites after Debian's, but have no `-updates` beside them.
    mirrors.sort_by_key(|&address| {
        let has_updates = (mains.iter()).any(|it| it.1 == address && it.0.ends_with("-updates"));
        (!has_updates, !address.ends_with("/debian/"))
    });
    let encode = |address: &str| address.replace(' ', "%20");
    mirrors.into_iter().map(encode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debian_is_told_from_the_sources_beside_it() {
        let sources = "\
            bookworm stable file:/containers/debian/\n\
            jammy main file:/rocm/\n\
            bookworm main file:/vendor/debian/12/\n\
            bookworm-security main file:/debian-security/\n\
            bookworm main file:/my mirror/\n\
            bookworm main file:/my mirror/\n\
            bookworm contrib file:/my mirror/\n\
            bookworm-updates main file:/my mirror/\n\
            sid main file:/other/debian/\n";
        let expected = [
            "file:/my%20mirror/",
            "file:/other/debian/",
            "file:/vendor/debian/12/",
        ];
        assert_eq!(rank(sources, Some("bookworm")), expected);
        assert!(rank("jammy main file:/ubuntu/\n", None).is_empty());
    }
}
