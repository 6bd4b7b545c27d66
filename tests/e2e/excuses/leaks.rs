//! A leak is laid at its own call and its own defect, whatever else the trial meets.

use hsa_stress_protocol::results::{Excuse, Finding, Outcome, Verdict};

use super::{FAILED_MAP, PADDED_MAPPINGS, RACE};
use crate::checks::outcome;
use crate::support::{Run, Sandbox, has_left_archive};

/// Whether one of these known failures excuses a finding about VRAM.
fn excuses_vram(outcome: &Outcome, ids: &[&str]) -> bool {
    outcome.findings.iter().any(|it: &Finding| {
        it.signature.to_string().ends_with("/vram")
            && matches!(&it.excuse, Some(Excuse::Known { id, .. }) if ids.contains(&id.as_str()))
    })
}

/// The entries of the race and of the restart fit any leak of VRAM, and the stale mapping's leak
/// shows in every control.
#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_leak_is_laid_at_its_own_defect_beside_others_that_fit() {
    let export = "{ op = 'alloc', name = 'a', size = '4 MiB' }, { op = 'ipc-create', name = 'i', from = 'a' }";
    let restart_and_stale_mapping = "{ op = 'alloc', name = 'k', agent = 'cpu', size = '4 KiB' }, { op = 'reinit', keep = true },
        { op = 'reserve', name = 'r', size = '8 MiB' }, { op = 'create', name = 'h', size = '8 MiB' },
        { op = 'map', name = 'm', handle = 'h', at = 'r' }, { op = 'set-access', name = 'm', access = { gpu = 'rw' } },
        { op = 'unmap', name = 'm' }, { op = 'release', name = 'h' }, { op = 'settle' }, { op = 'unreserve', name = 'r' }";
    // With a second cause the leak outlasts every control, as it does the race's.
    let race_and_kept = |size| {
        format!(
            "{RACE}, {{ op = 'alloc', name = 'k', size = '{size}' }}, {{ op = 'reinit', keep = true }}"
        )
    };
    if has_left_archive("7.2.4") {
        return;
    }
    // Now and then a restart after IPC crashes ROCr before the leak has been measured.
    let was_cut_short = |outcome: &Outcome| {
        outcome.findings.iter().any(|it| {
            it.signature.check.is_fatal()
                && matches!(&it.excuse, Some(Excuse::Known { id, .. }) if id == "ipc-server-outlives-runtime")
        })
    };
    let causes = ["ipc-create-keeps-memory", "shut-down-keeps-objects"];
    for (before, causes) in [
        (RACE, &causes[..1]),
        (restart_and_stale_mapping, &causes[..1]),
        (&race_and_kept("4 MiB"), &causes[..]),
        (&race_and_kept("64 MiB"), &causes[..]),
    ] {
        let text = format!("steps = [{before}, {export}]");
        let mut runs = (0..3).map(|_| outcome(&text, &["--runtime=7.2.4"]));
        let outcome = runs.find(|it| !was_cut_short(it)).expect(&text);
        assert!(excuses_vram(&outcome, causes), "{outcome:?}");
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_leak_keeps_its_call_after_memory_has_run_out() {
    let refused = "{ op = 'alloc', name = 'all', size = '100%', expect = 'any' }";
    let outcome = outcome(
        &format!("steps = [{refused}, {FAILED_MAP}]"),
        &["--runtime=6.3.3"],
    );
    let leak = "leak/hsa_amd_vmem_handle_release/vmem/vram";
    assert!(outcome.has(leak.parse().unwrap()), "{outcome:?}");
    assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
}

/// How many are refused differs from pass to pass, and some passes have none.
#[test]
#[ignore = "needs ROCr 7.2.4"]
fn what_racing_attaches_leak_is_held_to_the_refusals_of_its_own_pass() {
    let steps = "env = { HSA_ENABLE_IPC_MODE_LEGACY = 0 }
        steps = [{ op = 'parallel', threads = 3, steps = [{ op = 'repeat', times = 7, steps = [
            { op = 'alloc', name = 'a', size = '1 MiB' }, { op = 'ipc-create', name = 'h', from = 'a' },
            { op = 'ipc-attach', name = 'v', from = 'h', agents = [] },
            { op = 'free', name = 'v' }, { op = 'close', name = 'h' }, { op = 'free', name = 'a' }] }] }]";
    if !has_left_archive("7.2.4") {
        let sandbox = Sandbox::new();
        sandbox.write("case.toml", steps);
        let args = [
            "run",
            "case.toml",
            "--runtime=7.2.4",
            "--repeat=8",
            "--jobs=8",
        ];
        sandbox.hsa_stress(args).exits(0);
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_known_leak_within_another_objects_allowance_is_still_known() {
    let steps = "steps = [{ op = 'alloc', name = 'a', size = '4 KiB' }, { op = 'create', name = 'h', size = '24 KiB' },
        { op = 'alloc', name = 'b', size = '920 KiB', memory = 'extended-fine' },
        { op = 'reserve', name = 'r', size = '768 KiB' }, { op = 'map', name = 'm', handle = 'h', at = 'r' },
        { op = 'parallel', threads = 1, steps = [{ op = 'create', name = 'g', size = '1 MiB', memory = 'extended-fine' }] }]";
    if !has_left_archive("7.2.4") {
        let outcome = outcome(steps, &["--runtime=7.2.4"]);
        assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
    }
}

/// The refusal makes the runtime drop its cached block, which is as large as the leak.
#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_leak_is_still_one_after_memory_has_run_out() {
    let steps = "steps = [{ op = 'alloc', name = 'a', size = '4 KiB' }, { op = 'ipc-create', name = 'h', from = 'a' },
        { op = 'ipc-attach', name = 'v', from = 'a' }, { op = 'free', name = 'a' },
        { op = 'process', steps = [{ op = 'ipc-attach', name = 'w', from = 'h', expect = 'any' },
            { op = 'create', name = 'all', size = '1 GiB', until = 'refused' }] }]";
    if !has_left_archive("7.2.4") {
        let outcome = outcome(steps, &["--runtime=7.2.4"]);
        let leak = "leak/hsa_amd_ipc_memory_attach/vram-fragment/address-space";
        assert!(outcome.has(leak.parse().unwrap()), "{outcome:?}");
        assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn page_tables_that_leaked_padding_leaves_are_laid_at_that_defect() {
    if has_left_archive("7.2.4") {
        return;
    }
    let kept = "{ op = 'alloc', name = 'k', size = '1 MiB' }, { op = 'reinit', keep = true }";
    // These mappings move only when the steps run again.
    let padded_afterwards = "{ op = 'create', name = 'h', size = '2052 KiB' },
        { op = 'reserve', name = 'p', size = '16 MiB', count = 64 },
        { op = 'map', name = 'm', handle = 'h', at = 'p', offset = '4 KiB' },
        { op = 'set-access', name = 'm', access = { gpu = 'rw' } },
        { op = 'unmap', name = 'm' }, { op = 'unreserve', name = 'p' }, { op = 'repeat', times = 32, steps = [
            { op = 'reserve', name = 'r', size = '16 MiB', align = '64 MiB', flags = 'no-register' },
            { op = 'unreserve', name = 'r' }] }";
    for (steps, more, cause) in [
        (PADDED_MAPPINGS, "", "alignment-padding-leaks"),
        (padded_afterwards, "", "alignment-padding-leaks"),
        (PADDED_MAPPINGS, kept, "shut-down-keeps-objects"),
    ] {
        let outcome = outcome(&format!("steps = [{steps}, {more}]"), &["--runtime=7.2.4"]);
        assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
        assert!(excuses_vram(&outcome, &[cause]), "{outcome:?}");
    }
}
