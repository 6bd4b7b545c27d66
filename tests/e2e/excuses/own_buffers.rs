//! A buffer that the runtime makes late, for its own use, is taken for no freed block and no leak.

use hsa_stress_protocol::results::Verdict;
use hsa_stress_scenario::Check;

use crate::checks::outcome;
use crate::support::{Sandbox, has_left_archive};

/// In each of these, a buffer that is not the scenario's comes to start where a freed block did.
#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_buffer_of_the_runtimes_is_not_taken_for_a_freed_block() {
    if has_left_archive("7.2.4") {
        return;
    }
    let restarted = "steps = [{ op = 'alloc', name = 'a', size = '1 MiB', count = 8 }, { op = 'free', name = 'a' },
        { op = 'reinit' }, { op = 'alloc', name = 'b', size = '4 MiB' }, { op = 'fill', name = 'b', value = 1 },";
    let unwarmed = "checks = ['status', 'query']
        steps = [{ op = 'alloc', name = 'a', size = '1 MiB', count = 65 }, { op = 'free', name = 'a' },
        { op = 'alloc', name = 'b', size = 18246, count = 103 }, { op = 'fill', name = 'b', value = 1 },";
    let query = "{ op = 'query', name = 'a' }";
    let refusal = "{ op = 'set-userdata', name = 'a', expect = 'INVALID_ARGUMENT' }";
    for (steps, last, waived) in [
        (restarted, query, Check::Query),
        (unwarmed, query, Check::Query),
        (restarted, refusal, Check::Status),
    ] {
        let outcome = outcome(&format!("{steps} {last}]"), &["--runtime=7.2.4"]);
        assert_ne!(outcome.verdict, Verdict::Failed, "{outcome:?}");
        assert!(outcome.not_checked.contains_key(&waived), "{outcome:?}");
    }
}

const FILL_VRAM: &str = "{ op = 'alloc', name = 'all', size = '2 MiB', until = 'refused' },";
const ON_TINY: [&str; 2] = ["--runtime=6.3.3", "--device=emulated:tiny"];

/// A scenario with a process that frees some blocks, makes its first copy, and ends with `last`.
fn first_copy_in_a_process(before: &str, last: &str) -> String {
    format!(
        "steps = [{before} {{ op = 'process', steps = [
        {{ op = 'alloc', name = 'a', agent = 'cpu', size = '4 MiB' }},
        {{ op = 'alloc', name = 'b', agent = 'cpu', size = '1 MiB', count = 20 }}, {{ op = 'free', name = 'b' }},
        {{ op = 'allow-access', name = 'a', agents = 'gpu' }}, {{ op = 'write', name = 'a', by = 'gpu' }},
        {last}] }}]"
    )
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn queues_that_the_warm_up_had_no_memory_for_are_no_freed_block() {
    let after = |before| {
        let query = "{ op = 'query', name = 'b' }";
        outcome(&first_copy_in_a_process(before, query), &ON_TINY)
    };
    let (full, roomy) = (after(FILL_VRAM), after(""));
    assert_eq!(full.verdict, Verdict::Passed, "{full:?}");
    assert!(full.not_checked[&Check::Query].contains("the runtime's own"));
    assert_eq!(
        (roomy.verdict, roomy.not_checked.len()),
        (Verdict::Passed, 0)
    );
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn queues_that_the_warm_up_had_no_memory_for_are_no_leak() {
    if has_left_archive("7.2.4") {
        return;
    }
    for last in ["{ op = 'settle' }", "{ op = 'reinit' }"] {
        let scenario = first_copy_in_a_process(FILL_VRAM, last);
        let outcome = outcome(&scenario, &["--runtime=7.2.4", ON_TINY[1]]);
        let is_green = matches!(outcome.verdict, Verdict::Passed | Verdict::KnownFailure);
        assert!(is_green, "{outcome:?}");
        assert!(outcome.not_checked[&Check::Leak].contains("warm-up"));
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_leak_is_not_waived_for_starving_the_warm_up_after_a_restart() {
    let scenario = format!("steps = [{FILL_VRAM} {{ op = 'reinit', keep = true }}]");
    let outcome = outcome(&scenario, &ON_TINY);
    let leak = "leak/hsa_shut_down/-/vram";
    assert!(outcome.has(leak.parse().unwrap()), "{outcome:?}");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_leak_that_grows_is_found_in_a_process_that_had_no_warm_up() {
    let scenario = first_copy_in_a_process(FILL_VRAM, "{ op = 'reinit', keep = true }");
    let outcome = outcome(&scenario, &ON_TINY);
    let leak = "leak/hsa_shut_down/-/address-space";
    assert!(outcome.has(leak.parse().unwrap()), "{outcome:?}");
}

/// A scenario with a process that finds only so much VRAM free. It copies between two fragments, and goes
/// on with `more`.
fn copy_with_room(mib: u32, more: &str) -> String {
    format!(
        "steps = [{{ op = 'alloc', name = 'gap', size = '{mib} MiB' }}, {FILL_VRAM} {{ op = 'free', name = 'gap' }},
        {{ op = 'process', steps = [{{ op = 'alloc', name = 'a', size = 4096 }},
        {{ op = 'alloc', name = 'b', size = 4096 }}, {{ op = 'copy', from = 'a', to = 'b' }}, {more}] }}]"
    )
}

/// The warm-up's copy takes 8 MiB. With just that free, the runtime drops its cache and then succeeds.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_cached_block_that_the_warm_up_displaces_is_no_leak_when_it_returns() {
    for mib in [4, 6, 8, 10] {
        let outcome = outcome(&copy_with_room(mib, ""), &ON_TINY);
        assert_eq!(outcome.verdict, Verdict::Passed, "{outcome:?}");
        let why = outcome.not_checked.get(&Check::Leak);
        let was_refused = why.is_some_and(|why| why.contains("warm-up"));
        assert_eq!(was_refused, mib < 8, "{outcome:?}");
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_leak_of_vram_is_not_taken_for_a_late_queue() {
    let leaks = "{ op = 'alloc', name = 'c', size = '2 MiB', until = 'refused' }, { op = 'reinit', keep = true }";
    let outcome = outcome(&copy_with_room(6, leaks), &ON_TINY);
    let leak = "leak/hsa_shut_down/-/vram";
    assert!(outcome.has(leak.parse().unwrap()), "{outcome:?}");
}

#[test]
#[ignore = "needs ROCr 5.2.3"]
fn a_block_that_outlives_a_restart_is_not_taken_for_a_buffer_of_the_runtimes() {
    let one = "{ op = 'alloc', name = 'all', size = '4 MiB' },";
    for (first, later) in [(one, ""), (one, "{ op = 'reinit' },"), (FILL_VRAM, "")] {
        let scenario = format!(
            "steps = [{first} {{ op = 'reinit', keep = true }}, {later} {{ op = 'query', name = 'all' }}]"
        );
        let outcome = outcome(&scenario, &["--runtime=5.2.3", ON_TINY[1]]);
        let has = |kind| {
            let finding = format!("query/hsa_amd_pointer_info/{kind}/still-live");
            outcome.has(finding.parse().unwrap())
        };
        assert!(has("vram") || has("vram-fragment"), "{outcome:?}");
    }
}

/// Without the fragment allocator, the block that refills a cache goes back to the driver.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_block_of_the_warm_up_that_returns_late_hides_no_leak_of_its_size() {
    let sandbox = Sandbox::new();
    let profile =
        "driver = { kfd-interface = '1.23' }\ngpu = { chip = 'gfx1030', vram = '256 MiB' }
        untidy = { late-free = '100 ms', per-process-counter = false }";
    sandbox.write("late.toml", profile);
    let scenario = "env = { HSA_DISABLE_FRAGMENT_ALLOCATOR = 1 }
        steps = [{ op = 'create', name = 'h', size = '4 KiB' }, { op = 'reinit', keep = true }]";
    sandbox.write("case.toml", scenario);
    let mut run = sandbox.hsa_stress([
        "run",
        "case.toml",
        ON_TINY[0],
        "--device=emulated:./late.toml",
    ]);
    let outcome = sandbox.outcomes(&mut run).remove(0);
    let leak = "leak/hsa_shut_down/-/vram";
    assert!(outcome.has(leak.parse().unwrap()), "{outcome:?}");
}
