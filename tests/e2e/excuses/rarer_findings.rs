//! A listed defect is known, under its own name, also where it does not show in its usual way.

use hsa_stress_protocol::results::{Excuse, Finding, Outcome, Verdict};
use hsa_stress_scenario::Call;

use super::{
    ATTACH_BESIDE_CHANGES, DETACH_AT_STALE_IMPORT, FAILED_GRANT, FAILED_MAP, FILL_AFTER_LOCK,
    FILL_OF_CPU_MAPPING, FILL_OF_GPU_MAPPING, FILL_OF_HOLE, FRAGMENT_AFTER_LOCK,
    GRANT_AFTER_DETACH, GRANT_ON_EMPTY_ENTRY, KEPT_CPU_GRANT, LOCK_WITHIN_STALE_LOCK,
    LOST_REFERENCE, PAST_EMPTY_ENTRY, RACE, SEARCH_BESIDE_CHANGES, SPAN_WITHOUT_CPU,
    STALE_FRAGMENT_HANDLE,
};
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

#[test]
#[ignore = "needs every release"]
fn a_rarer_crash_is_known_on_each_release() {
    let read_only = FILL_OF_GPU_MAPPING.replace("gpu = 'rw'", "gpu = 'rw', cpu = 'ro'");
    for (release, steps) in [
        ("5.2.3", FILL_AFTER_LOCK),
        ("6.1.0", FILL_AFTER_LOCK),
        ("6.1.2", SPAN_WITHOUT_CPU),
        (
            "6.1.2",
            &SPAN_WITHOUT_CPU.replace("cpu = 'rw'", "cpu = 'none'"),
        ),
        ("6.1.2", KEPT_CPU_GRANT),
        ("6.3.3", KEPT_CPU_GRANT),
        ("6.3.3", FILL_OF_HOLE),
        ("6.3.3", &read_only),
        ("6.3.3", DETACH_AT_STALE_IMPORT),
        ("6.3.3", GRANT_AFTER_DETACH),
        ("7.2.4", GRANT_AFTER_DETACH),
    ] {
        if !has_left_archive(release) {
            let runtime = format!("--runtime={release}");
            let outcome = outcome(&format!("steps = [{steps}]"), &[&runtime]);
            let mut checks = outcome.findings.iter().map(|it| it.signature.check);
            assert!(checks.any(|it| it.is_fatal()), "{outcome:?}");
            assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
        }
    }
}

#[test]
#[ignore = "needs every release"]
fn a_rarer_wrong_result_is_known_on_each_release() {
    let stale = "content/hsa_amd_ipc_memory_attach/vram-fragment/wrong-memory";
    let exported_again = STALE_FRAGMENT_HANDLE.replace(
        "{ op = 'ipc-attach'",
        "{ op = 'ipc-create', name = 'i', from = 'c' }, { op = 'ipc-attach'",
    );
    let in_a_child = STALE_FRAGMENT_HANDLE.replace(
        "{ op = 'ipc-attach'",
        "{ op = 'process', steps = [{ op = 'ipc-attach'",
    ) + "] }";
    #[rustfmt::skip]
    let cases = [
        ("5.2.3", LOCK_WITHIN_STALE_LOCK, "query/hsa_amd_pointer_info/system/wrong-base"),
        ("5.2.3", FRAGMENT_AFTER_LOCK, "query/hsa_amd_pointer_info/vram-fragment/wrong-agents"),
        ("6.3.3", FILL_OF_GPU_MAPPING, "content/hsa_amd_memory_fill/vmem/wrong-fill"),
        ("6.3.3", FILL_OF_CPU_MAPPING, "content/hsa_amd_memory_fill/vmem/low-byte-fill"),
        ("7.2.4", STALE_FRAGMENT_HANDLE, stale),
        ("7.2.4", &exported_again, stale),
        ("7.2.4", &in_a_child, stale),
    ];
    for (release, steps, wrong) in cases {
        if !has_left_archive(release) {
            let runtime = format!("--runtime={release}");
            let outcome = outcome(&format!("steps = [{steps}]"), &[&runtime]);
            assert!(outcome.has(wrong.parse().unwrap()), "{outcome:?}");
            assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
        }
    }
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
        let is_laid = |it: &Finding| {
            it.signature.to_string().ends_with("/vram")
                && matches!(&it.excuse, Some(Excuse::Known { id, .. }) if causes.contains(&id.as_str()))
        };
        assert!(outcome.findings.iter().any(is_laid), "{outcome:?}");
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

/// How many are refused differs from pass to pass, and the first pass also leaves a thread's stack.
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

#[test]
#[ignore = "needs ROCr 6.4.3"]
fn a_defect_is_known_by_its_rarer_findings_too() {
    let fill_where_an_import_was = "{ op = 'alloc', name = 'a', size = '4 MiB' }, { op = 'export', name = 'fd', from = 'a' },
        { op = 'import', name = 'view', from = 'fd' }, { op = 'free', name = 'view' },
        { op = 'reserve', name = 'r', size = '4 MiB' }, { op = 'fill', name = 'r', value = 0, expect = 'any' }";
    let many_kept = "{ op = 'alloc', name = 'a', size = '8 KiB', agent = 'cpu', count = 200 }, { op = 'reinit', keep = true }";
    let failed_grant = "{ op = 'reserve', name = 'r', size = '2 MiB' }, { op = 'create', name = 'h', size = '2 MiB' },
        { op = 'map', name = 'm', handle = 'h', at = 'r' }, { op = 'inject', call = 'prime-fd-to-handle' },
        { op = 'allow-access', name = 'm', agents = 'gpu', expect = 'any' }";
    let fill_after_a_wrong_unmap = "{ op = 'alloc', name = 'a', size = '4 KiB' }, { op = 'free', name = 'a' },
        { op = 'free', name = 'a', via = 'interop', expect = 'any' }, { op = 'fill', name = 'a', value = 0, expect = 'any' }";
    if has_left_archive("6.4.3") {
        return;
    }
    for (steps, end) in [
        (fill_after_a_wrong_unmap, "/signal-6"),
        (failed_grant, "/signal-6"),
        (fill_where_an_import_was, "/signal-11"),
        (many_kept, "/heap"),
    ] {
        let outcome = outcome(&format!("steps = [{steps}]"), &["--runtime=6.4.3"]);
        let mut signatures = outcome.findings.iter().map(|it| it.signature.to_string());
        assert!(signatures.any(|it| it.ends_with(end)), "{outcome:?}");
        assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
    }
}

#[test]
#[ignore = "needs ROCr 6.4.3"]
fn a_defect_is_known_where_a_later_block_takes_an_address() {
    let stale_handle_of_attached_memory = "{ op = 'alloc', name = 'a', size = '4 MiB' },
        { op = 'ipc-create', name = 'h', from = 'a' }, { op = 'ipc-attach', name = 'v', from = 'h' },
        { op = 'free', name = 'a' }, { op = 'alloc', name = 'b', size = '4 MiB' },
        { op = 'ipc-attach', name = 'w', from = 'h' }";
    let export_past_an_import = "{ op = 'alloc', name = 'a', size = 100, count = 2 },
        { op = 'export', name = 'fd', from = 'a' }, { op = 'import', name = 'v', from = 'fd' },
        { op = 'free', name = 'v' }, { op = 'close', name = 'fd' }, { op = 'free', name = 'a' },
        { op = 'alloc', name = 'p', size = 1048577, via = 'system', count = 2 },
        { op = 'alloc', name = 'b', size = '16 MiB' },
        { op = 'export', name = 'last', from = 'b', offset = 16777215 }";
    if has_left_archive("6.4.3") {
        return;
    }
    for (steps, end) in [
        (stale_handle_of_attached_memory, "/wrong-memory"),
        (export_past_an_import, "/returned-INVALID_ALLOCATION"),
    ] {
        let text = format!("env = {{ HSA_ENABLE_IPC_MODE_LEGACY = 0 }}\nsteps = [{steps}]");
        let shows_it = |outcome: &Outcome| {
            let mut signatures = outcome.findings.iter().map(|it| it.signature.to_string());
            signatures.any(|it| it.ends_with(end))
        };
        // Where blocks lie differs from run to run.
        let mut runs = (0..40).map(|_| outcome(&text, &["--runtime=6.4.3"]));
        let outcome = runs.find(shows_it).expect(end);
        assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_defect_is_known_in_a_fill_or_a_synchronous_copy_too() {
    let block = "{ op = 'alloc', name = 'a', size = 100 }";
    let pages = "{ op = 'alloc', name = 'p', size = '4 KiB', via = 'system' }";
    let refuse = "{ op = 'inject', call = 'create-queue', persistent = true }";
    let copy = "{ op = 'copy', from = 'p', to = 'a', how = 'sync' }";
    let fill = "{ op = 'fill', name = 'a', value = 0 }";
    let lock = "{ op = 'lock', name = 'p' }";
    let copy_back = "{ op = 'copy', from = 'a', to = 'p', how = 'sync' }";
    let large = "{ op = 'alloc', name = 'b', size = '4 MiB' }";
    let unmap =
        &*format!("{large}, {{ op = 'free', name = 'b', via = 'interop', expect = 'any' }}");
    let fill_large = "{ op = 'fill', name = 'b', value = 0 }";
    if has_left_archive("7.2.4") {
        return;
    }
    for (first, second, defect) in [
        (refuse, fill, "refused-queue-aborts"),
        (refuse, copy, "refused-queue-aborts"),
        (lock, copy, "two-lock-sizes-never-unlock"),
        (lock, copy_back, "two-lock-sizes-never-unlock"),
        (unmap, fill_large, "interop-unmap-takes-any-block"),
    ] {
        // The leak check would have the queues made beforehand.
        let settings = "checks = ['status']\nenv = { HSA_USE_SVM = 0 }";
        let text = format!("{settings}\nsteps = [{block}, {pages}, {first}, {second}]");
        let outcome = outcome(&text, &["--runtime=7.2.4"]);
        assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
        let excuse = format!("{:?}", outcome.findings[0].excuse);
        assert!(excuse.contains(defect), "{outcome:?}");
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn each_harm_of_a_freed_blocks_ipc_handle_is_known() {
    let (blocks, _) = PAST_EMPTY_ENTRY.split_once("{ op = 'export'").unwrap();
    let on_host = blocks.replace("'12 MiB'", "'12 MiB', agent = 'cpu'");
    let with_flags = PAST_EMPTY_ENTRY.replace("4096", "4096, flags = 'pcie'");
    let (handle, _) = GRANT_ON_EMPTY_ENTRY
        .split_once("{ op = 'allow-access'")
        .unwrap();
    let free_again =
        |via| format!("{handle} {{ op = 'free', name = 'a', via = '{via}', expect = 'any' }}");
    #[rustfmt::skip]
    let cases = [
        (&*on_host, "query/hsa_amd_pointer_info/host/wrong-type"),
        (PAST_EMPTY_ENTRY, "status/hsa_amd_portable_export_dmabuf/vram/returned-INVALID_ALLOCATION"),
        (&with_flags, "status/hsa_amd_portable_export_dmabuf_v2/vram/returned-INVALID_ALLOCATION"),
        (GRANT_ON_EMPTY_ENTRY, "status/hsa_amd_agents_allow_access/vram-fragment/returned-SUCCESS"),
        (&free_again("pool"), "crash/hsa_amd_memory_pool_free/vram-fragment/signal-6"),
        (&free_again("region"), "crash/hsa_memory_free/vram-fragment/signal-6"),
    ];
    if has_left_archive("7.2.4") {
        return;
    }
    for (steps, wrong) in cases {
        let text =
            format!("checks = ['status', 'query']\nallow-undefined = true\nsteps = [{steps}]");
        let outcome = outcome(&text, &["--runtime=7.2.4"]);
        assert!(outcome.has(wrong.parse().unwrap()), "{outcome:?}");
        assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
        let excuse = format!("{:?}", outcome.findings[0].excuse);
        assert!(
            excuse.contains("ipc-create-leaves-empty-entry"),
            "{outcome:?}"
        );
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_lock_that_never_ended_is_known_in_each_kind_of_later_block() {
    let (fragment, vram, shared) = (
        "{ op = 'alloc', name = 'b', size = '2 MiB', count = 16 }",
        "{ op = 'alloc', name = 'b', size = '4 MiB', count = 16 }",
        "{ op = 'ipc-attach', name = 'b', from = 'h' }",
    );
    let (write, fill, share, detach) = (
        "{ op = 'write', name = 'b', by = 'gpu' }",
        "{ op = 'fill', name = 'b', value = 0, expect = 'any' }",
        "{ op = 'ipc-create', name = 'i', from = 'b' }",
        "{ op = 'free', name = 'b' }",
    );
    #[rustfmt::skip]
    let cases = [
        (fragment, write, "crash/hsa_amd_memory_async_copy/vram-fragment/signal-6"),
        (shared, write, "crash/hsa_amd_memory_async_copy/shared/signal-6"),
        (fragment, fill, "crash/hsa_amd_memory_fill/vram-fragment/signal-6"),
        (vram, fill, "crash/hsa_amd_memory_fill/vram/signal-6"),
        (shared, fill, "crash/hsa_amd_memory_fill/shared/signal-6"),
        (fragment, share, "status/hsa_amd_ipc_memory_create/vram-fragment/returned-INVALID_ARGUMENT"),
        (vram, share, "status/hsa_amd_ipc_memory_create/vram/returned-INVALID_ARGUMENT"),
        (shared, detach, "status/hsa_amd_ipc_memory_detach/shared/returned-INVALID_ARGUMENT"),
    ];
    for (blocks, last, wrong) in cases {
        let size = if blocks == fragment { "2 MiB" } else { "4 MiB" };
        let text = format!(
            "checks = ['status']\nenv = {{ HSA_USE_SVM = 0, HSA_ENABLE_IPC_MODE_LEGACY = 0 }}
            steps = [{{ op = 'alloc', name = 'a', size = '4 MiB', count = 16 }},
            {{ op = 'ipc-create', name = 'h', from = 'a' }}, {{ op = 'fill', name = 'a', value = 0 }},
            {{ op = 'alloc', name = 'p', via = 'system', size = '{size}', count = 16 }},
            {{ op = 'lock', name = 'p', size = 4096 }}, {{ op = 'lock', name = 'p' }},
            {{ op = 'unlock', name = 'p' }}, {{ op = 'unlock', name = 'p' }}, {{ op = 'free', name = 'p' }},
            {blocks}, {last}]"
        );
        // Where blocks lie differs from run to run, and Linux aligns large pages only since 6.7.
        let mut runs = (0..10).map(|_| outcome(&text, &["--runtime=6.3.3"]));
        match runs.find(|it| it.has(wrong.parse().unwrap())) {
            Some(outcome) => assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}"),
            None => warn(&format!(
                "NOT CHECKED: {wrong}, since no block took a lock's address"
            )),
        }
    }
}

/// The step first makes a handle, which is right to succeed.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_wrong_length_is_known_in_the_attach_of_a_block_too() {
    let steps = "env = { HSA_ENABLE_IPC_MODE_LEGACY = 0 }
        steps = [{ op = 'alloc', name = 'a', size = '4 MiB' },
        { op = 'ipc-attach', name = 'v', from = 'a', size = '8 MiB', expect = 'INVALID_ARGUMENT' }]";
    let outcome = outcome(steps, &["--runtime=6.3.3"]);
    assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
}

/// Only a second start aborts for want of debug firmware.
#[test]
#[ignore = "needs ROCr 6.4.3"]
fn a_first_start_that_aborts_is_not_laid_at_the_firmware() {
    let steps = "steps = [{ op = 'process', steps = [
        { op = 'inject', call = 'create-event', persistent = true, at-start = true }] }]";
    if !has_left_archive("6.4.3") {
        let outcome = outcome(steps, &["--runtime=6.4.3", "--device=emulated:apu"]);
        let excuse = format!("{:?}", outcome.findings[0].excuse);
        assert!(excuse.contains("refused-event-aborts"), "{outcome:?}");
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_grant_that_fails_after_reaching_the_cpu_leaves_the_known_hole() {
    let steps = FAILED_GRANT
        .replace("prime-fd-to-handle", "amdgpu-gem-va")
        .replace("gpu = 'rw'", "gpu = 'rw', cpu = 'rw'");
    let outcome = outcome(&format!("steps = [{steps}]"), &["--runtime=6.3.3"]);
    assert_eq!(outcome.new_findings().count(), 0, "{outcome:?}");
    assert!(outcome.has("access/hsa_amd_vmem_unmap/vmem/hole".parse().unwrap()));
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_block_at_the_end_of_a_reservation_is_known_at_either_end_of_a_copy() {
    let blocks = "{ op = 'reserve', name = 'r', size = '2 MiB', count = 2 }, { op = 'alloc', name = 'a', size = '4 MiB' },
        { op = 'reserve', name = 's', size = '2 MiB' }, { op = 'alloc', name = 'b', size = '4 MiB' },
        { op = 'alloc', name = 'c', size = '1 MiB' }";
    if has_left_archive("7.2.4") {
        return;
    }
    for (ends, memory) in [
        ("from = 'a', to = 'b'", "vram"),
        ("from = 'b', to = 'a'", "vram"),
        ("from = 'a', to = 'c'", "vram-fragment"),
    ] {
        let copy = format!("{{ op = 'copy', {ends}, how = 'sync' }}");
        let text = format!("env = {{ HSA_SVM_GUARD_PAGES = 0 }}\nsteps = [{blocks}, {copy}]");
        let refused = format!("status/hsa_memory_copy/{memory}/returned-ERROR");
        // Where blocks lie differs from run to run.
        let mut runs = (0..40).map(|_| outcome(&text, &["--runtime=7.2.4"]));
        let outcome = runs
            .find(|it| it.has(refused.parse().unwrap()))
            .expect(ends);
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

/// The first thread to reach the fill makes the GPU fault, while the others are in other calls.
#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_gpu_fault_among_threads_is_laid_at_the_transfer() {
    let steps = "requires = ['disruptive']
        steps = [{ op = 'reserve', name = 'r', size = '16 MiB' }, { op = 'create', name = 'h', size = '2 MiB', count = 8 },
        { op = 'map', name = 'm', handle = 'h', at = 'r' }, { op = 'set-access', name = 'm', access = { cpu = 'rw' } },
        { op = 'parallel', threads = 8, steps = [
            { op = 'repeat', times = 200, steps = [{ op = 'alloc', name = 'a', size = '4 KiB' }, { op = 'free', name = 'a' }] },
            { op = 'fill', name = 'm', value = 0, expect = 'any' }] }]";
    if has_left_archive("7.2.4") {
        return;
    }
    for _ in 0..5 {
        let outcome = outcome(steps, &["--runtime=7.2.4"]);
        let fault = "crash/hsa_amd_memory_fill/vmem/signal-6";
        assert!(outcome.has(fault.parse().unwrap()), "{outcome:?}");
    }
}

/// With no guard pages, a reservation may end where a block starts. The query that follows a wrong call
/// then meets `reservation-past-end`, which is no fault of that call's.
#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_block_past_a_reservation_is_known_after_a_wrong_call_too() {
    if has_left_archive("7.2.4") {
        return;
    }
    let scenario = "env = { HSA_SVM_GUARD_PAGES = 0, HSA_DISABLE_FRAGMENT_ALLOCATOR = 1, HSA_USE_SVM = 0 }
        steps = [{ op = 'repeat', times = 8, steps = [{ op = 'alloc', name = 'a', agent = 'cpu', size = 2580417 },
        { op = 'reserve', name = 'r', size = '16 MiB' }] }, { op = 'unmap', name = 'a', expect = 'any' }]";
    let outcome = outcome(scenario, &["--runtime=7.2.4"]);
    assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
}
