//! Green means checked: an excuse covers one bug.

use hsa_stress_protocol::results::{Finding, Outcome, Verdict};
use hsa_stress_scenario::{Check, Source};
use hsa_stress_supervisor::known::KnownFailures;

use crate::checks::outcome;
use crate::planted::Planted;
use crate::support::{Run, Sandbox, has_left_archive, hsa_stress, repository};

mod controls;
mod leaks;
mod not_checked;
mod own_buffers;
mod races;
mod rarer_findings;

/// A retain while two threads run. Each has a handle of its own, so no count is lost.
const RACE: &str = "{ op = 'parallel', threads = 2, steps = [
    { op = 'reserve', name = 'own', size = '2 MiB' }, { op = 'create', name = 'h', size = '2 MiB' },
    { op = 'map', name = 'm', handle = 'h', at = 'own' }, { op = 'retain', name = 'again', from = 'm' }] }";

/// ROCr up to 7.2 crashes in the `set-access`.
pub const FAILED_GRANT: &str = "{ op = 'reserve', name = 'r', size = '2 MiB' },
    { op = 'create', name = 'h', size = '2 MiB' },
    { op = 'map', name = 'v', handle = 'h', at = 'r' },
    { op = 'inject', call = 'prime-fd-to-handle', persistent = true },
    { op = 'set-access', name = 'v', access = { gpu = 'rw' } },
    { op = 'recover' }";

/// ROCr 6.1 to 7.2 crashes in the `set-access`.
pub const GRANT_AFTER_DETACH: &str = "{ op = 'reserve', name = 'r', size = '2 MiB' },
    { op = 'create', name = 'h', size = '2 MiB' }, { op = 'export', name = 'fd', from = 'h' },
    { op = 'import', name = 'i', from = 'fd' }, { op = 'map', name = 'm', handle = 'i', at = 'r' },
    { op = 'free', name = 'i', via = 'ipc', expect = 'any' }, { op = 'set-access', name = 'm', access = { gpu = 'rw' } }";

/// ROCr 6.1 to 6.3 crashes in the last step, since the reservation is where the import was.
pub const DETACH_AT_STALE_IMPORT: &str = "{ op = 'alloc', name = 'a', size = '4 MiB' },
    { op = 'export', name = 'fd', from = 'a' }, { op = 'import', name = 'view', from = 'fd' },
    { op = 'free', name = 'view' }, { op = 'reserve', name = 'r', size = '4 MiB' },
    { op = 'free', name = 'r', via = 'ipc', expect = 'any' }";

/// ROCr 6.1 to 6.3 crashes in the `reinit`.
pub const KEPT_CPU_GRANT: &str = "{ op = 'reserve', name = 'r', size = '2 MiB' },
    { op = 'create', name = 'h', size = '2 MiB' }, { op = 'map', name = 'm', handle = 'h', at = 'r' },
    { op = 'set-access', name = 'm', access = { cpu = 'rw' } }, { op = 'reinit', keep = true }";

/// ROCr 5.2.3 gives the base of a lock that never ended for the last one.
pub const LOCK_WITHIN_STALE_LOCK: &str = "{ op = 'alloc', name = 'p', size = '4 KiB', via = 'system' },
    { op = 'lock', name = 'p', size = 1 }, { op = 'lock', name = 'p' },
    { op = 'unlock', name = 'p' }, { op = 'unlock', name = 'p' }, { op = 'free', name = 'p' },
    { op = 'alloc', name = 'q', size = '4 KiB', via = 'system' }, { op = 'lock', name = 'q', offset = 459 }";

/// Up to ROCr 6.1.0, no GPU reaches the last block.
pub const FRAGMENT_AFTER_LOCK: &str = "{ op = 'alloc', name = 'a', size = '4 KiB' },
    { op = 'lock', name = 'a', expect = 'any' }, { op = 'alloc', name = 'b', size = '4 KiB' }";

/// Up to ROCr 6.1.0, the GPU faults in the last step.
pub const FILL_AFTER_LOCK: &str = "{ op = 'alloc', name = 'a', size = '4 KiB' }, { op = 'free', name = 'a' },
    { op = 'lock', name = 'a', expect = 'any' }, { op = 'fill', name = 'a', value = 0, expect = 'any' }";

/// Up to ROCr 6.3 the fill misses the mapping.
pub const FILL_OF_GPU_MAPPING: &str = "{ op = 'reserve', name = 'r', size = '2 MiB' },
    { op = 'create', name = 'h', size = '2 MiB' }, { op = 'map', name = 'm', handle = 'h', at = 'r' },
    { op = 'set-access', name = 'm', access = { gpu = 'rw' } }, { op = 'fill', name = 'm', value = 0, expect = 'any' }";

/// Up to ROCr 6.3 the fill repeats one byte.
pub const FILL_OF_CPU_MAPPING: &str = "{ op = 'reserve', name = 'r', size = '2 MiB' },
    { op = 'create', name = 'h', size = '2 MiB' }, { op = 'map', name = 'm', handle = 'h', at = 'r' },
    { op = 'set-access', name = 'm', access = { cpu = 'rw' } }, { op = 'fill', name = 'm', value = 1, expect = 'any' }";

/// Up to ROCr 6.3 the fill crashes, in the hole that the unmap leaves.
pub const FILL_OF_HOLE: &str = "{ op = 'reserve', name = 'r', size = '2 MiB' },
    { op = 'create', name = 'h', size = '2 MiB' }, { op = 'map', name = 'm', handle = 'h', at = 'r' },
    { op = 'set-access', name = 'm', access = { cpu = 'rw' } }, { op = 'unmap', name = 'm' },
    { op = 'fill', name = 'm', value = 0, expect = 'any' }";

/// Debian's ROCr 6.1.2 aborts in the last step.
pub const SPAN_WITHOUT_CPU: &str = "{ op = 'reserve', name = 'r', size = '4 MiB' },
    { op = 'create', name = 'h', size = '2 MiB', count = 2 }, { op = 'map', name = 'm', handle = 'h', at = 'r' },
    { op = 'set-access', name = 'm', access = { gpu = 'rw', cpu = 'rw' }, separately = true },
    { op = 'set-access', name = 'm', access = { gpu = 'ro' } }";

/// ROCr 7.2 attaches the last block. The first one's handle keeps the token of their buffer.
pub const STALE_FRAGMENT_HANDLE: &str = "{ op = 'alloc', name = 'a', size = '4 KiB' }, { op = 'ipc-create', name = 'g', from = 'a' },
    { op = 'alloc', name = 'b', size = '4 KiB' }, { op = 'ipc-create', name = 'h', from = 'b' }, { op = 'free', name = 'b' },
    { op = 'alloc', name = 'c', size = '4 KiB' }, { op = 'ipc-attach', name = 'v', from = 'h', expect = 'any' }";

/// ROCr 7.2 refuses an export, since an empty entry lies within that block.
pub const PAST_EMPTY_ENTRY: &str = "{ op = 'alloc', name = 'other', size = '2 MiB' },
    { op = 'alloc', name = 'a', size = '2 MiB', count = 8 }, { op = 'free', name = 'a' },
    { op = 'ipc-create', name = 'h', from = 'a', expect = 'any' }, { op = 'free', name = 'other' },
    { op = 'alloc', name = 'later', size = '12 MiB', count = 8 },
    { op = 'export', name = 'part', from = 'later', offset = '11 MiB', size = 4096 }";

/// ROCr 7.2 allows the access, for the empty entry.
pub const GRANT_ON_EMPTY_ENTRY: &str =
    "{ op = 'alloc', name = 'a', size = '4 KiB' }, { op = 'free', name = 'a' },
    { op = 'ipc-create', name = 'h', from = 'a', size = '2 MiB', expect = 'any' },
    { op = 'allow-access', name = 'a', agents = 'gpu', expect = 'INVALID_ALLOCATION' }";

/// Threads search the table of handles while others add to it and take from it.
pub const SEARCH_BESIDE_CHANGES: &str = "{ op = 'parallel', threads = 4, steps = [{ op = 'repeat', times = 300, steps = [
    { op = 'create', name = 'h', size = '4 KiB', count = 4 },
    { op = 'repeat', times = 200, steps = [{ op = 'query', name = 'h' }] }, { op = 'release', name = 'h' }] }] }";

pub const ATTACH_BESIDE_CHANGES: &str = "{ op = 'alloc', name = 'a', size = '8 KiB' },
    { op = 'ipc-create', name = 'h', from = 'a' }, { op = 'parallel', threads = 2, steps = [
    { op = 'repeat', for = '1s', thread = 0, steps = [{ op = 'ipc-attach', name = 'v', from = 'h' }, { op = 'free', name = 'v' }] },
    { op = 'repeat', for = '1s', thread = 1, steps = [{ op = 'alloc', name = 'b', size = '4 KiB', count = 32 }, { op = 'free', name = 'b' }] }] }";

/// Each reservation leaks its padding, so each mapping needs new page tables.
pub const PADDED_MAPPINGS: &str = "{ op = 'repeat', times = 128, steps = [
    { op = 'create', name = 'h', size = '2052 KiB' },
    { op = 'reserve', name = 'r', size = '16 MiB', align = '64 MiB', flags = 'no-register' },
    { op = 'map', name = 'm', handle = 'h', at = 'r', offset = '4 KiB' },
    { op = 'set-access', name = 'm', access = { gpu = 'rw' } },
    { op = 'unmap', name = 'm' }, { op = 'unreserve', name = 'r' }, { op = 'release', name = 'h' }] }";

/// If a retain is lost, the unmap frees the handle and the last step is given the same one.
pub const LOST_REFERENCE: &str = "{ op = 'reserve', name = 'r', size = '2 MiB' },
    { op = 'create', name = 'h', size = '2 MiB' }, { op = 'map', name = 'm', handle = 'h', at = 'r' },
    { op = 'parallel', threads = 4, steps = [{ op = 'repeat', times = 5000, steps = [
        { op = 'retain', name = 'again', from = 'm' }, { op = 'release', name = 'again' }] }] },
    { op = 'unmap', name = 'm' }, { op = 'create', name = 'later', size = '2 MiB' }";

const FAILED_MAP: &str =
    "{ op = 'reserve', name = 'r', size = '2 MiB' }, { op = 'create', name = 'h', size = '2 MiB' },
    { op = 'inject', call = 'prime-fd-to-handle', persistent = true },
    { op = 'map', name = 'v', handle = 'h', at = 'r' }, { op = 'recover' }";

/// Runs steps with a fault planted, and asserts that a new finding's signature starts so.
#[track_caller]
fn assert_caught(
    planted: &Planted,
    fault: &str,
    steps: &str,
    args: &[&str],
    signature: &str,
) -> Outcome {
    planted
        .sandbox
        .write("case.toml", format!("steps = [{steps}]"));
    let mut run = planted.hsa_stress("run", fault);
    let outcome = planted
        .sandbox
        .outcomes(run.arg("case.toml").args(args))
        .remove(0);
    let is_caught =
        (outcome.new_findings()).any(|it| it.signature.to_string().starts_with(signature));
    assert!(is_caught, "{steps}\n{outcome:?}");
    outcome
}

/// The handle of a live block stands in for one that another bug has granted.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_freed_blocks_ipc_handle_excuses_no_other() {
    let steps = "env = { HSA_ENABLE_IPC_MODE_LEGACY = 0 }
        steps = [{ op = 'alloc', name = 'live', size = '4 KiB' },
        { op = 'alloc', name = 'a', size = '2 MiB' }, { op = 'free', name = 'a' },
        { op = 'ipc-attach', name = 'v', from = 'a', expect = 'INVALID_ARGUMENT' },
        { op = 'ipc-create', name = 'h', from = 'live', expect = 'INVALID_ARGUMENT' }]";
    let outcome = outcome(steps, &["--runtime=6.3.3"]);
    let lines = Vec::from_iter(outcome.new_findings().map(|it| it.line));
    assert_eq!((lines, outcome.findings.len()), (vec![5], 2), "{outcome:?}");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn an_earlier_race_excuses_no_later_crash_or_leak() {
    let planted = Planted::around(Some("6.3.3"));
    let crash =
        format!("{RACE}, {{ op = 'alloc', name = 'b', size = '2 MiB + 1', agent = 'cpu' }}");
    let outcome = assert_caught(&planted, "crash", &crash, &[], "crash/");
    let why = "also shows with no call beside those on handles";
    assert!(outcome.notes.concat().contains(why), "{outcome:?}");
    for (fault, blocks) in [
        ("guard-page-leak", "size = 4096, agent = 'cpu', count = 500"),
        ("rare-vram-leak", "size = '4 MiB', count = 64"),
    ] {
        let leak = format!(
            "{RACE}, {{ op = 'alloc', name = 'b', {blocks} }}, {{ op = 'free', name = 'b' }}"
        );
        assert_caught(&planted, fault, &leak, &[], "leak/");
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_known_leak_hides_no_other_even_beside_a_race() {
    let planted = Planted::around(Some("6.3.3"));
    let known = "{ op = 'create', name = 'k', size = '8 MiB' },
        { op = 'inject', call = 'free-memory-of-gpu', persistent = true },
        { op = 'release', name = 'k' }, { op = 'recover' }";
    let other = "{ op = 'create', name = 'o', size = '2 MiB', count = 16 }";
    for steps in [
        format!("{known}, {other}"),
        format!("{RACE}, {known}, {other}"),
    ] {
        assert_caught(&planted, "release-dropped", &steps, &[], "leak/");
        planted
            .hsa_stress("run", "")
            .arg("case.toml")
            .exits(0)
            .says("1 known failure, ");
    }
}

/// The runtime drops its cached block before it tries again, and that is as large as the leak.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_leak_is_found_after_an_allocation_that_succeeded_at_the_second_try() {
    let steps = "{ op = 'create', name = 'h', size = '2 MiB', count = 8 }, { op = 'release', name = 'h' },
        { op = 'inject', call = 'alloc-memory-of-gpu' }, { op = 'alloc', name = 'a', size = '4 MiB' }";
    let planted = Planted::around(Some("6.3.3"));
    let outcome = assert_caught(&planted, "release-dropped", steps, &[], "leak/");
    let left = |it: &Finding| it.actual.contains("left at least 2 MiB of VRAM");
    assert!(outcome.new_findings().any(left), "{outcome:?}");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_race_on_handles_excuses_no_other_race() {
    let steps = format!(
        "{RACE}, {{ op = 'parallel', threads = 4, steps = [
        {{ op = 'reserve', name = 'r', size = '2 MiB', count = 8 }}] }}"
    );
    let planted = Planted::around(Some("6.3.3"));
    assert_caught(&planted, "reserve-races", &steps, &[], "status/");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_leak_on_one_error_path_excuses_none_on_another() {
    let planted = Planted::around(Some("6.3.3"));
    let refused = "{ op = 'inject', call = 'alloc-memory-of-gpu', persistent = true },
        { op = 'create', name = 'refused', size = '8 MiB' }, { op = 'recover' }";
    for steps in [refused, &format!("{FAILED_MAP}, {refused}")] {
        assert_caught(&planted, "refusal-leaks", steps, &[], "leak/");
    }
    let mapped = "{ op = 'reserve', name = 'r', size = '2 MiB' }, { op = 'create', name = 'h', size = '2 MiB' },
        { op = 'map', name = 'v', handle = 'h', at = 'r' },
        { op = 'create', name = 'refused', size = '100%', expect = 'OUT_OF_RESOURCES' }";
    let inject = ["--inject=prime-fd-to-handle:1+"];
    assert_caught(&planted, "refusal-leaks", mapped, &inject, "leak/");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_crash_behind_a_known_one_is_reported_as_itself() {
    let planted = Planted::around(Some("6.3.3"));
    let steps = format!(
        "{FAILED_GRANT}, {{ op = 'alloc', name = 'b', size = '2 MiB + 1', agent = 'cpu' }}"
    );
    let outcome = assert_caught(
        &planted,
        "crash",
        &steps,
        &[],
        "crash/hsa_amd_memory_pool_allocate/",
    );
    assert_eq!(outcome.new_findings().count(), 1, "{outcome:?}");
}

#[test]
#[ignore = "needs ROCr 6.1.2"]
fn a_known_crash_behind_another_is_excused_too() {
    let steps = format!(
        "steps = [{FAILED_GRANT}, {{ op = 'reserve', name = 'r2', size = '4 MiB' }},
        {{ op = 'create', name = 'h2', size = '2 MiB', count = 2 }},
        {{ op = 'map', name = 'v2', handle = 'h2', at = 'r2' }},
        {{ op = 'set-access', name = 'v2', access = {{ cpu = 'rw' }} }}]"
    );
    if !has_left_archive("6.1.2") {
        let outcome = outcome(&steps, &["--runtime=6.1.2"]);
        assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_crash_in_a_copy_is_no_dead_device() {
    if !has_left_archive("7.2.4") {
        let run = [
            "run",
            "smoke/allocation",
            "--runtime=7.2.4",
            "--inject=create-queue:1+",
            "--known-failures=none",
        ];
        hsa_stress(run)
            .exits(1)
            .says("crash/hsa_amd_memory_async_copy");
    }
}

#[test]
fn a_failed_call_excuses_no_later_request_that_must_be_refused() {
    let steps = "steps = [{ op = 'alloc', name = 'a', size = 0 },
        { op = 'alloc', name = 'b', size = 1, expect = 'INVALID_ARGUMENT' }]";
    let lines = Vec::from_iter(outcome(steps, &[]).new_findings().map(|it| it.line));
    assert_eq!(lines, [1, 2]);
}

#[test]
fn totals_are_checked_after_a_fault() {
    let steps = "steps = [{ op = 'alloc', name = 'a', size = 1, agent = 'cpu' }, { op = 'fault', name = 'a' }]";
    let outcome = outcome(&format!("{steps}\n[expect]\nfrees = 99"), &[]);
    assert!(
        outcome
            .new_findings()
            .any(|it| it.signature.check == Check::Expect)
    );
    assert!(outcome.not_checked.contains_key(&Check::Leak));
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_known_finding_on_a_line_hides_no_later_one_there() {
    let planted = Planted::around(Some("6.3.3"));
    for sizes in ["[4097, 8192]", "[8192, 4097]"] {
        let steps = format!(
            "{{ op = 'alloc', name = 'b', size = {sizes}, agent = 'cpu' }},
            {{ op = 'allow-access', name = 'b', agents = ['gpu:0'] }},
            {{ op = 'allow-access', name = 'b', agents = ['gpu:1'] }}"
        );
        let device = ["--device=emulated:mi300x-8"];
        assert_caught(&planted, "never-revokes", &steps, &device, "query/");
    }
}

#[test]
fn a_leak_that_happens_once_is_found_after_threads_copies_and_restarts() {
    let planted = Planted::around(None);
    let pair = |agent| {
        format!(
            "{{ op = 'alloc', name = 'a', size = '4 KiB', agent = '{agent}', count = 2 }},
            {{ op = 'copy', from = 'a[0]', to = 'a[1]' }}"
        )
    };
    let threads =
        "{ op = 'parallel', threads = 8, steps = [{ op = 'alloc', name = 'a', size = 1 }] }";
    for before in [threads, &pair("cpu"), &pair("gpu"), "{ op = 'reinit' }"] {
        let steps =
            format!("{before}, {{ op = 'alloc', name = 'b', size = '3 MiB', agent = 'cpu' }}");
        assert_caught(&planted, "leaks-once", &steps, &[], "leak/");
        planted.hsa_stress("run", "").arg("case.toml").exits(0);
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_fault_of_the_command_line_is_noticed_in_a_call_that_returns_success() {
    let steps =
        "steps = [{ op = 'create', name = 'h', size = '2 MiB' }, { op = 'release', name = 'h' }]";
    let outcome = outcome(
        steps,
        &["--runtime=6.3.3", "--inject=free-memory-of-gpu:1+"],
    );
    assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_control_run_meets_the_faults_that_it_keeps_at_the_same_steps() {
    let sandbox = Sandbox::new();
    let granted = "{ op = 'reserve', name = 'r', size = '2 MiB' }, { op = 'create', name = 'h', size = '2 MiB' },
        { op = 'map', name = 'v', handle = 'h', at = 'r' },
        { op = 'set-access', name = 'v', access = { gpu = 'rw' } }";
    let steps = format!(
        "checks = ['status', 'leak']
        steps = [{{ op = 'inject', call = 'amdgpu-gem-va', nth = 2 }}, {granted}, {{ op = 'reinit' }}, {granted},
        {{ op = 'create', name = 'x', size = '8 MiB' }}, {{ op = 'inject', call = 'free-memory-of-gpu' }},
        {{ op = 'release', name = 'x' }}, {{ op = 'recover' }}]"
    );
    sandbox.write("case.toml", steps);
    let run = ["run", "case.toml", "--runtime=6.3.3", "--driver-log=log"];
    sandbox.hsa_stress(run).run();
    let log = sandbox.read("log");
    let control = log.split("\tacquire-vm\t").last().unwrap();
    let failed = |call| {
        let is_failed = |line: &&str| line.contains(call) && line.ends_with(" injected");
        control.lines().filter(is_failed).count()
    };
    assert!(failed("amdgpu-gem-va") > 0 && failed("free-memory-of-gpu") == 0);
}

/// ROCr makes the queue for its kernels at the first fill, and keeps it.
#[test]
fn the_queue_of_a_first_fill_is_no_leak() {
    let host_region = "{ op = 'alloc', name = 'a', size = '4 KiB', agent = 'cpu', via = 'region' }";
    let freed = "{ op = 'alloc', name = 'a', size = '4 KiB' }, { op = 'free', name = 'a' }";
    for made in [host_region, freed] {
        let fill = "{ op = 'fill', name = 'a', value = 0, expect = 'any' }";
        let steps =
            format!("steps = [{{ op = 'parallel', threads = 1, steps = [{made}, {fill}] }}]");
        let outcome = outcome(&steps, &[]);
        assert_eq!(outcome.verdict, Verdict::Passed, "{outcome:?}");
    }
}

/// The block's allowance hides the padding until the block is freed. Each reservation leaves a page less
/// than it may, which is room for a leak of one page.
#[test]
#[ignore = "needs ROCr 7.2.4"]
fn leaked_padding_is_known_at_any_call_and_hides_no_leak_that_fits_in_it() {
    if has_left_archive("7.2.4") {
        return;
    }
    let steps = "{ op = 'repeat', times = 4, steps = [
        { op = 'reserve', name = 'r', size = '6 MiB', align = '2 MiB', flags = 'no-register' },
        { op = 'unreserve', name = 'r' },
        { op = 'alloc', name = 'a', agent = 'cpu', size = '4 MiB' }, { op = 'free', name = 'a' }] }";
    let alone = outcome(&format!("steps = [{steps}]"), &["--runtime=7.2.4"]);
    assert_eq!(alone.verdict, Verdict::KnownFailure, "{alone:?}");
    let planted = Planted::around(Some("7.2.4"));
    let both = assert_caught(&planted, "guard-page-leak", steps, &[], "leak/");
    assert!(both.notes.concat().contains("is no excuse"), "{both:?}");
    // The restart has a known failure too, whose control must not speak for this one.
    let restarted = format!("{steps}, {{ op = 'reinit' }}");
    assert_caught(&planted, "shut-down-leaks", &restarted, &[], "leak/");
}

#[test]
fn an_entry_can_be_limited_to_scenarios_and_a_blanket_one_waives_its_check() {
    let sandbox = Sandbox::new();
    let refused = "steps = [{ op = 'alloc', name = 'a', size = 1, expect = 'ERROR' }]";
    sandbox.write("set/old/one.toml", refused);
    sandbox.write("set/older.toml", refused);
    let verdicts = |limit: &str| {
        let entry =
            "[[failure]]\nid = 'x'\nsignature = 'status/*/*/*'\nversions = '*'\nreason = 'x'";
        sandbox.write("known.txt", format!("{entry}\n{limit}"));
        let all = sandbox.outcomes(&mut sandbox.hsa_stress([
            "run",
            "set",
            "-j1",
            "--known-failures=known.txt",
        ]));
        Vec::from_iter(
            all.iter()
                .map(|it| (it.verdict, it.not_checked.contains_key(&Check::Status))),
        )
    };
    let (known, failed) = ((Verdict::KnownFailure, true), (Verdict::Failed, false));
    assert_eq!(verdicts("scenarios = 'old'"), [known, failed]);
    assert_eq!(verdicts("scenarios = ['older']"), [failed, known]);
    assert_eq!(verdicts(""), [known, known]);
}

pub fn built_in() -> KnownFailures {
    let text = std::fs::read_to_string(repository("scenarios/known-failures.toml")).unwrap();
    KnownFailures::parse(&Source::new("known", text)).unwrap()
}

#[test]
fn no_built_in_entry_excuses_all_that_a_check_finds() {
    for known in built_in().all() {
        let waived = Check::ALL.iter().find(|&&check| known.waives(check));
        assert_eq!(waived, None, "{}", known.id);
    }
}
