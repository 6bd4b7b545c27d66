//! A listed defect is known, under its own name, also where it does not show in its usual way.

use hsa_stress_protocol::results::{Outcome, Verdict};

use super::{
    DETACH_AT_STALE_IMPORT, FAILED_GRANT, FILL_AFTER_LOCK, FILL_OF_CPU_MAPPING,
    FILL_OF_GPU_MAPPING, FILL_OF_HOLE, FRAGMENT_AFTER_LOCK, GRANT_AFTER_DETACH,
    GRANT_ON_EMPTY_ENTRY, KEPT_CPU_GRANT, LOCK_WITHIN_STALE_LOCK, PAST_EMPTY_ENTRY,
    SPAN_WITHOUT_CPU, STALE_FRAGMENT_HANDLE,
};
use crate::checks::outcome;
use crate::support::{has_left_archive, warn};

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
