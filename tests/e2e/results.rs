//! Results folders: what `run --out` writes, and what `report` and `--baseline` make of it.

use std::fs;

use hsa_stress_report::Results;
use serde_json::{Value, json};

use crate::support::{Run, Sandbox, repository};

/// It leaves out the `query` check, which has a known failure on old releases.
pub const PASSES: &str =
    "checks = ['status', 'leak']\nsteps = [\n  { op = 'alloc', name = 'a', size = '2 MiB' },\n]\n";
pub const FAILS: &str = "steps = [\n  { op = 'alloc', name = 'a', size = 0 },\n]\n";
pub const SKIPS: &str = "requires = ['two-gpus']\nsteps = [{ op = 'settle' }]\n";

/// A sandbox whose folder `set` has a scenario that passes, one that fails and one that is skipped.
pub fn mixed_set() -> Sandbox {
    let sandbox = Sandbox::new();
    for (name, text) in [("passes", PASSES), ("fails", FAILS), ("skips", SKIPS)] {
        sandbox.write(&format!("set/{name}.toml"), text);
    }
    sandbox
}

pub fn results(sandbox: &Sandbox, folder: &str) -> Value {
    serde_json::from_str(&sandbox.read(&format!("{folder}/results.json"))).unwrap()
}

#[track_caller]
fn assert_holds(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in\n{text}");
    }
}

#[test]
fn every_output_has_the_finding_and_names_the_emulated_stack() {
    let sandbox = mixed_set();
    let ran = sandbox
        .hsa_stress(["set", "--out=out", "--seed=7"])
        .exits(1);
    ran.says("--> set/fails.toml:2")
        .says("2 | { op = 'alloc', name = 'a', size = 0 },")
        .says("Skipped\n  - needs")
        .says("1 failed, 1 passed, 1 skipped")
        .never_says("\x1b");

    let results = results(&sandbox, "out");
    assert_eq!(results["version"], 1);
    assert_eq!(
        results["summary"]["verdicts"],
        json!({ "failed": 1, "passed": 1, "skipped": 1 })
    );
    let run = &results["runs"][0];
    assert_eq!(
        (&run["seed"], &run["stack"]["emulated"]),
        (&json!(7), &json!(true))
    );
    let outcomes = run["outcomes"].as_array().unwrap();
    let passed = outcomes
        .iter()
        .find(|outcome| outcome["name"] == "passes")
        .unwrap();
    assert!(
        passed["latencies"][0]["median_ns"].is_u64() && passed["memory"][0]["allowed"].is_i64()
    );

    let files = ["junit.xml", "report.html", "failures/fails/bug-report.md"];
    let texts = files.map(|file| sandbox.read(&format!("out/{file}")));
    let runtime = run["stack"]["runtime"].as_str().unwrap();
    for text in texts.iter().chain([&ran.stdout]) {
        assert_holds(
            text,
            &[
                runtime,
                "emulated:radeon",
                "not hardware",
                "INVALID_ARGUMENT",
            ],
        );
    }
    assert_holds(&texts[0], &["tests=\"3\"", "failures=\"1\"", "<skipped"]);
    assert!(!sandbox.path("out/journal.jsonl").exists());
}

#[test]
fn a_bug_report_replays_and_names_nobody() {
    let sandbox = Sandbox::new();
    let file = sandbox.write("lovelace/fails.toml", FAILS);
    (sandbox.hsa_stress(["--out=out"]).arg(file))
        .envs([
            ("USER", "lovelace"),
            ("HSA_NOTE", "/scratch/lovelace"),
            ("API_TOKEN", "hunter2"),
        ])
        .exits(1);
    let report = sandbox.read("out/failures/fails/bug-report.md");
    let facts = [
        "kernel.release",
        "limit.nofile",
        "memory.available",
        "emulator.driver.kfd-interface",
    ];
    assert_holds(&report, &facts);
    assert_holds(
        &report,
        &["The device was emulated", "/scratch/USER", FAILS],
    );
    for private in ["lovelace", "hunter2", "HSA_STRESS"] {
        assert!(!report.contains(private), "{private} is in\n{report}");
    }

    let library = sandbox
        .hsa_stress([
            "emulate",
            "--",
            "sh",
            "-c",
            "sha256sum <\"$HSA_RUNTIME_LIBRARY\"",
        ])
        .exits(0);
    assert_holds(&report, &[&library.stdout[..64]]);

    // The copy in the folder fails as the original did.
    assert_holds(
        &report,
        &["hsa-stress run scenario.toml --seed 0 --runtime "],
    );
    let copy = sandbox
        .hsa_stress(["out/failures/fails/scenario.toml"])
        .exits(1);
    copy.says("scenario.toml:2");
}

#[test]
fn a_second_run_leaves_nothing_stale_and_takes_nothing_of_the_users() {
    let sandbox = mixed_set();
    sandbox.hsa_stress(["set", "--out=out"]).exits(1);
    sandbox.write("out/failures/mine/scenario.toml", "mine");
    sandbox.hsa_stress(["absent.toml", "--out=out"]).exits(2);
    assert!(sandbox.path("out/failures/fails").exists());

    sandbox
        .hsa_stress(["set/passes.toml", "--out=out"])
        .exits(0);
    assert!(!sandbox.path("out/failures/fails").exists());
    assert_eq!(sandbox.read("out/failures/mine/scenario.toml"), "mine");
}

#[test]
fn a_scenario_that_fails_only_sometimes_fails_with_its_rate() {
    let sandbox = Sandbox::new();
    sandbox.write("coin.toml", FAILS.replace('0', "{ min = 0, max = 1 }"));
    let ran = sandbox
        .hsa_stress(["coin.toml", "--repeat=10", "--out=out"])
        .exits(1);
    let failures = results(&sandbox, "out")["summary"]["verdicts"]["failed"]
        .as_u64()
        .unwrap();
    assert!((1..10).contains(&failures));
    let rate = format!("failed {failures} of 10 runs ({failures}0%)");
    assert_holds(&sandbox.read("out/junit.xml"), &[&rate]);
    assert_eq!(ran.says(&rate).stdout.matches("finding:").count(), 1);
}

#[test]
fn repeats_that_never_ran_are_counted_in_every_output_and_not_stored() {
    let sandbox = mixed_set();
    let summary = sandbox.write("summary.md", "");
    let options = ["--repeat=1000000", "--fail-fast", "--jobs=1", "--out=out"];
    let ran = (sandbox.hsa_stress(["set"]).args(options))
        .env("GITHUB_ACTIONS", "true")
        .env("GITHUB_STEP_SUMMARY", summary)
        .exits(1);
    ran.says("1 failed, 2 not run");
    let merged = sandbox
        .hsa_stress(["report", "out", "--out=merged"])
        .exits(1);
    let files = ["out/junit.xml", "out/report.html", "summary.md"].map(|file| sandbox.read(file));
    for text in files.iter().chain([&ran.stdout, &merged.stdout]) {
        assert_holds(text, &["2999999 of 3000000 trials were not run"]);
    }
    for results in ["out", "merged"].map(|folder| results(&sandbox, folder)) {
        let verdicts = json!({ "failed": 1, "not-run": 2_999_999 });
        assert_eq!(results["summary"]["verdicts"], verdicts);
        assert_eq!(results["runs"][0]["outcomes"].as_array().unwrap().len(), 3);
    }
}

#[test]
fn a_baseline_excuses_only_its_own_findings() {
    let sandbox = mixed_set();
    sandbox.hsa_stress(["set", "--out=old"]).exits(1);
    let again = ["set", "--baseline=old", "--out=old"];
    sandbox.hsa_stress(again).exits(0).says("in the baseline");
    sandbox.write("set/passes.toml", FAILS);
    sandbox
        .hsa_stress(again)
        .exits(1)
        .says("1 failed, 1 known failure");
    sandbox
        .hsa_stress(["set", "--baseline=set"])
        .exits(2)
        .says("set holds no results");
}

#[test]
fn report_merges_shards_and_notices_a_missing_one() {
    let sandbox = mixed_set();
    // `fails` is in shard 2.
    for (shard, code) in [(1, 0), (2, 1), (3, 0)] {
        let options = [format!("--shard={shard}/3"), format!("--out={shard}")];
        sandbox.hsa_stress(["set"]).args(options).exits(code);
    }
    let partial = sandbox
        .hsa_stress(["report", "1", "3", "--out=partial"])
        .exits(125);
    partial.says("missing 1 shard").says(": 2/3");
    assert_holds(
        &sandbox.read("partial/junit.xml"),
        &["errors=\"1\"", "missing 1 shard"],
    );

    let whole = sandbox
        .hsa_stress(["report", "partial", "2", "1", "--out=whole"])
        .exits(1);
    whole
        .says("1 failed, 1 passed, 1 skipped")
        .never_says("Problem");
    assert_eq!(
        results(&sandbox, "whole")["runs"].as_array().unwrap().len(),
        3
    );
    assert_eq!(sandbox.read("whole/failures/fails/scenario.toml"), FAILS);
}

#[test]
fn github_gets_an_annotation_on_the_line_and_a_summary() {
    let sandbox = Sandbox::new();
    sandbox.write("tests/50%, a::b\n::warning::`x`.toml", FAILS);
    let summary = sandbox.write("summary.md", "an earlier step\n");
    let ran = (sandbox.hsa_stress(["."]).current_dir(sandbox.path("tests")))
        .env("GITHUB_ACTIONS", "true")
        .env("GITHUB_WORKSPACE", sandbox.root())
        .env("GITHUB_STEP_SUMMARY", summary)
        .exits(1);
    let commands: Vec<_> = ran
        .stdout
        .lines()
        .filter(|line| line.trim_start().starts_with("::"))
        .collect();
    assert_eq!(commands.len(), 2, "{ran}");
    let unchecked = "::warning title=Not checked::50%25, a::b\\n::warning::`x`: status: line 2";
    assert_holds(commands[1], &[unchecked]);
    let place = "::error file=tests/50%25%2C a%3A%3Ab%0A%3A%3Awarning%3A%3A`x`.toml,line=2,";
    assert_holds(commands[0], &[place, "emulated:radeon", "INVALID_ARGUMENT"]);
    let parts = [
        "an earlier step\n## hsa-stress: New findings",
        "seen in: 1 scenario: 50%, a::b\\n::warning::`x`\n```",
        ": `` 50%, a::b\\n::warning::`x` ``",
        "emulated:radeon",
    ];
    assert_holds(&sandbox.read("summary.md"), &parts);
}

#[test]
fn results_of_format_version_1_open_however_they_were_saved() {
    let sandbox = Sandbox::new();
    let stored = fs::read_to_string(repository("tests/fixtures/results-v1/results.json")).unwrap();
    sandbox.write("as-written/results.json", &stored);
    sandbox.write(
        "resaved/results.json",
        format!("\u{feff}{}", stored.replace('\n', "\r\n")),
    );
    for folder in ["as-written", "resaved"] {
        let ran = sandbox.hsa_stress(["report", folder, "--out=out"]).exits(1);
        ran.says("1 failed, 1 known failure, 1 passed, 1 skipped")
            .says("ROCr 6.1.0");
    }

    // Its finding is still the one that it was written for.
    let old = Results::load(&sandbox.path("as-written")).unwrap();
    let failed = old
        .outcomes()
        .find(|it| it.new_findings().next().is_some())
        .unwrap();
    let file = format!("{}.toml", failed.name);
    sandbox.write(&file, &old.runs[0].sources[&failed.file]);
    sandbox.hsa_stress(["run", &file]).exits(1);
    sandbox
        .hsa_stress(["run", &file, "--baseline=as-written"])
        .exits(0);

    let newer = stored.replacen("\"version\": 1", "\"version\": 2", 1);
    for (text, message) in [
        (&newer[..], "is in format version 2"),
        (&stored[..stored.len() / 2], "is damaged"),
        ("{ \"tests\": [] }", "is not hsa-stress results"),
    ] {
        sandbox.write("bad/results.json", text);
        sandbox
            .hsa_stress(["report", "bad", "--out=out"])
            .exits(2)
            .says(message);
    }
    assert_eq!(
        results(&sandbox, "out")["summary"]["conclusion"],
        "findings"
    );
}
