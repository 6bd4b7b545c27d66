//! `fuzz`, `shrink`, `bisect` and the fault sweep.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Stdio;

use hsa_stress_scenario::op::Random;
use hsa_stress_scenario::{Scenario, Source, Workload, walk};

use crate::planted::Planted;
use crate::support::{Ran, Run, Sandbox};

/// Every supported release repeats the low byte of this fill.
pub const FILL: &str = r#"
  { op = "alloc", name = "host", agent = "cpu", size = "1 MiB + 8", count = 3 },
  { op = "fill", name = "host[1]", value = 0x11223344 },"#;
pub const LOW_BYTE: &str = "content/hsa_amd_memory_fill/host/low-byte-fill";

/// Steps that every release gets right.
pub const HARMLESS: &str = r#"
  { op = "alloc", name = "vram", size = "4 MiB", count = 2 },
  { op = "free", name = "vram", order = "reverse" },"#;

pub fn scenario(steps: &[&str]) -> String {
    format!("steps = [{}\n]\n", steps.concat())
}

fn length(text: &str) -> usize {
    let trials = Source::new("shrunk", text).trials().unwrap();
    walk(&trials[0].scenario.steps).count()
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
    let ran = fuzz("interior-base").exits(1);
    ran.says("wrong-base to 1 step")
        .says(".c was built and seen to fail");
    for program in findings(&sandbox, "c") {
        let source = fs::read_to_string(program).unwrap();
        assert!(source.contains("was built and seen to fail"), "{source}");
    }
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
    let ran = sandbox
        .hsa_stress(["run", "s.toml", "--fault-sweep", "--verbose"])
        .run();
    for fault in ["1", "1+", "2", "2+"] {
        ran.says(&format!("s[fault=alloc-memory-of-gpu:{fault}]"));
    }
    ran.never_says("alloc-memory-of-gpu:3")
        .never_says("acquire-vm");
}
