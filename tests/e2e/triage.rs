//! `fuzz`, `shrink`, `repro`, `bisect` and the fault sweep.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use hsa_stress_scenario::op::Random;
use hsa_stress_scenario::{Scenario, Source, Workload, walk};

use crate::planted::Planted;
use crate::support::{Ran, Run, Sandbox, hsa_stress};

/// Every supported release repeats the low byte of this fill.
const FILL: &str = r#"
  { op = "alloc", name = "host", agent = "cpu", size = "1 MiB + 8", count = 3 },
  { op = "fill", name = "host[1]", value = 0x11223344 },"#;
const LOW_BYTE: &str = "content/hsa_amd_memory_fill/host/low-byte-fill";

/// Steps that every release gets right.
const HARMLESS: &str = r#"
  { op = "alloc", name = "vram", size = "4 MiB", count = 2 },
  { op = "free", name = "vram", order = "reverse" },"#;

const MAPPED: &str = r#"
  { op = "reserve", name = "r", size = "4 MiB" },
  { op = "create", name = "h", size = "4 MiB" },
  { op = "map", name = "m", handle = "h", at = "r" },"#;

fn scenario(steps: &[&str]) -> String {
    format!("steps = [{}\n]\n", steps.concat())
}

fn length(text: &str) -> usize {
    let trials = Source::new("shrunk", text).trials().unwrap();
    walk(&trials[0].scenario.steps).count()
}

/// Builds a reproducer by the command in its own header, with warnings as errors.
#[track_caller]
fn build(sandbox: &Sandbox, source: &str, more: &str) -> PathBuf {
    sandbox.write("repro.c", source);
    let command = source
        .lines()
        .find_map(|line| line.strip_prefix(" * Build: "));
    let mut shell = Command::new("sh");
    shell
        .arg("-c")
        .arg(format!("{} -Werror {more}", command.unwrap()));
    shell.current_dir(sandbox.root()).exits(0);
    sandbox.path("repro")
}

fn emulate(program: &Path, options: &[&str]) -> Command {
    let mut command = hsa_stress(["emulate"]);
    command.args(options).arg(program);
    command
}

fn findings(sandbox: &Sandbox, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(sandbox.path("out/findings")).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.extension().unwrap() == extension)
        .collect()
}

#[test]
fn a_long_scenario_shrinks_to_the_steps_that_matter() {
    let churn = Random {
        times: Some(2000),
        size: 8192.into(),
        ..Random::default()
    };
    let mut steps: Vec<_> = Workload::new(&churn, 1, 0).collect();
    let Scenario { steps: fill, .. } = Source::new("fill", scenario(&[FILL]))
        .trials()
        .unwrap()
        .remove(0)
        .scenario;
    steps.insert(300, fill[0].clone());
    steps.insert(1700, fill[1].clone());
    let sandbox = Sandbox::new();
    sandbox.write(
        "long.toml",
        Scenario {
            steps,
            ..Scenario::default()
        }
        .to_string(),
    );

    let shrunk = sandbox
        .hsa_stress(["shrink", "long.toml", "--signature", LOW_BYTE])
        .exits(0);
    shrunk.says("to 2 steps, which failed in 3 of 3 runs");
    shrunk.says(r#"size = "4 KiB""#).never_says("count");
    assert_eq!(length(&shrunk.stdout), 2);
    sandbox.write("short.toml", &shrunk.stdout);
    let again = ["run", "short.toml", "--known-failures", "none"];
    sandbox.hsa_stress(again).exits(1).says(LOW_BYTE);
}

#[test]
fn a_scenario_that_passes_has_nothing_to_shrink() {
    let sandbox = Sandbox::new();
    sandbox.write("fine.toml", scenario(&[HARMLESS]));
    let ran = sandbox
        .hsa_stress(["shrink", "fine.toml", "--tries", "2"])
        .exits(125);
    assert_eq!(ran.says("did not fail in 2 runs").stdout, "");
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
    let ran = emulate(&build(&sandbox, &source.stdout, ""), &[]).exits(1);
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
    let ran = emulate(&build(&sandbox, &source.stdout, ""), &[]).exits(1);
    ran.says("BUG: pool_info(cpu_fine");
}

#[test]
fn a_failure_with_no_c_form_says_so() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "s.toml",
        scenario(&[FILL, r#"{ op = "inject", call = "mmap" },"#]),
    );
    let ran = sandbox
        .hsa_stress(["repro", "s.toml", "--no-shrink"])
        .exits(2);
    assert_eq!(ran.says("no C form: it needs the emulator").stdout, "");
}

/// Checks that the reproducer of each planted fault fails with the fault, and passes without.
fn reproducers_follow_their_faults(runtime: Option<&str>, start: &str, cases: &[(&str, &str)]) {
    let (sandbox, planted) = (Sandbox::new(), Planted::around(runtime));
    let chosen: Vec<&str> = runtime
        .iter()
        .flat_map(|runtime| ["--runtime", runtime])
        .collect();
    let mut printenv = emulate(Path::new("printenv"), &chosen);
    let real = printenv.arg("HSA_RUNTIME_LIBRARY").exits(0).stdout;
    let real = Path::new(real.trim_end());
    // The planted library has no headers beside it, and only the functions that it overrides.
    let (library, folder) = (real.display(), real.parent().unwrap().display());
    let rest = format!(
        "'{library}' -Wl,-rpath,'{folder}' -I '{folder}/../include' -I '{folder}/../../include'"
    );
    for &(fault, steps) in cases {
        let file = sandbox.write("s.toml", scenario(&[start, steps]));
        let source = planted
            .hsa_stress("repro", fault)
            .arg(file)
            .arg("--no-shrink")
            .exits(0);
        let program = build(&sandbox, &source.stdout, &rest);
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
        ("lock-leaks-heap", r#"{ op = "alloc", name = "a", via = "system", size = 4096 }, { op = "repeat", times = 200, steps = [{ op = "lock", name = "a" }, { op = "unlock", name = "a" }] }"#),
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
    let program = build(&sandbox, &source, "");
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
        let program = build(&sandbox, &source.stdout, "");
        emulate(&program, &[])
            .exits(1)
            .says("BUG: pool_info(cpu_fine");
        built += 1;
    }
    assert!(built >= 3, "only {built} cases have a C form");
}

#[test]
fn bisect_reads_results_folders() {
    let (sandbox, planted) = (Sandbox::new(), Planted::around(None));
    let kernarg = r#"{ op = "alloc", name = "a", agent = "cpu", memory = "kernarg", size = 100 }"#;
    let file = sandbox.write(
        "s.toml",
        format!("checks = ['alignment']\n{}", scenario(&[kernarg])),
    );
    for (folder, fault, code) in [("old", "", 0), ("new", "misaligned-kernarg", 1)] {
        let mut run = planted.hsa_stress("run", fault);
        run.arg(&file)
            .arg("--out")
            .arg(sandbox.path(folder))
            .exits(code);
    }
    let bisect = |entries: &[&str], code| -> Ran {
        sandbox
            .hsa_stress(["bisect", "s.toml"])
            .args(entries)
            .exits(code)
    };
    bisect(&["old", "absent", "new", "old"], 1)
        .says("first bad: new\nabsent was skipped")
        .says("good again: old");
    bisect(&["old"], 0).says("none is bad");
    bisect(&["absent"], 125).says("none could be tested");
}

#[test]
fn a_fuzz_finding_is_saved_at_once_and_replays_from_its_file_and_its_seed() {
    let sandbox = Sandbox::new();
    let fuzz = || sandbox.hsa_stress(["fuzz", "--known-failures", "none", "--out", "out"]);
    let mut endless = fuzz();
    let endless = endless.args(["--seed", "1", "--jobs", "1", "--time", "5min"]);
    let mut child = endless.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let found = lines.find_map(|line| Some(line.ok()?.split_once(" found ")?.1.to_owned()));
    child.kill().and_then(|()| child.wait()).unwrap();

    let found = found.expect("every supported release has defects");
    let (signature, case) = found.split_once(" in case ").unwrap();
    let mut replay = sandbox.hsa_stress(["run", "--known-failures", "none"]);
    replay
        .args(findings(&sandbox, "toml"))
        .exits(1)
        .says(signature);
    let again = fuzz()
        .args(["--case", case, "--shrink-time", "0s"])
        .exits(1);
    again.says(&format!("found {found}"));
    let printed = fuzz().args(["--case", case, "--print"]).exits(0).stdout;
    assert!(length(&printed) > 0);
}

#[test]
fn fuzz_passes_over_known_failures_and_shrinks_what_is_new() {
    let (sandbox, planted) = (Sandbox::new(), Planted::around(None));
    let fuzz = |fault| {
        let mut fuzz = planted.hsa_stress("fuzz", fault);
        fuzz.args([
            "--seed=1",
            "--jobs=1",
            "--cases=3",
            "--time=5min",
            "--shrink-time=5min",
        ]);
        fuzz.arg("--out").arg(sandbox.path("out"));
        fuzz
    };
    fuzz("").exits(0).says("3 cases").says("0 new findings");
    assert_eq!(findings(&sandbox, "toml"), [] as [PathBuf; 0]);
    fuzz("interior-base").exits(1).says("wrong-base to 1 step");
    assert_eq!(
        findings(&sandbox, "c").len(),
        findings(&sandbox, "toml").len()
    );
}

#[test]
fn the_sweep_fails_each_driver_call_once_and_from_then_on() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "s.toml",
        scenario(&[r#"{ op = "alloc", name = "a", size = "4 MiB", count = 2 }"#]),
    );
    let ran = sandbox.hsa_stress(["run", "s.toml", "--fault-sweep"]).run();
    for fault in ["1", "1+", "2", "2+"] {
        ran.says(&format!("s[fault=alloc-memory-of-gpu:{fault}]"));
    }
    ran.never_says("alloc-memory-of-gpu:3")
        .never_says("acquire-vm");
}
