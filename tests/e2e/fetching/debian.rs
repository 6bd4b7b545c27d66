//! Fetching from Debian's suites, tried on a small signed mirror in a folder.

use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, SystemTime};

use super::{PRINT_LIBRARY, WRONG, library_of};
use crate::support::{Run, Sandbox, repository};

const GONE: &str = "has left Debian's archive";

/// A mirror, and a machine whose apt knows only the sources under `apt/`.
struct Archive(Sandbox);

impl Archive {
    /// Every suite exists, and has no runtime.
    fn new() -> Self {
        let archive = Self(Sandbox::new());
        let etc = archive.0.path("apt");
        archive.0.write("apt.conf", format!("Dir::Etc {etc:?};"));
        archive.0.write("apt/apt.conf.d/empty", "");
        archive.0.write("apt/sources.list", "");
        archive.script(&["keys"]);
        let suites = [
            "trixie",
            "sid",
            "experimental",
            "testing",
            "stable",
            "oldstable",
        ];
        for suite in suites {
            archive.publish(suite, "");
        }
        archive
    }

    fn script(&self, arguments: &[&str]) {
        let mut script = Command::new(repository("tests/e2e/fetching/mirror"));
        script.args(arguments).current_dir(self.0.root()).exits(0);
    }

    /// Replaces what `suite` has with the runtime of that `version`, or with none.
    fn publish(&self, suite: &str, version: &str) {
        self.script(&["publish", "debian", suite, version]);
    }

    /// Under the sandbox, as a sources list writes it.
    fn address(&self, folder: &str) -> String {
        format!("file:{}", self.0.path(folder).display()).replace(' ', "%20")
    }

    fn hsa_stress(&self, runtime: &str, arguments: &[&str]) -> Command {
        let mut command = self.0.hsa_stress(arguments);
        command
            .env("PATH", "/usr/bin:/bin")
            .env("APT_CONFIG", self.0.path("apt.conf"))
            .env("HSA_STRESS_CACHE", self.0.path("cache"))
            .env("HSA_STRESS_DEBIAN_MIRROR", self.0.path("mirror"))
            .env("HSA_STRESS_DEBIAN_KEYRING", "debian.gpg")
            .env("HSA_STRESS_RUNTIME", runtime);
        command
    }

    fn fetch(&self, runtime: &str) -> Command {
        self.hsa_stress(runtime, &PRINT_LIBRARY)
    }
}

#[test]
#[ignore = "needs apt and GnuPG"]
fn a_release_is_followed_from_suite_to_suite_until_it_has_left() {
    let archive = Archive::new();
    archive.publish("experimental", "7.9.0+dfsg-1~exp1");
    archive.publish("testing", "1:7.2.4+dfsg-2");
    archive.fetch("7.2.4").exits(0).says("debian-7.2.4");
    let offers = "On offer: 7.9.0 (debian:experimental), 7.2.4 (debian:testing)";
    archive.fetch("6.4.3").exits(125).says(GONE).says(offers);
    let unknown = archive.fetch("debian:7.1").exits(125);
    unknown.says(offers).never_says(GONE);

    // The release may be in the suite that cannot be read.
    fs::remove_dir_all(archive.0.path("mirror/dists/stable")).unwrap();
    let partial = archive.fetch("6.4.3").exits(125);
    partial
        .says("cannot read Debian's suite stable")
        .never_says(GONE);

    fs::remove_dir_all(archive.0.path("mirror")).unwrap();
    archive.fetch("6.4.3").exits(125).never_says(GONE);
    archive.fetch("7.2.4").exits(0).never_says("Fetching");
}

#[test]
#[ignore = "needs apt and GnuPG"]
fn what_debian_did_not_sign_is_refused() {
    let archive = Archive::new();
    // Neither a key that apt trusts for other sources nor a lax setting makes a difference.
    let stranger = fs::read(archive.0.path("stranger.gpg")).unwrap();
    archive.0.write("apt/trusted.gpg.d/stranger.gpg", stranger);
    archive.0.write(
        "apt/apt.conf.d/lax",
        "Acquire::AllowInsecureRepositories true; APT::Get::AllowUnauthenticated true;
         Acquire::AllowDowngradeToInsecureRepositories true;",
    );
    let refused = |reason| {
        let ran = archive.fetch("debian:6.4.3").exits(125);
        ran.says(reason).never_says(GONE);
    };
    archive.script(&["publish", "stranger", "sid", "6.4.3-1"]);
    refused("not signed");

    archive.publish("sid", "6.4.3-1");
    let signed = "mirror/dists/sid/InRelease";
    let altered = archive.0.read(signed).replace("Origin: ", "Origin: not ");
    archive.0.write(signed, altered);
    refused("not signed");
    fs::remove_file(archive.0.path(signed)).unwrap();
    refused("not signed");

    archive.publish("sid", "6.4.3-1");
    let package = "mirror/pool/sid/libhsa-runtime64-1.deb";
    let mut bytes = fs::read(archive.0.path(package)).unwrap();
    // The package's date, so that it would still unpack.
    bytes[30] ^= 1;
    archive.0.write(package, bytes);
    refused("Hash Sum mismatch");

    archive.publish("sid", "6.4.3-1");
    archive.fetch("debian:6.4.3").exits(0);
}

#[test]
#[ignore = "needs apt and GnuPG"]
fn the_mirror_is_found_among_apts_sources_in_either_format() {
    let archive = Archive::new();
    archive.publish("sid", "6.4.3-1");
    archive.publish("trixie", "6.1.2-3");
    let fetch = |release| {
        let mut fetch = archive.fetch(release);
        fetch.env("HSA_STRESS_DEBIAN_MIRROR", "");
        fetch
    };
    let none = fetch("debian:6.4.3").exits(125);
    none.says("set HSA_STRESS_DEBIAN_MIRROR");

    let [mirror, vendor, security] =
        ["mirror", "vendor/debian", "security"].map(|folder| archive.address(folder));
    let lines = format!(
        "deb {vendor} bookworm main\ndeb {security} bookworm-security main\n\
         # deb {security} bookworm main\ndeb [ lang=none ] {mirror} bookworm contrib main\n"
    );
    archive.0.write("apt/sources.list", lines);
    fetch("6.4.3").exits(0);

    archive.0.write("apt/sources.list", "");
    let stanza = |address, suites| {
        format!("Types: deb deb-src\nURIs: {address}\nSuites: {suites}\nComponents: main\n\n")
    };
    let stanzas = stanza(&security, "bookworm-security")
        + &stanza(&vendor, "bookworm")
        + &stanza(&mirror, "bookworm bookworm-updates");
    archive.0.write("apt/sources.list.d/all.sources", stanzas);
    fetch("6.1.2").exits(0);
}

#[test]
#[ignore = "needs apt and GnuPG"]
fn a_suite_is_asked_again_after_a_day() {
    let archive = Archive::new();
    let sid = || archive.fetch("debian:sid");
    sid().exits(125).says("sid has no ROCr");
    archive.publish("sid", "6.4.3-1");
    sid().exits(0).says("debian-6.4.3");
    archive.publish("sid", "7.9.0-1");
    sid().exits(0).says("debian-6.4.3");

    let note = format!("cache/suites/sid-{}/.complete", std::env::consts::ARCH);
    let yesterday = SystemTime::now() - Duration::from_secs(25 * 60 * 60);
    let note = File::open(archive.0.path(&note)).unwrap();
    note.set_modified(yesterday).unwrap();
    let offline = sid().env("HSA_STRESS_OFFLINE", "1").exits(0);
    offline.says("debian-6.4.3");
    sid().exits(0).says("debian-7.9.0");
    archive.fetch("6.4.3").exits(0).never_says("Fetching");
}

#[test]
#[ignore = "needs apt, GnuPG and ROCm 5.2.3"]
fn a_replay_names_the_release_and_not_the_suite() {
    let archive = Archive::new();
    archive.0.write("wrong.toml", WRONG);
    let library = library_of("5.2.3");
    for (suite, version, replay) in [
        ("sid", "5.2.3-1", "5.2.3"),
        ("testing", "5.2.9-1", "debian:5.2.9"),
    ] {
        archive.publish(suite, version);
        let runtime = format!("debian:{suite}");
        // The mirror's empty library gives way to a real one, so that a scenario can fail.
        let fetched = archive.fetch(&runtime).exits(0).stdout;
        fs::copy(&library, fetched.trim_end()).unwrap();
        (archive.hsa_stress(&runtime, &["run", "wrong.toml"]))
            .env("LD_LIBRARY_PATH", library.parent().unwrap())
            .exits(1)
            .says(&format!("--runtime {replay} "));
        assert_eq!(archive.fetch(replay).exits(0).stdout, fetched);
    }
}

#[test]
#[ignore = "needs apt and GnuPG"]
fn the_hosts_libraries_are_used_wherever_they_suffice() {
    let archive = Archive::new();
    archive.publish("sid", "6.4.3-1");
    let list = r#"ldd "$HSA_RUNTIME_LIBRARY"; echo "[$LD_AUDIT]""#;
    let ran = (archive.hsa_stress("6.4.3", &["emulate", "sh", "-c", list])).exits(0);
    let is_fetched = |name| {
        let line = ran.stdout.lines().find(|line| line.contains(name));
        line.unwrap().contains("/cache/")
    };
    assert!(is_fetched("librare.so.1 =>") && !is_fetched("libm.so.6 =>"));
    ran.says("[]");
}
