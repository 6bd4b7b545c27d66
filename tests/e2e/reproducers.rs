//! `repro`: its programs fail while the bug is there, and pass once it is gone.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::planted::Planted;
use crate::support::{
    EXECUTABLE, Run, Sandbox, has_left_archive, hsa_stress, hsa_stress_or_time_out,
};
use crate::triage::{FILL, HARMLESS, LOW_BYTE, scenario};

mod checks;
mod defects;
mod other_failures;
mod processes;

pub use other_failures::FAULTS;

const PROVEN: &str = " * This program was built and seen to fail there.";

const MAPPED: &str = r#"
  { op = "reserve", name = "r", size = "4 MiB" },
  { op = "create", name = "h", size = "4 MiB" },
  { op = "map", name = "m", handle = "h", at = "r" },"#;

/// Builds a reproducer by the command in its own header, with warnings as errors.
#[track_caller]
fn build(sandbox: &Sandbox, source: &str) -> PathBuf {
    sandbox.write("repro.c", source);
    let command = source
        .lines()
        .find_map(|line| line.strip_prefix(" * Build: "));
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!("{} -Werror", command.unwrap()));
    shell.current_dir(sandbox.root()).exits(0);
    sandbox.path("repro")
}

fn emulate(program: &Path, options: &[&str]) -> Command {
    let mut command = hsa_stress_or_time_out(["emulate"]);
    command.args(options).arg(program);
    command
}

#[test]
fn a_reproducer_prints_expected_and_actual_and_keeps_names_as_text() {
    let sandbox = Sandbox::new();
    let steps = scenario(&[HARMLESS, FILL])
        .replace("vram", "int")
        .replace(r#"e = "host"#, r#"e = "9.größe"#);
    sandbox.write("odd.toml", format!("description = '*/ #error'\n{steps}"));
    let source = sandbox
        .hsa_stress(["repro", "odd.toml", "--no-shrink", "--signature", LOW_BYTE])
        .exits(0);
    source
        .says("on emulated:radeon")
        .says("hsa_amd_memory_fill(");
    let ran = emulate(&build(&sandbox, &source.stdout), &[]).exits(1);
    ran.says("expected: == 287454020 (0x11223344)")
        .says("(0x44444444)");
}

#[test]
fn a_reproducer_drops_the_references_that_the_worker_does() {
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", "steps = [{ op = 'init' }, { op = 'reinit' }]");
    let source = sandbox
        .hsa_stress(["repro", "s.toml", "--no-shrink"])
        .exits(0);
    let ran = emulate(&build(&sandbox, &source.stdout), &[]).exits(1);
    ran.says("BUG: pool_info(cpu_fine");
}

#[test]
fn a_failure_with_no_c_form_says_so() {
    let sandbox = Sandbox::new();
    let steps = scenario(&[HARMLESS]);
    sandbox.write("s.toml", format!("{steps}[expect]\nfrees = 5"));
    let mut repro = sandbox.hsa_stress(["repro", "s.toml", "--no-shrink"]);
    let ran = repro.arg("--signature=expect/*/*/*").exits(2);
    assert_eq!(ran.says("no C form: `[expect]` is about").stdout, "");
}

#[test]
fn a_program_that_fails_a_driver_call_says_that_it_needs_the_emulator() {
    let sandbox = Sandbox::new();
    let inject = r#"{ op = "inject", call = "mmap", nth = 99 },"#;
    sandbox.write("s.toml", scenario(&[inject, FILL]));
    let mut repro = sandbox.hsa_stress(["repro", "s.toml", "--no-shrink"]);
    let ran = repro.args(["--signature", LOW_BYTE]).exits(0);
    ran.says(PROVEN).says("so elsewhere it exits 125");
    let program = build(&sandbox, &ran.stdout);
    // It looks for the emulator before it starts the runtime, so this touches no GPU.
    emulate(Path::new("env"), &[])
        .args(["-u", "LD_PRELOAD"])
        .arg(program)
        .exits(125)
        .says("run this under `hsa-stress emulate`");
}

#[test]
fn a_fault_lands_in_the_same_call_as_in_the_worker() {
    // The first block comes from the runtime's cache, or the second would meet the fault.
    let steps = r#"
      { op = "inject", call = "alloc-memory-of-gpu", nth = 2 },
      { op = "alloc", name = "cached", size = 4096 },
      { op = "alloc", name = "host", agent = "cpu", size = 4096 },
      { op = "fill", name = "host", value = 0x11223344 },"#;
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", scenario(&[steps]));
    let mut repro = sandbox.hsa_stress(["repro", "s.toml", "--no-shrink"]);
    repro.args(["--signature", LOW_BYTE]).exits(0).says(PROVEN);
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_failed_restart_is_three_calls() {
    if has_left_archive("7.2.4") {
        return;
    }
    let options = [
        "--runtime=7.2.4",
        "--device=emulated:apu",
        "--signature=status/hsa_init/*/*",
    ];
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", "steps = [{ op = 'reinit' }]");
    let ran = sandbox
        .hsa_stress(["repro", "s.toml"])
        .args(options)
        .exits(0);
    let (_, main) = ran.says(PROVEN).stdout.split_once("int main").unwrap();
    let calls = Vec::from_iter(main.split('(').filter(|word| word.starts_with("hsa_")));
    assert_eq!(calls, ["hsa_init", "hsa_shut_down", "hsa_init"], "{ran}");
}

/// Checks that the reproducer of each planted fault fails with the fault, and passes without.
fn reproducers_follow_their_faults(runtime: Option<&str>, start: &str, cases: &[(&str, &str)]) {
    let (sandbox, planted) = (Sandbox::new(), Planted::around(runtime));
    for &(fault, steps) in cases {
        let file = sandbox.write("s.toml", scenario(&[start, steps]));
        let source = planted
            .hsa_stress("repro", fault)
            .arg(file)
            .arg("--no-shrink")
            .exits(0);
        let program = build(&sandbox, &source.says(PROVEN).stdout);
        planted
            .hsa_stress("emulate", fault)
            .arg(&program)
            .exits(1)
            .says("BUG");
        planted
            .hsa_stress("emulate", "")
            .arg(&program)
            .exits(0)
            .says("ok");
    }
}

#[test]
fn a_reproducer_fails_only_while_the_bug_is_there() {
    #[rustfmt::skip]
    let cases = [
        ("null-result", r#"{ op = "alloc", name = "a", size = 100, count = 700 }"#),
        ("size-wraps", r#"{ op = "alloc", name = "a", size = "18446744073709551615", expect = "INVALID_ALLOCATION" }"#),
        ("misaligned-kernarg", r#"{ op = "alloc", name = "a", agent = "cpu", memory = "kernarg", size = 100 }"#),
        ("stray-word", r#"{ op = "alloc", name = "a", agent = "cpu", size = 4096, count = 30 }, { op = "free", name = "a" }"#),
        ("short-copy", r#"{ op = "alloc", name = "a", agent = "cpu", size = "2 MiB + 3", count = 2 }, { op = "copy", from = "a[0]", to = "a[1]" }"#),
        ("interior-base", r#"{ op = "alloc", name = "a", size = "4 MiB" }"#),
        ("callback-stays", r#"{ op = "alloc", name = "a", size = 4096, count = 7 }, { op = "watch", name = "a" }, { op = "unwatch", name = "a" }"#),
        ("guard-page-leak", r#"{ op = "alloc", name = "a", agent = "cpu", size = 4096 }"#),
        ("leaks-once", r#"{ op = "alloc", name = "a", agent = "cpu", size = "4 MiB" }"#),
        ("lock-leaks-heap", r#"{ op = "alloc", name = "a", via = "system", size = 4096 }, { op = "repeat", times = 200, steps = [{ op = "lock", name = "a" }, { op = "unlock", name = "a" }] }"#),
        ("stack-overflow", r#"{ op = "alloc", name = "a", agent = "cpu", size = "2049 KiB" }"#),
        ("crash", r#"{ op = "alloc", name = "a", size = "2 MiB + 1" }"#),
    ];
    reproducers_follow_their_faults(None, "", &cases);
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_vmem_reproducer_fails_only_while_the_bug_is_there() {
    #[rustfmt::skip]
    let cases = [
        ("read-only-writable", r#"{ op = "set-access", name = "m", access = { cpu = "ro" } }"#),
        ("access-leaks-dmabuf", r#"{ op = "set-access", name = "m", access = { gpu = "rw" } }"#),
        ("freed-at-unreserve", r#"{ op = "unmap", name = "m" }, { op = "release", name = "h" }"#),
    ];
    reproducers_follow_their_faults(Some("6.3.3"), MAPPED, &cases);
}

#[test]
#[ignore = "needs ROCr 6.0.2, 6.1.0 and 6.3.3"]
fn a_regression_goes_from_bisect_to_a_program_that_fails_only_there() {
    const SCENARIO: &str = "exhaustion/second-handle";
    let ran = hsa_stress(["bisect", SCENARIO, "6.0.2", "6.1.0", "6.3.3"]).exits(1);
    ran.says("\nfirst bad: 6.1.0\ngood again: 6.3.3\n");

    let source = hsa_stress(["repro", SCENARIO, "--runtime", "6.1.0"])
        .exits(0)
        .stdout;
    let sandbox = Sandbox::new();
    let program = build(&sandbox, &source);
    for (release, code) in [("6.0.2", 0), ("6.1.0", 1), ("6.3.3", 0)] {
        emulate(&program, &["--runtime", release]).exits(code);
    }
}

#[test]
fn generated_cases_become_programs_that_build_and_run_to_their_end() {
    let (sandbox, mut built) = (Sandbox::new(), 0);
    for case in 1..=24 {
        if built == 4 {
            break;
        }
        let text = hsa_stress(["fuzz", "--print", &format!("--case={case}")])
            .exits(0)
            .stdout;
        let steps = text.trim_end().strip_suffix(']').unwrap();
        sandbox.write(
            "case.toml",
            format!("checks = ['status', 'query']\n{steps}{{ op = 'reinit' }}]"),
        );
        let options = [
            "--no-shrink",
            "--tries=1",
            "--signature=query/*/host/max-size-changed",
        ];
        let source = sandbox
            .hsa_stress(["repro", "case.toml"])
            .args(options)
            .run();
        if source.code != Some(0) {
            source.says("no C form");
            continue;
        }
        let program = build(&sandbox, &source.stdout);
        emulate(&program, &[])
            .exits(1)
            .says("BUG: pool_info(cpu_fine");
        built += 1;
    }
    assert!(built >= 3, "only {built} cases have a C form");
}

#[test]
fn a_sanitizers_report_has_a_program() {
    let steps = r#"{ op = "parallel", threads = 4, steps = [
      { op = "alloc", name = "a", agent = "cpu", size = "2049 KiB", count = 4 }] }"#;
    for (option, fault) in [
        ("-fsanitize=address", "heap-overflow"),
        ("-fsanitize=thread", "data-race"),
    ] {
        let planted = Planted::built(None, &[option]);
        planted.sandbox.write("s.toml", scenario(&[steps]));
        let mut repro = planted.hsa_stress("repro", fault);
        let ran = repro
            .args(["s.toml", "--no-shrink", "--signature=sanitizer/*/*/*"])
            .exits(0);
        let program = build(&planted.sandbox, &ran.says(PROVEN).stdout);
        planted.hsa_stress("emulate", "").arg(program).exits(0);
    }
}

#[test]
fn a_program_that_was_not_seen_to_fail_says_why() {
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", scenario(&[FILL]));
    let builds = |body| format!("printf '#!/bin/sh\\n{body}\\n' > repro; chmod +x repro");
    sandbox.script("refuses", "echo 'repro.c:1: error: no'; exit 1");
    sandbox.script("passes", &builds("exit 0"));
    sandbox.script("is-silent", &builds("exit 1"));
    for (compiler, why) in [
        ("no-such-cc -O2", "there is no C compiler `no-such-cc`"),
        ("./refuses", "it did not build: repro.c:1: error: no"),
        ("./passes", "it passed where the scenario failed"),
        ("./is-silent", "it could not tell: exit status: 1"),
    ] {
        let mut repro = sandbox.hsa_stress(["repro", "s.toml", "--no-shrink"]);
        let ran = repro
            .args(["--signature", LOW_BYTE])
            .env("CC", compiler)
            .exits(0);
        ran.says(&format!(" * This program is UNPROVEN: {why}."))
            .says(&format!("the program is unproven: {why}"))
            .never_says("seen to fail");
    }
}

/// Writes `copies`, a compiler whose every program is this script. Returns the arguments of a `repro`.
fn with_program(sandbox: &Sandbox, script: &str) -> [&'static str; 5] {
    sandbox.write("s.toml", scenario(&[FILL]));
    let program = sandbox.script("program", script);
    sandbox.script("copies", &format!("cp '{}' repro", program.display()));
    ["repro", "s.toml", "--no-shrink", "--signature", LOW_BYTE]
}

#[test]
fn on_hardware_a_program_runs_on_the_chosen_gpu_under_its_lock() {
    let sandbox = Sandbox::new();
    let repro = with_program(
        &sandbox,
        "flock -ns hsa-stress-*.lock true || echo BUG; exit 1",
    );
    let as_hardware =
        r#"exec "$0" "$@" --device=hardware --runtime="$HSA_RUNTIME_LIBRARY" --lock-dir=."#;
    let mut emulate = sandbox.hsa_stress(["emulate", "sh", "-c", as_hardware, EXECUTABLE]);
    emulate
        .args(repro)
        .arg("--gpu=0")
        .env("CC", "./copies")
        .exits(0)
        .says(PROVEN)
        .says("ROCR_VISIBLE_DEVICES=0");
}

#[test]
fn a_program_dies_with_the_command() {
    let sandbox = Sandbox::new();
    let repro = with_program(&sandbox, "echo $$ > new; mv new pid; exec sleep 600");
    let mut repro = sandbox.hsa_stress(repro);
    repro.env("CC", "./copies").env("TMPDIR", sandbox.root());
    let mut command = repro.stderr(Stdio::null()).spawn().unwrap();
    let comes_true = |condition: &dyn Fn() -> bool| {
        let started = Instant::now();
        while !condition() && started.elapsed() < Duration::from_secs(60) {
            thread::sleep(Duration::from_millis(10));
        }
        condition()
    };
    let has_started = comes_true(&|| sandbox.path("pid").exists());
    command.kill().and_then(|()| command.wait()).unwrap();
    assert!(has_started);
    // A process that has died has no program, even before it is reaped.
    let program = format!("/proc/{}/exe", sandbox.read("pid").trim());
    assert!(comes_true(&|| fs::read_link(&program).is_err()));
}

#[test]
fn a_less_shrunk_program_is_given_if_only_that_fails() {
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", scenario(&[HARMLESS, FILL]));
    sandbox.script("needs-vram", r#"grep -q vram_1 repro.c && exec cc "$@""#);
    let mut repro = sandbox.hsa_stress(["repro", "s.toml", "--signature", LOW_BYTE]);
    let ran = repro.env("CC", "./needs-vram").exits(0);
    ran.says("to 2 steps")
        .says("a less shrunk form")
        .says(PROVEN);
    emulate(&build(&sandbox, &ran.stdout), &[]).exits(1);
}

#[test]
#[ignore = "needs ROCr 6.3.3, 6.4.3 and 7.2.4"]
fn the_vram_leak_of_7_2_is_a_short_program_that_passes_before_it() {
    if has_left_archive("7.2.4") || has_left_archive("6.4.3") {
        return;
    }
    let written = r#"
      { op = "set-access", name = "m", access = { gpu = "rw" } },
      { op = "unmap", name = "m" },
      { op = "release", name = "h" },"#;
    let sandbox = Sandbox::new();
    // Without those steps, the calls are the clean-up's.
    for (size, end) in [("2 MiB", written), ("256 MiB", written), ("2 MiB", "")] {
        sandbox.write("s.toml", scenario(&[&MAPPED.replace("4 MiB", size), end]));
        let mut repro = sandbox.hsa_stress(["repro", "s.toml", "--no-shrink", "--runtime=7.2.4"]);
        let ran = repro.arg("--signature=leak/*/vmem/vram").exits(0);
        assert!(ran.says(PROVEN).stdout.lines().count() <= 120, "{ran}");
        let program = build(&sandbox, &ran.stdout);
        // The second has page tables, late frees and graphics programs.
        for device in ["--device=emulated", "--device=emulated:untidy"] {
            let run = |release| emulate(&program, &[device, "--runtime", release]);
            run("7.2.4")
                .exits(1)
                .says("BUG: VRAM held after hsa_amd_vmem_handle_release");
            run("6.4.3").exits(0);
            run("6.3.3").exits(0);
        }
    }
}
