//! A listed race is known, in whichever way it shows.

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_protocol::results::{Finding, Verdict};
use hsa_stress_scenario::Call;

use super::{ATTACH_BESIDE_CHANGES, LOST_REFERENCE, SEARCH_BESIDE_CHANGES};
use crate::checks::outcome;
use crate::support::{Run, Sandbox, has_left_archive, warn};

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

/// To count leaks the steps run again, once everything has been freed. Those frees revoke no later handle.
#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_handle_that_has_lost_the_race_for_its_token_is_known_as_that() {
    if has_left_archive("7.2.4") {
        return;
    }
    let sandbox = Sandbox::new();
    let counted = "checks = ['status', 'leak']
        env = { HSA_ENABLE_IPC_MODE_LEGACY = 0 }
        steps = [{ op = 'alloc', name = 'a', size = '1 MiB', count = 8 },
        { op = 'parallel', threads = 2, steps = [{ op = 'ipc-create', name = 'h', from = 'a' }] },
        { op = 'ipc-attach', name = 'v', from = 'h', agents = [] }]";
    sandbox.write("counted.toml", counted);
    for (trial, repeat) in [
        ("threads/ipc-create", "--repeat=20"),
        ("counted.toml", "--repeat=5"),
    ] {
        let run = ["run", trial, repeat, "--runtime=7.2.4", "--jobs=1"];
        let ran = sandbox.hsa_stress(run).exits(0);
        let ran = ran.never_says("free-revokes-neighbours");
        if !ran.stdout.contains("ipc-create-races-for-token") {
            warn(&format!(
                "NOT CHECKED: the race of {trial}, which needs two free cores"
            ));
        }
    }
}

/// When the grant is judged, the reservation may be gone, or too new for the model to list it.
#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_block_past_another_threads_reservation_is_known() {
    let steps = "checks = ['status']
        env = { HSA_SVM_GUARD_PAGES = 0 }
        steps = [{ op = 'parallel', threads = 2, steps = [
            { op = 'repeat', for = '100ms', thread = 0, steps = [{ op = 'alloc', name = 'a', size = '4 MiB' },
                { op = 'repeat', times = 20, steps = [{ op = 'allow-access', name = 'a', agents = 'gpu' }] },
                { op = 'free', name = 'a' }] },
            { op = 'repeat', for = '100ms', thread = 1, steps = [
                { op = 'reserve', name = 'r', size = '2 MiB', align = '2 MiB', count = 2 }, { op = 'unreserve', name = 'r' }] }] }]";
    if has_left_archive("7.2.4") {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("case.toml", steps);
    let run = ["run", "case.toml", "--runtime=7.2.4", "--repeat=10"];
    if !sandbox
        .hsa_stress(run)
        .exits(0)
        .stdout
        .contains("reservation-past-end")
    {
        warn("NOT CHECKED: a block that another thread's reservation ends at");
    }
}

/// A wrong expectation stands in for a bug at the end of a reservation that is long gone.
#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_reservation_that_was_freed_before_a_call_is_no_excuse_for_it() {
    let steps = "checks = ['status']
        env = { HSA_SVM_GUARD_PAGES = 0 }
        steps = [{ op = 'parallel', threads = 2, steps = [
            { op = 'alloc', name = 'z', size = '4 KiB', thread = 1 },
            { op = 'repeat', times = 1, thread = 0, steps = [{ op = 'alloc', name = 'a', size = '4 MiB', count = 4 },
                { op = 'reserve', name = 'r', size = '2 MiB', align = '2 MiB', count = 8 }, { op = 'unreserve', name = 'r' },
                { op = 'allow-access', name = 'a', agents = 'gpu', expect = 'INVALID_ARGUMENT' }] }] }]";
    if !has_left_archive("7.2.4") {
        let outcome = outcome(steps, &["--runtime=7.2.4"]);
        let is_past = |it: &Finding| it.circumstances.contains(&Circumstance::AfterReservation);
        assert_eq!(outcome.verdict, Verdict::Failed, "{outcome:?}");
        assert!(!outcome.findings.iter().any(is_past), "{outcome:?}");
    }
}
