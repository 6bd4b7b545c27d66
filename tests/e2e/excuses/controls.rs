//! What a control run leaves out, and what becomes of the findings that only it meets.

use hsa_stress_protocol::results::Verdict;
use hsa_stress_scenario::Check;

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

/// Runs threads, a restart and then `steps` on 6.3.3, and returns the check of each new finding. The restart
/// changes a pool's size, which an entry wrongly blames on the threads.
fn new_after_wrong_blame(steps: &str, entries: &[(&str, &str)]) -> Vec<Check> {
    let sandbox = Sandbox::new();
    let case = format!(
        "checks = ['status', 'query']
        steps = [{{ op = 'parallel', threads = 2, steps = [{{ op = 'alloc', name = 'a', size = 1 }}] }},
        {{ op = 'reinit' }}, {steps}]"
    );
    sandbox.write("case.toml", case);
    let mut known = entry("query/hsa_amd_memory_pool_get_info", "threads");
    known.extend(entries.iter().map(|&(at, only)| entry(at, only)));
    sandbox.write("known.toml", known);
    let mut run = sandbox.hsa_stress(["run", "case.toml", "--runtime=6.3.3"]);
    let outcome = sandbox
        .outcomes(run.arg("--known-failures=known.toml"))
        .remove(0);
    outcome
        .new_findings()
        .map(|it| it.signature.check)
        .collect()
}

/// The crash cuts the control for threads short, and is blamed on the restart. The size is right in a
/// run without that, which must not count.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn what_is_left_out_for_a_crash_excuses_no_other_finding() {
    let entries = [("crash/*", "threads"), ("crash/*", "reinit")];
    for entries in [&entries[1..], &entries] {
        assert!(new_after_wrong_blame(FAILED_GRANT, entries).contains(&Check::Query));
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn known_crashes_in_a_row_stay_known_in_a_control_that_shows_its_finding_again() {
    let renamed = GRANT_AFTER_DETACH
        .replace("'r'", "'r2'")
        .replace("'h'", "'h2'")
        .replace("'m'", "'m2'");
    let steps = format!(
        "{FAILED_GRANT}, {}, {renamed}",
        KEPT_CPU_GRANT.replace("'r'", "'r1'").replace("'h'", "'h1'")
    );
    let entries = [
        ("crash/hsa_amd_vmem_set_access", "failed-grant"),
        ("crash/hsa_shut_down", "kept-objects"),
        ("crash/hsa_amd_vmem_set_access", "wrong-unmap"),
    ];
    assert_eq!(new_after_wrong_blame(&steps, &entries), [Check::Query]);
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
        let mut known = entry("crash/hsa_amd_vmem_set_access", "failed-grant");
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
