//! The code that runs on a real GPU, run inside `hsa-stress emulate` on untidy machines.

use std::process::Command;

use hsa_stress_protocol::results::Verdict;

use crate::planted::{Planted, all_cases};
use crate::running::cargo_test;
use crate::support::{EXECUTABLE, Run, Sandbox};

/// `hsa-stress run --device hardware`, inside `emulate`, which is to be given a profile.
fn as_hardware(mut emulate: Command, profile: &str) -> Command {
    emulate.arg(format!("--device=emulated:{profile}"));
    let run =
        r#"exec "$0" run --device=hardware --runtime="$HSA_RUNTIME_LIBRARY" --lock-dir=. "$@""#;
    emulate.args(["sh", "-c", run, EXECUTABLE]);
    emulate
}

fn write_profile(sandbox: &Sandbox, untidy: &str) -> &'static str {
    sandbox.write(
        "profile.txt",
        format!("[gpu]\nchip = 'gfx1030'\nvram = '16 GiB'\n[untidy]\n{untidy}"),
    );
    "profile.txt"
}

#[test]
fn emulated_hardware_is_never_reported_as_real() {
    let sandbox = Sandbox::new();
    let mut run = as_hardware(sandbox.hsa_stress(["emulate"]), "untidy");
    run.args(["smoke/allocation", "--require-checks=leak"])
        .exits(0)
        .says("not hardware");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn planted_leaks_are_caught_on_an_untidy_machine() {
    let planted = Planted::around(Some("6.3.3"));
    let leaks = all_cases()
        .into_iter()
        .filter(|it| it.2.starts_with("leak/") || it.2.starts_with("cost/"));
    for (fault, trial, signature) in leaks {
        let mut run = as_hardware(planted.hsa_stress("emulate", fault), "untidy");
        let run = run.args([trial, "--disruptive"]);
        if trial.starts_with("driver-errors/") {
            // A real driver cannot be made to refuse a call, so such a leak is never set off.
            run.exits(125).says("needs fault injection");
        } else {
            run.exits(1).says(&format!("finding: {signature}"));
        }
    }
}

/// A trial in which `rare-vram-leak` is planted, and what counter its VRAM is found by.
#[test]
fn a_leak_is_found_by_the_best_counter_that_there_is() {
    let planted = Planted::around(None);
    let steps = "steps = [{ op = 'repeat', times = 64, steps = [
        { op = 'alloc', name = 'a', size = '4 MiB' }, { op = 'free', name = 'a' }] }]";
    planted.sandbox.write("case.toml", steps);
    for (untidy, counter) in [
        (
            "container = true\nneighbour = '1 GiB'",
            "the driver's count for this process",
        ),
        (
            "per-process-counter = false\ngtt-neighbour = '1 GiB'",
            "the driver's count for the device",
        ),
    ] {
        let profile = write_profile(&planted.sandbox, untidy);
        let run = |fault| {
            let mut run = as_hardware(planted.hsa_stress("emulate", fault), profile);
            run.args(["case.toml", "--require-checks=leak"]);
            run
        };
        run("").exits(0);
        run("rare-vram-leak").exits(1).says(counter);
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_quiet_counter_is_used_beside_a_noisy_one() {
    let planted = Planted::around(Some("6.3.3"));
    let profile = write_profile(
        &planted.sandbox,
        "per-process-counter = false\ngraphics-neighbour = '2 GiB'",
    );
    let run = |fault| {
        let mut run = as_hardware(planted.hsa_stress("emulate", fault), profile);
        run.args(["churn/every-pool[of=pool]", "--require-checks=leak"]);
        run
    };
    run("").exits(0);
    run("rare-vram-leak").exits(1).says("MEMORY_AVAIL");
}

#[test]
fn a_large_free_may_take_seconds_to_be_wiped() {
    let sandbox = Sandbox::new();
    let profile = write_profile(
        &sandbox,
        "per-process-counter = false\nwipe-rate = '1 GiB/s'",
    );
    sandbox.write(
        "case.toml",
        "steps = [{ op = 'alloc', name = 'a', size = '3 GiB' }, { op = 'free', name = 'a' }]",
    );
    let mut run = as_hardware(sandbox.hsa_stress(["emulate"]), profile);
    run.args(["case.toml", "--require-checks=leak"]).exits(0);
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn legacy_ipc_on_a_mainline_kernel_is_a_skip() {
    let sandbox = Sandbox::new();
    sandbox.write("case.toml", "steps = [{ op = 'alloc', name = 'a', size = '4 MiB' }, { op = 'ipc-attach', name = 'b', from = 'a' }]");
    let mut run = as_hardware(sandbox.hsa_stress(["emulate", "--runtime=6.3.3"]), "radeon");
    let outcome = sandbox.outcomes(run.arg("case.toml")).remove(0);
    assert_eq!(outcome.verdict, Verdict::Skipped);
    assert!(outcome.reason.unwrap().contains("legacy mode"));
}

#[test]
fn a_dead_copy_engine_stops_the_run() {
    let sandbox = Sandbox::new();
    let profile = write_profile(&sandbox, "dead-copy-engine = true");
    let mut run = as_hardware(sandbox.hsa_stress(["emulate"]), profile);
    run.arg("alloc")
        .exits(3)
        .says("copy engine")
        .says("1 failed")
        .says("not run");
}

#[test]
#[ignore = "needs Cargo to build another test"]
fn a_dead_copy_engine_stops_cargo_test_and_nextest() {
    let sandbox = Sandbox::new();
    let device = format!(
        "emulated:{}",
        write_profile(&sandbox, "dead-copy-engine = true")
    );
    for name in ["a", "b"] {
        sandbox.write(
            &format!("scenarios/{name}.toml"),
            "steps = [{ op = 'alloc', name = 'a', size = 1 }]",
        );
    }
    let test = |device: &str| {
        let mut test = cargo_test(&sandbox, &["--test-threads=1"]);
        test.envs([
            ("HSA_STRESS_DEVICE", device),
            ("HSA_STRESS_LOCK_DIR", "."),
            ("NEXTEST_RUN_ID", "1"),
        ]);
        test
    };
    test(&device)
        .exits(3)
        .says("copy engine")
        .never_says("test b");
    // A later process of the same run does not try the device again.
    test("emulated").exits(3).says("copy engine");
}
