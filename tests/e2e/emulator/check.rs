//! `emulate --check`, on programs that do each thing which it reports.

use super::Cases;
use crate::support::{EXECUTABLE, Run, hsa_stress, pinned_runtime};

const CHECK: &[&str] = &["--check"];

fn cases() -> Cases {
    Cases::with_runtime(include_str!("check.c"), None)
}

#[test]
fn a_sound_program_has_its_peak_and_its_own_exit_code() {
    let cases = cases();
    let ran = cases.case("tidy", CHECK).exits(0);
    ran.says("64 MiB of GPU 0's VRAM, which offers")
        .says("2 MiB of GPU 0's VRAM in 1 cached block")
        .says("Not checked")
        .never_says("Never freed");
    assert_eq!(ran.stdout, "");
    cases
        .case("threads", CHECK)
        .exits(0)
        .says("No finding in 3600 memory calls");
    cases.case("forgetful", CHECK).exits(7).says(
        "12 MiB of GPU 0's VRAM in 3 blocks: hsa_amd_memory_pool_allocate, from forgetful (cases+0x",
    );
    let mut on_tiny = cases.case("too_large", &["--check", "--device=emulated:tiny"]);
    on_tiny
        .exits(0)
        .says("100 MiB in 1 request, with OUT_OF_RESOURCES");
}

#[test]
fn a_mistake_a_crash_and_a_fault_are_findings() {
    let cases = cases();
    for (case, text) in [
        (
            "frees_twice",
            "which it did not hold; 1 call of hsa_amd_memory_pool_free",
        ),
        (
            "crashes",
            "died of SIGABRT\n    never returned: hsa_amd_memory_pool_free",
        ),
        ("copies_freed", "fault: GPU 0 could not reach 0x"),
    ] {
        cases.case(case, CHECK).exits(1).says(text);
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_free_that_the_driver_refuses_is_a_leak() {
    let cases = Cases::with_runtime(include_str!("check.c"), Some("6.3.3"));
    let mut refused = cases.case("tidy", &["--check", "--inject", "free-memory-of-gpu:1+"]);
    (refused.exits(1))
        .says("leak: 64 MiB of GPU 0's VRAM stayed after hsa_amd_memory_pool_free")
        .says("a KFD handle that hsa_amd_memory_pool_allocate made");
}

#[test]
fn the_peak_of_processes_that_follow_one_another_is_not_their_sum() {
    let cases = cases();
    let mut twice = cases
        .sandbox
        .hsa_stress(["emulate", "--check", "--", "sh", "-c"]);
    let ran = twice.arg("./cases forgetful; ./cases forgetful").exits(7);
    ran.says("12 MiB of GPU 0's VRAM, which offers")
        .says("24 MiB of GPU 0's VRAM in 6 blocks")
        .says("whether the program's descendants crashed");
}

#[test]
fn a_program_that_never_starts_the_runtime_is_no_pass() {
    let ran = hsa_stress(["emulate", "--check", "true"]).exits(125);
    ran.says("never started the runtime");
    let mut skipping = hsa_stress(["emulate", "--kernels", "skip", "--", "sh", "-c", "kill $$"]);
    skipping.exits(128 + 15).says("skipped 0 kernels");
}

#[test]
fn a_signal_that_the_command_ignores_is_ignored_by_the_program() {
    let mut protected = std::process::Command::new("nohup");
    protected.args([
        EXECUTABLE,
        "emulate",
        "--kernels=skip",
        "--device=emulated",
        "--runtime",
    ]);
    protected.arg(pinned_runtime());
    protected
        .args(["--", "sh", "-c", "kill -HUP $$; exit 7"])
        .exits(7);
}
