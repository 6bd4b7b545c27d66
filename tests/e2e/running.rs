//! `run`, and scenarios as the tests of `cargo test`.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use crate::support::{Run, Sandbox, hsa_stress, releases, repository};

const PASSES: &str = "steps = [{ op = 'alloc', name = 'a', size = 1 }]\n";
const FAILS: &str = "steps = [{ op = 'alloc', name = 'a', size = 0 }]\n";
const NEEDS_TWO_GPUS: &str = "steps = [{ op = 'alloc', name = 'a', size = 1, agent = 'gpu:1' }]\n";

#[test]
fn a_wrong_total_is_a_finding_at_its_line_and_replays() {
    let text = fs::read_to_string(repository("scenarios/smoke/allocation.toml")).unwrap();
    let line = 1 + text
        .lines()
        .position(|line| line.contains("1024 = 6"))
        .unwrap();
    let sandbox = Sandbox::new();
    sandbox.write("right.toml", &text);
    sandbox.write("it's wrong.toml", text.replace("1024 = 6", "1024 = 7"));

    sandbox
        .hsa_stress(["right.toml"])
        .exits(0)
        .says("ROCm")
        .says("emulated:radeon");
    let ran = sandbox.hsa_stress(["it's wrong.toml"]).exits(1);
    let place = format!("it's wrong.toml:{line}");
    ran.says(&place);

    let (_, rest) = ran.stdout.split_once("hsa-stress run").unwrap();
    let replay = format!("\"$0\" run{}", rest.lines().next().unwrap());
    let mut shell = Command::new("sh");
    shell.args(["-c", &replay, crate::support::EXECUTABLE]);
    shell.current_dir(sandbox.root()).exits(1).says(&place);
}

#[test]
fn a_run_of_nothing_but_skips_cannot_test() {
    let sandbox = Sandbox::new();
    sandbox.write("peer.toml", NEEDS_TWO_GPUS);
    sandbox
        .hsa_stress(["peer.toml"])
        .exits(125)
        .says("2 GPUs")
        .says("no scenario ran");
    sandbox
        .hsa_stress(["peer.toml", "smoke/allocation"])
        .exits(0);
}

#[test]
fn injected_faults_and_the_driver_log_reach_the_workers() {
    let sandbox = Sandbox::new();
    sandbox.write("one.toml", PASSES);
    sandbox
        .hsa_stress(["one.toml", "--driver-log=log"])
        .exits(0);
    assert!(sandbox.read("log").contains("alloc-memory-of-gpu"));
    sandbox
        .hsa_stress(["one.toml", "--inject=acquire-vm:1+"])
        .exits(125)
        .says("hsa_init");
}

#[test]
fn a_required_check_that_cannot_be_made_is_an_error() {
    let sandbox = Sandbox::new();
    // Long enough for the neighbour to show itself.
    let steps = "{ op = 'alloc', name = 'a', size = '8 MiB' }, { op = 'free', name = 'a' }, { op = 'settle' }";
    sandbox.write(
        "one.toml",
        format!("steps = [{{ op = 'repeat', for = '1s', steps = [{steps}] }}]"),
    );
    let run =
        |device| sandbox.hsa_stress(["one.toml", "--require-checks=leak", "--device", device]);
    run("emulated").exits(0);
    run("emulated:busy")
        .exits(125)
        .says("the `leak` check is required");
}

#[test]
fn a_timeout_replaces_the_scenarios_own() {
    let sandbox = Sandbox::new();
    let steps = "{ op = 'alloc', name = 'a', size = 1 }, { op = 'free', name = 'a' }";
    sandbox.write(
        "long.toml",
        format!("steps = [{{ op = 'repeat', times = 1_000_000_000, steps = [{steps}] }}]"),
    );
    sandbox
        .hsa_stress(["long.toml", "--timeout=300ms"])
        .exits(1)
        .says("timeout");
}

#[test]
#[ignore = "needs a conda client and Debian 12"]
fn the_smoke_scenarios_run_on_every_release() {
    for release in releases() {
        let run = |name| hsa_stress(["run", name, "--runtime", release]);
        run("smoke/allocation").exits(0).says(release);
        run("smoke/vmem-handle").exits(if release == "5.2.3" { 125 } else { 0 });
    }
}

/// Runs `tests/scenarios.rs` on the `scenarios` folder of a sandbox, as `cargo test ARGS` would.
pub fn cargo_test(sandbox: &Sandbox, args: &[&str]) -> Command {
    static EXECUTABLE: LazyLock<String> = LazyLock::new(test_executable);
    let mut command = Command::new(&*EXECUTABLE);
    command.args(args).current_dir(sandbox.root());
    command
        .env("HSA_STRESS_DEVICE", "emulated")
        .env("HSA_STRESS_RUNTIME", crate::support::pinned_runtime())
        .env_remove("NEXTEST")
        .env_remove("NEXTEST_RUN_ID");
    command
}

fn test_executable() -> String {
    let build = [
        "test",
        "--no-run",
        "--test=scenarios",
        "--message-format=json",
    ];
    let ran = Command::new(env!("CARGO")).args(build).exits(0);
    let mut messages = ran
        .stdout
        .lines()
        .flat_map(serde_json::from_str::<serde_json::Value>);
    let message = messages.find(|message| message["target"]["name"] == "scenarios");
    message.unwrap()["executable"].as_str().unwrap().to_owned()
}

#[test]
#[ignore = "needs Cargo to build another test"]
fn cargo_test_lists_filters_and_never_passes_a_skip() {
    let sandbox = Sandbox::new();
    let test = |args: &[&str]| cargo_test(&sandbox, args);
    test(&[]).exits(101).says("cannot read scenarios");

    sandbox.write("scenarios/good.toml", PASSES);
    sandbox.write("scenarios/good-not.toml", FAILS);
    sandbox.write("scenarios/invalid.toml", "steps = 1");
    sandbox.write("scenarios/peer.toml", NEEDS_TWO_GPUS);
    test(&[])
        .exits(101)
        .says("1 passed; 2 failed; 1 ignored")
        .says("good-not.toml:1");
    test(&["good"])
        .exits(101)
        .says("1 passed; 1 failed; 0 ignored");
    test(&["good", "--exact"])
        .exits(0)
        .says("1 passed; 0 failed");
    assert_eq!(
        test(&["--list", "--ignored"]).exits(0).stdout,
        "peer: test\n"
    );

    let forced = ["peer", "--ignored"];
    test(&forced).exits(0).says("0 passed; 0 failed; 1 ignored");
    test(&forced).env("NEXTEST", "1").exits(101).says("2 GPUs");
    (test(&["good", "--exact"])
        .env("HSA_STRESS_RUNTIME", "absent")
        .exits(101))
    .says("cannot test");
}
