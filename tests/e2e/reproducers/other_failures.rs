//! A program takes no other failure for its own, and misses none of its own.

use super::{PROVEN, build, emulate};
use crate::native::TRIGGER;
use crate::planted::Planted;
use crate::support::{Run, Sandbox, has_left_archive};

/// The faults that are planted for these tests.
pub const FAULTS: [&str; 3] = ["traps", "shut-down-races", "shut-down-aborts"];

/// Proves the program of a finding under `faults`, and runs it under each of `others` for its code.
#[track_caller]
fn follows(
    planted: &Planted,
    scenario: &str,
    faults: &str,
    signature: &str,
    others: &[(&str, i32)],
) {
    planted.sandbox.write("s.toml", scenario);
    let mut repro = planted.hsa_stress("repro", faults);
    let ran = repro
        .args(["s.toml", "--no-shrink", "--signature", signature])
        .exits(0);
    let program = build(&planted.sandbox, &ran.says(PROVEN).stdout);
    for &(faults, code) in others {
        let ran = planted
            .hsa_stress("emulate", faults)
            .arg(&program)
            .exits(code);
        assert_eq!(ran.stdout.contains("BUG"), code == 1, "{faults}: {ran}");
    }
}

#[test]
fn a_crash_is_only_its_own_signal_in_its_own_call() {
    let planted = Planted::around(None);
    let others = [("traps", 1), ("crash", 125), ("", 0)];
    follows(&planted, TRIGGER, "traps", "crash/*/*/signal-5", &others);
    let others = [("shut-down-aborts", 1), ("stack-smashed", 125)];
    follows(
        &planted,
        TRIGGER,
        "shut-down-aborts",
        "crash/*/*/*",
        &others,
    );
}

#[test]
fn a_program_goes_on_past_a_race_in_another_call() {
    let planted = Planted::built(None, &["-fsanitize=thread"]);
    let (both, signature) = (
        "races-own-thread,shut-down-races",
        "sanitizer/hsa_shut_down/*/*",
    );
    let others = [(both, 1), ("races-own-thread", 0), ("crash", 125)];
    follows(&planted, TRIGGER, both, signature, &others);
}

#[test]
fn a_report_of_another_kind_is_not_the_bug() {
    let planted = Planted::built(None, &["-fsanitize=address,undefined"]);
    let others = [("use-after-free", 125), ("signed-overflow", 0)];
    follows(
        &planted,
        TRIGGER,
        "heap-overflow",
        "sanitizer/*/*/*",
        &others,
    );
    let others = [("heap-overflow", 125), ("", 0)];
    follows(
        &planted,
        TRIGGER,
        "signed-overflow",
        "sanitizer/*/*/*",
        &others,
    );
}

#[test]
fn each_round_of_a_hang_has_the_whole_time_limit() {
    let scenario = "timeout = '3s'
        steps = [{ op = 'parallel', threads = 2, steps = [
            { op = 'alloc', name = 'a', agent = 'cpu', size = '2049 KiB', count = 20 },
        ] }]";
    // With `data-race` an allocation takes 10 ms, so all the rounds take 4 s.
    let others = [("data-race", 0)];
    follows(
        &Planted::around(None),
        scenario,
        "deaf-hang",
        "timeout/*/*/*",
        &others,
    );
}

#[test]
fn a_leak_is_seen_in_a_sanitizers_heap() {
    let scenario = "steps = [
        { op = 'alloc', name = 'a', via = 'system', size = 4096 },
        { op = 'repeat', times = 200, steps = [{ op = 'lock', name = 'a' }, { op = 'unlock', name = 'a' }] },
    ]";
    let planted = Planted::built(None, &["-fsanitize=address"]);
    follows(
        &planted,
        scenario,
        "lock-leaks-heap",
        "leak/*/*/heap",
        &[("", 0)],
    );
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn threads_do_not_let_another_findings_status_prove_a_program() {
    if has_left_archive("7.2.4") {
        return;
    }
    let sandbox = Sandbox::new();
    let scenario = "steps = [
        { op = 'parallel', threads = 2, steps = [{ op = 'alloc', name = 'a', size = '4 KiB' }] },
        { op = 'misuse', case = 'lock-flags' },
        { op = 'reinit' },
    ]";
    sandbox.write("s.toml", scenario);
    let stack = ["--runtime=7.2.4", "--device=emulated:apu"];
    let mut repro = sandbox.hsa_stress(["repro", "s.toml", "--no-shrink"]);
    let ran = repro
        .args(stack)
        .arg("--signature=status/hsa_init/*/*")
        .exits(0);
    let program = build(&sandbox, &ran.says(PROVEN).stdout);
    emulate(&program, &stack).exits(1).says("BUG: hsa_init()");
}
