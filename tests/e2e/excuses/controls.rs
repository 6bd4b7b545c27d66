//! What a control run leaves out, and what becomes of the findings that only it meets.

use hsa_stress_protocol::results::Verdict;
use hsa_stress_scenario::Call;

use super::{FAILED_GRANT, GRANT_AFTER_DETACH, KEPT_CPU_GRANT};
use crate::planted::Planted;
use crate::support::Sandbox;

/// A known failure for any finding of a check at a call, given one circumstance.
fn entry(check_and_call: &str, only: &str) -> String {
    format!(
        "[[failure]]\nid = '{only}'\nsignature = '{check_and_call}/*/*'\nversions = '*'
        only = '{only}'\nreason = 'A test.'\n"
    )
}

/// Runs steps on 6.3.3 with only these known failures, and returns the call of each new finding.
fn new_findings(steps: &[&str], entries: &[(&str, &str)]) -> Vec<Call> {
    let sandbox = Sandbox::new();
    let case = format!(
        "checks = ['status', 'query']
        env = {{ HSA_ENABLE_IPC_MODE_LEGACY = 0 }}
        steps = [{}]",
        steps.join(", ")
    );
    sandbox.write("case.toml", case);
    let known = String::from_iter(entries.iter().map(|&(at, only)| entry(at, only)));
    sandbox.write("known.toml", known);
    let mut run = sandbox.hsa_stress(["run", "case.toml", "--runtime=6.3.3"]);
    let outcome = sandbox
        .outcomes(run.arg("--known-failures=known.toml"))
        .remove(0);
    outcome
        .new_findings()
        .flat_map(|it| it.signature.call)
        .collect()
}

/// The same steps, with a number after the name of each object that [`FAILED_GRANT`] has too.
fn renamed(steps: &str, number: u32) -> String {
    let rename =
        |steps: String, name| steps.replace(&format!("'{name}'"), &format!("'{name}{number}'"));
    ["r", "h", "m"].into_iter().fold(steps.to_owned(), rename)
}

const THREADS: &str =
    "{ op = 'parallel', threads = 2, steps = [{ op = 'alloc', name = 't', size = 1 }] }";
/// It changes the size of a pool, which is [`WRONG_SIZE`].
const RESTART: &str = "{ op = 'reinit' }";
const WRONG_SIZE: &str = "query/hsa_amd_memory_pool_get_info";
const CRASH_IN_GRANT: &str = "crash/hsa_amd_vmem_set_access";

/// The crash cuts the control for threads short, and is blamed on the restart. The size is right in a
/// run without that, which must not count.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn what_is_left_out_for_a_crash_excuses_no_other_finding() {
    let entries = [
        (CRASH_IN_GRANT, "threads"),
        (CRASH_IN_GRANT, "reinit"),
        (WRONG_SIZE, "threads"),
    ];
    for entries in [&entries[1..], &entries] {
        let new = new_findings(&[THREADS, RESTART, FAILED_GRANT], entries);
        assert!(new.contains(&Call::PoolInfo), "{new:?}");
    }
}

/// Wrong expectations stand in for two bugs that need an IPC handle, and no threads.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn what_is_left_out_for_a_look_alike_does_not_excuse_the_finding() {
    let refusals = "{ op = 'alloc', name = 'a', size = '4 MiB' }, { op = 'ipc-create', name = 'h', from = 'a' },
        { op = 'ipc-attach', name = 'v', from = 'h', expect = 'INVALID_ARGUMENT' },
        { op = 'ipc-create', name = 'g', from = 'a', expect = 'INVALID_ARGUMENT' }";
    let entries = [
        ("status/hsa_amd_ipc_memory_create", "threads"),
        ("status/hsa_amd_ipc_memory_attach", "dmabuf-ipc"),
    ];
    let new = new_findings(&[THREADS, refusals], &entries);
    assert!(new.contains(&Call::IpcCreate), "{new:?}");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_new_crash_in_a_control_is_reported_though_a_wider_run_would_lack_it() {
    let steps = [THREADS, RESTART, FAILED_GRANT, &renamed(KEPT_CPU_GRANT, 1)];
    let wrong_blame = ("crash/hsa_shut_down", "threads");
    let entries = [
        (CRASH_IN_GRANT, "failed-grant"),
        (WRONG_SIZE, "reinit"),
        wrong_blame,
    ];
    for entries in [&entries[..2], &entries] {
        assert_eq!(new_findings(&steps, entries), [Call::ShutDown]);
    }
}

/// The control for the size, which is wrongly blamed on a fault, meets the second crash and then the third.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn known_crashes_in_a_row_stay_known_in_a_control_that_shows_its_finding_again() {
    let fault = "{ op = 'inject', call = 'alloc-memory-of-gpu', persistent = true },
        { op = 'alloc', name = 'z', size = '4 MiB', expect = 'any' }, { op = 'recover' }";
    let [second, third] = [renamed(KEPT_CPU_GRANT, 1), renamed(GRANT_AFTER_DETACH, 2)];
    let entries = [
        (WRONG_SIZE, "injected-fault"),
        (CRASH_IN_GRANT, "failed-grant"),
        ("crash/hsa_shut_down", "kept-objects"),
        (CRASH_IN_GRANT, "wrong-unmap"),
    ];
    let new = new_findings(&[fault, RESTART, FAILED_GRANT, &second, &third], &entries);
    assert_eq!(new, [Call::PoolInfo]);
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_known_crash_that_only_a_control_meets_has_a_control_of_its_own() {
    let planted = Planted::around(Some("6.3.3"));
    let case = format!(
        "env = {{ HSA_ENABLE_IPC_MODE_LEGACY = 0 }}
        checks = ['status']
        steps = [{{ op = 'alloc', name = 'b', size = '4 MiB' }},
          {{ op = 'ipc-create', name = 'i', from = 'b' }}, {FAILED_GRANT}]"
    );
    planted.sandbox.write("case.toml", case);
    // Only the control of `ipc-server` does without the call that aborts.
    for (blamed, verdict) in [
        (&["ipc-server"][..], Verdict::KnownFailure),
        (&["dmabuf-ipc"], Verdict::Failed),
        (&["dmabuf-ipc", "ipc-server"], Verdict::KnownFailure),
    ] {
        let mut known = entry(CRASH_IN_GRANT, "failed-grant");
        known.extend(
            blamed
                .iter()
                .map(|&only| entry("crash/hsa_shut_down", only)),
        );
        planted.sandbox.write("known.toml", known);
        let mut run = planted.hsa_stress("run", "shut-down-aborts");
        run.args(["case.toml", "--known-failures=known.toml"]);
        let outcome = planted.sandbox.outcomes(&mut run).remove(0);
        assert_eq!(outcome.verdict, verdict, "{outcome:?}");
    }
}
