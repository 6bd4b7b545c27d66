//! Runs scenarios and C programs on the same runtime and device.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hsa_stress_protocol::results::{Outcome, Verdict};
use hsa_stress_report::Results;
use tempfile::TempDir;

/// What a piece of work cost.
#[derive(Clone, Copy)]
pub struct Cost {
    pub ns: f64,
    pub peak_bytes: f64,
}

/// A runtime on an emulated device, and a folder to work in.
pub struct Rig {
    folder: TempDir,
    runtime: String,
    /// What `emulate` gives a program. Baselines get it directly, so they pay for nothing of ours.
    env: Vec<(String, String)>,
}

/// Runs a command that must succeed, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let ran = command.output().with_context(|| format!("{command:?}"))?;
    let [out, errors] = [&ran.stdout, &ran.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let program = command.get_program().display();
    ensure!(ran.status.success(), "{program} failed:\n{out}{errors}");
    Ok(out.into_owned())
}

/// Runs a program that prints nothing but `N` numbers.
pub fn figures<const N: usize>(command: &mut Command) -> Result<[f64; N]> {
    let text = output(command)?;
    let numbers: Result<Vec<f64>, _> = text.split_whitespace().map(str::parse).collect();
    (numbers?.try_into().ok()).with_context(|| format!("expected {N} numbers, got {text:?}"))
}

impl Rig {
    pub fn new() -> Result<Self> {
        let mut rig = Self {
            folder: TempDir::new()?,
            runtime: std::env::var("HSA_STRESS_RUNTIME").unwrap_or_else(|_| "6.3.3".to_owned()),
            env: Vec::new(),
        };
        let listing = output(rig.hsa_stress("emulate").args(["env", "-0"]))?;
        let pairs = listing.split('\0').filter_map(|pair| pair.split_once('='));
        rig.env = pairs.map(|(k, v)| (k.to_owned(), v.to_owned())).collect();

        let library = rig.env.iter().find(|(k, _)| k == "HSA_RUNTIME_LIBRARY");
        let library = Path::new(&library.context("emulate names no library")?.1);
        let mut headers = library.ancestors().map(|prefix| prefix.join("include"));
        let headers = headers.find(|folder| folder.join("hsa/hsa.h").exists());
        output(
            rig.cc("baseline")
                .args(["-Wl,--allow-shlib-undefined", "-isystem"])
                .args([&headers.context("the runtime has no headers")?, library]),
        )?;
        output(&mut rig.cc("emulator"))?;
        Ok(rig)
    }

    fn cc(&self, name: &str) -> Command {
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/overhead");
        let mut cc = Command::new("cc");
        cc.arg(sources.join(name).with_extension("c"))
            .args(["-O2", "-Wall", "-pthread", "-o"])
            .arg(self.path(name));
        cc
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn hsa_stress(&self, subcommand: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hsa-stress"));
        command
            .arg(subcommand)
            .current_dir(self.folder.path())
            .env("HSA_STRESS_DEVICE", "emulated")
            .env("HSA_STRESS_RUNTIME", &self.runtime)
            // The C program's heap is not poisoned either.
            .env(
                "GLIBC_TUNABLES",
                "glibc.malloc.perturb=0:glibc.malloc.tcache_count=7",
            );
        command
    }

    /// Any program, on the emulated device.
    pub fn emulated(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.envs(self.env.iter().cloned());
        command
    }

    /// Runs `baseline.c` with these arguments.
    pub fn baseline(&self, arguments: &str) -> Result<Cost> {
        let mut command = self.emulated(self.path("baseline"));
        let [ns, peak_bytes] = figures(command.args(arguments.split(' ')))?;
        Ok(Cost { ns, peak_bytes })
    }

    /// The command that runs this scenario.
    pub fn run(&self, scenario: &str) -> Result<Command> {
        fs::write(self.path("scenario.toml"), scenario)?;
        let mut command = self.hsa_stress("run");
        command.arg("scenario.toml");
        Ok(command)
    }

    /// What the steps of a scenario cost, with their checks.
    pub fn scenario(&self, scenario: &str) -> Result<Cost> {
        output(self.run(scenario)?.args(["--out", "results"]))?;
        let outcome = self.outcome()?;
        Ok(Cost {
            ns: outcome.steps_us as f64 * 1e3,
            peak_bytes: outcome.peak_rss_bytes as f64,
        })
    }

    /// The outcome in the folder `results`, of a scenario that must have run to its end.
    pub fn outcome(&self) -> Result<Outcome> {
        let results = Results::load(&self.path("results"))?;
        let outcome = results.outcomes().next().context("nothing ran")?;
        let ended = matches!(outcome.verdict, Verdict::Passed | Verdict::KnownFailure);
        ensure!(ended, "the scenario's verdict is {}", outcome.verdict);
        Ok(outcome.clone())
    }
}
