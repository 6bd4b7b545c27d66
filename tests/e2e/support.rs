//! What the end-to-end tests share.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{env, fs, thread};

use hsa_stress_model::release;
use hsa_stress_protocol::results::Outcome;
use hsa_stress_report::Results;
use tempfile::TempDir;

/// The command under test.
pub const EXECUTABLE: &str = env!("CARGO_BIN_EXE_hsa-stress");

/// Every release that we test and can still fetch, oldest first. A test that names one needs a conda
/// client, or apt and a mirror of Debian, so it is `#[ignore]`d.
pub fn releases() -> Vec<&'static str> {
    static NAMES: LazyLock<Vec<String>> =
        LazyLock::new(|| release::tested().map(|it| it.rocm.to_string()).collect());
    let names = NAMES.iter().map(String::as_str);
    names.filter(|name| !has_left_archive(name)).collect()
}

/// Whether Debian no longer has a release, which is no fault of the change under test. If so, this
/// says that the calling test is not checked on it.
pub fn has_left_archive(release: &str) -> bool {
    let ran = hsa_stress(["emulate", "--runtime", release, "true"]).run();
    let has_left = ran.contains("has left Debian's archive");
    if has_left {
        let test = thread::current();
        let test = test.name().unwrap_or("a test");
        warn(&format!("NOT CHECKED: {test} on ROCm {release}"));
    }
    has_left
}

/// Prints a line past the test harness's capture of output.
pub fn warn(line: &str) {
    io::stderr()
        .write_all(format!("{line}\n").as_bytes())
        .unwrap();
}

/// The runtime of the tests that name none. It is never the installed one, which may be of any
/// release and may lack its headers, unless `HSA_STRESS_RUNTIME` asks for that.
pub fn pinned_runtime() -> &'static OsStr {
    static PINNED: LazyLock<OsString> = LazyLock::new(|| {
        let mut failures = String::new();
        let can_be_had = |runtime: &&str| {
            let ran = Command::new(EXECUTABLE)
                .args(["emulate", "--device=emulated", "--runtime", runtime, "true"])
                .run();
            failures += &ran.stderr;
            ran.code == Some(0)
        };
        // From conda-forge, from Debian, or failing both from another distribution.
        (env::var_os("HSA_STRESS_RUNTIME").filter(|chosen| !chosen.is_empty()))
            .or_else(|| {
                Some(
                    ["6.3.3", "5.2.3", "apt"]
                        .into_iter()
                        .find(can_be_had)?
                        .into(),
                )
            })
            .unwrap_or_else(|| panic!("set HSA_STRESS_RUNTIME to a ROCm with headers\n{failures}"))
    });
    &PINNED
}

/// `hsa-stress ARGS`, on the pinned runtime and an emulated device unless they say otherwise.
pub fn hsa_stress(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new(EXECUTABLE);
    command.args(args);
    isolate(&mut command);
    command
}

/// The exit code of [`hsa_stress_or_time_out`] after a hang.
pub const TIMED_OUT: i32 = 124;

/// [`hsa_stress`] for a command that has no time limit of its own.
pub fn hsa_stress_or_time_out(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new("timeout");
    command
        .args(["--kill-after=10s", "5m", EXECUTABLE])
        .args(args);
    isolate(&mut command);
    command
}

fn isolate(command: &mut Command) {
    command
        .env("HSA_STRESS_DEVICE", "emulated")
        .env("HSA_STRESS_RUNTIME", pinned_runtime())
        .env_remove("GITHUB_ACTIONS")
        .env_remove("GITHUB_STEP_SUMMARY");
}

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A temporary folder, with a space in its path as users' folders have.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::with_prefix("hsa stress ").unwrap())
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Writes a file, and the folders above it.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes an executable shell script.
    pub fn script(&self, name: &str, body: &str) -> PathBuf {
        let source = self.write(&format!("{name}.source"), format!("#!/bin/sh\n{body}\n"));
        self.install(&source, name)
    }

    /// [`hsa_stress`], run in this folder.
    pub fn hsa_stress(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = hsa_stress(args);
        command.current_dir(self.root());
        command
    }

    /// [`Self::hsa_stress`] without root's privileges if we have them, and with this folder as home.
    pub fn hsa_stress_as_ordinary_user(&self, args: &[&str]) -> Command {
        const NOBODY: u32 = 65534;
        if !self.path("hsa-stress").exists() {
            self.install(Path::new(EXECUTABLE), "hsa-stress");
        }
        let mut command = Command::new(self.path("hsa-stress"));
        command
            .args(args)
            .current_dir(self.root())
            .env("HOME", self.root())
            .env_remove("XDG_CACHE_HOME")
            .env_remove("HSA_STRESS_CACHE");
        isolate(&mut command);
        if rustix::process::geteuid().is_root() {
            fs::set_permissions(self.root(), fs::Permissions::from_mode(0o777)).unwrap();
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// Gives a `run` command a results folder, and returns its outcomes, whatever they are.
    #[track_caller]
    pub fn outcomes(&self, run: &mut Command) -> Vec<Outcome> {
        let out = tempfile::tempdir_in(self.root()).unwrap();
        let ran = run.arg("--out").arg(out.path()).run();
        let results = Results::load(out.path()).unwrap_or_else(|error| panic!("{error}\n{ran}"));
        results.outcomes().cloned().collect()
    }

    /// Compiles C `source` against the headers and library of `runtime` (`None` for the pinned one),
    /// and returns the program, to run under `emulate`. It includes `<hsa/hsa.h>`.
    #[track_caller]
    pub fn compile_c(&self, name: &str, source: &str, runtime: Option<&str>) -> PathBuf {
        let mut emulate = hsa_stress(["emulate"]);
        emulate.args(runtime.iter().flat_map(|runtime| ["--runtime", runtime]));
        let ran = emulate.args(["printenv", "HSA_RUNTIME_LIBRARY"]).exits(0);
        let library = Path::new(ran.stdout.trim_end());
        let mut headers = library.ancestors().map(|prefix| prefix.join("include"));
        let headers = headers.find(|folder| folder.join("hsa/hsa.h").exists());

        Command::new("cc")
            .arg(self.write(&format!("{name}.c"), source))
            .args([
                "-Wall",
                "-pthread",
                "-Wl,--allow-shlib-undefined",
                "-isystem",
            ])
            .args([&headers.expect("the runtime has headers"), library])
            .args([Path::new("-o"), &self.path(name)])
            .exits(0);
        self.path(name)
    }

    /// Copies a program from another process. Were it open for writing in this one, a child that
    /// another test forks meanwhile would make it "busy".
    fn install(&self, program: &Path, name: &str) -> PathBuf {
        let path = self.path(name);
        Command::new("install").arg(program).arg(&path).exits(0);
        path
    }
}

/// Running a command to its end.
pub trait Run {
    fn run(&mut self) -> Ran;

    /// Runs it and asserts its exit code.
    #[track_caller]
    fn exits(&mut self, code: i32) -> Ran {
        self.run().exited(code)
    }
}

impl Run for Command {
    fn run(&mut self) -> Ran {
        let output = self.output();
        output.unwrap_or_else(|e| panic!("{self:?}: {e}")).into()
    }
}

/// What a command did.
pub struct Ran {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// Asserts its exit code.
    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self}");
        self
    }

    /// Asserts that `text` is in either stream.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.contains(text), "expected {text:?} in\n{self}");
        self
    }

    /// Asserts that `text` is in neither stream.
    #[track_caller]
    pub fn never_says(&self, text: &str) -> &Self {
        assert!(!self.contains(text), "did not expect {text:?} in\n{self}");
        self
    }

    fn contains(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

impl std::fmt::Display for Ran {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "--- stdout\n{}--- stderr\n{}", self.stdout, self.stderr)
    }
}
