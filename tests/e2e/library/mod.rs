//! `hsa-mem` on a real runtime. Each test runs itself again under `hsa-stress emulate`.

#![allow(unsafe_code, reason = "the tests go behind the safe API's back")]

mod allocation;
mod arena;
mod budget;
mod copies;
mod figures;
mod managed;
mod no_abort;
mod ordered;
mod recorded;
mod runtime;
mod sharing;
mod tracker;
mod vmem;

use std::fmt::Debug;
use std::process::Command;
use std::{env, thread};

use hsa_mem::{Result, Runtime, Status};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::{Run, hsa_stress, releases};

const MIB: usize = 1 << 20;

const THREE_GPUS: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/e2e/library/three-gpus.toml"
);

/// Holds the profile's name in a test that is already running under the emulator.
const INSIDE: &str = "HSA_MEM_TEST_PROFILE";

/// Runs the calling test again on a profile, with more options for `emulate`. In that second run
/// it does nothing, and returns `true`.
fn is_inside(profile: &str, options: &[&str]) -> bool {
    if env::var_os(INSIDE).is_some() {
        return true;
    }
    hsa_stress(["emulate", "--device", &format!("emulated:{profile}")])
        .args(options)
        .arg("--")
        .arg(env::current_exe().unwrap())
        .args(["--exact", "--include-ignored", "--nocapture"])
        .arg(thread::current().name().unwrap())
        .env(INSIDE, profile)
        .exits(0)
        .says("1 passed");
    false
}

/// Runs `test` on each profile, in a process of its own.
fn in_emulator(profiles: &[&str], test: impl FnOnce(&str) -> Result<()>) {
    if let Ok(profile) = env::var(INSIDE) {
        return test(&profile).unwrap();
    }
    for profile in profiles {
        is_inside(profile, &[]);
    }
}

/// [`in_emulator`] with a started runtime, which must then stop without a failure left over.
fn on(profiles: &[&str], test: impl FnOnce(&Runtime) -> Result<()>) {
    in_emulator(profiles, |_| {
        let runtime = Runtime::new()?;
        test(&runtime)?;
        runtime.shut_down()
    });
}

#[track_caller]
fn assert_status<T: Debug>(result: Result<T>, expected: Status) {
    assert_eq!(result.unwrap_err().status(), Some(expected));
}

macro_rules! assert_error {
    ($result:expr, $pattern:pat) => {
        let error = $result.map(drop).unwrap_err();
        assert!(matches!(error, $pattern), "{error:?}");
    };
}
use assert_error;

/// Bytes whose period is no power of two, so that a misplaced piece shows.
fn pattern(size_bytes: usize, seed: u8) -> Vec<u8> {
    let period: Vec<u8> = (0..251u8).map(|byte| byte ^ seed).collect();
    let mut bytes = period.repeat(size_bytes.div_ceil(period.len()));
    bytes.truncate(size_bytes);
    bytes
}

/// The GPU's used VRAM, as the driver counts it.
fn vram_used(runtime: &Runtime) -> Result<usize> {
    Ok(without_page_tables(runtime.gpu()?.sysfs()?.vram()?.used_bytes) as usize)
}

/// The tests' buffers are whole MiB, and their page tables come to far less.
fn without_page_tables(used_bytes: u64) -> u64 {
    used_bytes.next_multiple_of(MIB as u64)
}

/// The minor version of the library: 5, 12, 13, 14, 15 and 18 for ROCm 5.2 to 7.2.
fn library_minor(runtime: &Runtime) -> u32 {
    runtime.version().unwrap().unwrap().minor
}

fn seeded(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..Config::default()
    })
}

#[test]
#[ignore = "needs every release"]
fn every_release_passes() {
    for release in releases() {
        Command::new(env::current_exe().unwrap())
            .arg("library::")
            .env("HSA_STRESS_RUNTIME", release)
            .exits(0)
            .never_says(" 0 passed");
    }
}
