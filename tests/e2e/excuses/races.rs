//! A listed race is known, in whichever way it shows.

use hsa_stress_protocol::results::{Finding, Verdict};
use hsa_stress_scenario::Call;

use super::{ATTACH_BESIDE_CHANGES, FAILED_GRANT, LOST_REFERENCE, SEARCH_BESIDE_CHANGES};
use crate::checks::outcome;
use crate::support::{Run, Sandbox, has_left_archive, hsa_stress, warn};

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_handle_that_the_race_has_freed_and_given_out_again_is_known() {
    let sandbox = Sandbox::new();
    let scenario = format!("checks = ['status', 'overlap']\nsteps = [{LOST_REFERENCE}]");
    sandbox.write("case.toml", scenario);
    let args = [
        "run",
        "case.toml",
        "--runtime=6.3.3",
        "--repeat=20",
        "--jobs=1",
    ];
    let ran = sandbox.hsa_stress(args).arg("--verbose").exits(0);
    if !ran.stdout.contains("overlap/hsa_amd_vmem_handle_create") {
        warn("NOT CHECKED: a handle that a race has freed, which needs two free cores");
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_search_that_misses_a_handle_beside_other_threads_is_known() {
    let scenario = format!("checks = ['status']\nsteps = [{SEARCH_BESIDE_CHANGES}]");
    let outcome = outcome(&scenario, &["--runtime=6.3.3"]);
    assert_eq!(outcome.new_findings().count(), 0, "{outcome:?}");
    if outcome.findings.is_empty() {
        warn("NOT CHECKED: a search that misses a handle, which needs two free cores");
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn an_attach_that_crashes_beside_another_thread_is_known() {
    if has_left_archive("7.2.4") {
        return;
    }
    let scenario = format!(
        "checks = ['status']\nenv = {{ HSA_ENABLE_IPC_MODE_LEGACY = 0 }}\nsteps = [{ATTACH_BESIDE_CHANGES}]"
    );
    let runs = (0..20).map(|_| outcome(&scenario, &["--runtime=7.2.4"]));
    let mut runs = runs.inspect(|it| assert_eq!(it.new_findings().count(), 0, "{it:?}"));
    let is_at_attach = |it: &Finding| it.signature.call == Some(Call::IpcAttach);
    match runs.find(|it| it.findings.iter().any(is_at_attach)) {
        Some(outcome) => assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}"),
        None => warn("NOT CHECKED: an attach that crashes, which needs two free cores"),
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_handle_that_has_lost_the_race_for_its_token_is_known() {
    if has_left_archive("7.2.4") {
        return;
    }
    let run = ["run", "threads/ipc-create", "--runtime=7.2.4"];
    let ran = hsa_stress(run).args(["--repeat=20", "--jobs=1"]).exits(0);
    if !ran.stdout.contains("ipc-create-races-for-token") {
        warn("NOT CHECKED: two exports that race, which needs two free cores");
    }
}

/// The wrong size needs the restart and no threads. The crash is blamed on the restart, and cuts short
/// the control for threads. The size must not be judged by a run that has no restart for that reason.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn what_is_left_out_for_a_crash_excuses_no_other_finding() {
    let sandbox = Sandbox::new();
    let steps = format!(
        "checks = ['status', 'query']
        steps = [{{ op = 'parallel', threads = 2, steps = [{{ op = 'alloc', name = 'a', size = 1 }}] }},
        {{ op = 'reinit' }}, {FAILED_GRANT}]"
    );
    sandbox.write("case.toml", steps);
    let entry = |check, only| {
        format!(
            "[[failure]]\nid = '{check}'\nsignature = '{check}/*/*/*'\nversions = '*'
            only = '{only}'\nreason = 'A bystander.'\n"
        )
    };
    for blamed in [&["reinit"][..], &["threads", "reinit"]] {
        let mut known = entry("query", "threads");
        known.extend(blamed.iter().map(|&only| entry("crash", only)));
        sandbox.write("known.toml", known);
        let mut run = sandbox.hsa_stress(["run", "case.toml", "--runtime=6.3.3"]);
        let outcome = sandbox.outcomes(run.arg("--known-failures=known.toml"));
        let mut new = outcome[0].new_findings();
        let is_size = |it: &Finding| it.signature.call == Some(Call::PoolInfo);
        assert!(new.any(is_size), "{outcome:?}");
    }
}
