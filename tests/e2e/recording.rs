//! `record`: an unmodified program becomes a scenario, which runs without it.

mod sharing;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::emulator::hip::{Hip, MEMORY};
use crate::support::{Run, Sandbox, has_left_archive, releases};

const PROGRAM: &str = include_str!("recording/program.c");

const BLOCKS: &str = r#"
  { op = "alloc", name = "block.1", size = 100, agent = "cpu", via = "region", memory = "fine" },
  { op = "free", name = "block.1" },
  { op = "alloc", name = "block.2", size = "4 KiB", agent = "cpu", memory = "fine" },
  { op = "allow-access", name = "block.2", agents = "gpu" },
  { op = "alloc", name = "block.3", size = "3 MiB", agent = "gpu", memory = "coarse" },
  { op = "alloc", name = "block.4", size = 0, agent = "gpu", memory = "coarse", expect = "INVALID_ARGUMENT" },
  { op = "alloc", name = "pages.1", size = "8 KiB", via = "system" },
  { op = "lock", name = "pages.1", agents = "gpu" },
  { op = "unlock", name = "pages.1" },
  { op = "free", name = "pages.1" },
  { op = "alloc", name = "pages.2", size = "4 KiB", via = "system" },
  { op = "lock", name = "pages.2", memory = "fine" },
  { op = "unlock", name = "pages.2" },
  { op = "free", name = "pages.2" },
  { op = "free", name = "block.3" },
  { op = "free", name = "block.2" },
"#;

const VMEM: &str = r#"
  { op = "alloc", name = "block.1", size = "4 KiB", agent = "gpu", memory = "coarse", flags = "pcie" },
  { op = "reserve", name = "range.1", size = "8 MiB", align = "2 MiB" },
  { op = "create", name = "handle.1", size = "2 MiB", agent = "gpu", memory = "coarse" },
  { op = "create", name = "handle.2", size = "2 MiB", agent = "gpu", memory = "coarse", type = "pinned" },
  { op = "map", name = "mapping.1", handle = "handle.1", at = "range.1" },
  { op = "map", name = "mapping.2", handle = "handle.2", at = "range.1", offset = "2 MiB" },
  { op = "set-access", name = "mapping.1", access = { gpu = "rw" } },
  { op = "set-access", name = "mapping.2", access = { gpu = "rw" } },
  { op = "retain", name = "handle.3", from = "mapping.1" },
  { op = "release", name = "handle.3" },
  { op = "unreserve", name = "range.1", expect = "RESOURCE_FREE" },
  { op = "unmap", name = "mapping.1" },
  { op = "unmap", name = "mapping.2" },
  { op = "release", name = "handle.1" },
  { op = "release", name = "handle.2" },
  { op = "unreserve", name = "range.1" },
  { op = "reserve", name = "range.2", size = "2 MiB" },
"#;

fn with_program() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.compile_c("app", PROGRAM, None);
    sandbox
}

/// `hsa-stress WORDS`, where no word holds a space.
fn command(sandbox: &Sandbox, words: &str) -> Command {
    sandbox.hsa_stress(words.split(' '))
}

/// The lines of a scenario's steps.
fn steps(scenario: &str) -> &str {
    let (_, steps) = scenario.split_once("steps = [").unwrap();
    steps.strip_suffix("]\n").unwrap()
}

#[test]
fn calls_are_kept_with_their_pools_and_statuses_and_replay() {
    let sandbox = with_program();
    let recorded = command(&sandbox, "record -o app.toml -- ./app blocks").exits(0);
    recorded.says("1 free of null").says("recorded 16 steps");
    assert_eq!(steps(&sandbox.read("app.toml")), BLOCKS);

    command(&sandbox, "record -o long.jsonl -- ./app blocks").exits(0);
    assert_eq!(
        steps(&command(&sandbox, "import long.jsonl").exits(0).stdout),
        BLOCKS
    );

    std::fs::remove_file(sandbox.path("app")).unwrap();
    command(&sandbox, "run app.toml long.jsonl")
        .exits(0)
        .says("2 scenarios")
        .never_says("skipped");
    let left = sandbox.root().read_dir().unwrap().count();
    assert_eq!(left, 3, "only app.c and the two outputs remain");
}

#[test]
#[ignore = "needs every release"]
fn each_release_is_recorded_alike() {
    let sandbox = Sandbox::new();
    sandbox.compile_c("app", PROGRAM, Some(releases()[0]));
    for release in releases() {
        command(
            &sandbox,
            &format!("record --runtime {release} -o app.toml -- ./app blocks"),
        )
        .exits(0);
        assert_eq!(steps(&sandbox.read("app.toml")), BLOCKS, "on {release}");
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn vmem_calls_and_flags_are_kept_and_replay() {
    let sandbox = Sandbox::new();
    sandbox.compile_c("app", &format!("#define VMEM\n{PROGRAM}"), Some("6.3.3"));
    command(
        &sandbox,
        "record --runtime 6.3.3 -o app.jsonl -- ./app vmem",
    )
    .exits(0);
    assert_eq!(
        steps(&command(&sandbox, "import app.jsonl").exits(0).stdout),
        VMEM
    );
    command(&sandbox, "run --runtime 6.3.3 app.jsonl").exits(0);
}

#[test]
#[ignore = "needs conda-forge's HIP, and every release"]
fn a_hip_program_replays_on_other_releases() {
    let hip = Hip::compile(MEMORY, "6.3.3");
    hip.command("record -o hip.toml", "allocation").exits(0);
    let sandbox = hip.sandbox;
    let scenario = sandbox.read("hip.toml");
    for keys in [
        r#"size = "64 MiB", agent = "gpu", memory = "coarse""#,
        r#"size = "1 MiB", agent = "cpu""#,
    ] {
        assert!(scenario.contains(keys), "{keys} in\n{scenario}");
    }
    for release in releases() {
        command(&sandbox, &format!("run hip.toml --runtime {release}")).exits(0);
    }
}

#[test]
fn calls_that_no_step_replays_are_named_even_if_there_are_no_others() {
    let sandbox = Sandbox::new();
    let program = "#include <hsa/hsa.h>
        int main(void) {
            static char page[4096];
            return hsa_init() || hsa_memory_register(page, 0) != HSA_STATUS_ERROR_INVALID_ARGUMENT
                || hsa_memory_register(page, sizeof page);
        }";
    sandbox.compile_c("app", program, None);
    command(&sandbox, "record -o app.toml -- ./app")
        .exits(125)
        .says("2 calls of hsa_memory_register, for registering memory: left out")
        .says("exit status: 0");
}

#[test]
fn threads_that_trade_addresses_lose_no_call_and_replay_as_threads() {
    let sandbox = with_program();
    let recorded = command(&sandbox, "record -o app.toml -- ./app threads").exits(0);
    recorded.never_says("left out").never_says("was added");
    let scenario = sandbox.read("app.toml");
    assert_eq!(
        scenario.matches(r#"op = "parallel", threads = 4"#).count(),
        1
    );
    for thread in 0..4 {
        let key = format!("thread = {thread} }}");
        assert_eq!(scenario.matches(&key).count(), 200);
    }
    command(&sandbox, "run app.toml")
        .exits(0)
        .never_says("skipped");
}

#[test]
fn a_crash_keeps_every_call_and_the_one_in_flight() {
    let sandbox = with_program();
    command(&sandbox, "record -o app.toml -- ./app blocks crash")
        .exits(1)
        .says("SIGKILL");
    let scenario = sandbox.read("app.toml");
    let last = steps(&scenario)
        .strip_prefix(BLOCKS)
        .unwrap()
        .lines()
        .last();
    assert_eq!(
        last,
        Some(r#"  { op = "free", name = "block.5" }, # never returned"#)
    );
}

#[test]
fn ending_the_recorder_ends_the_program_and_keeps_its_calls() {
    let sandbox = with_program();
    let mut record = command(&sandbox, "record -o app.toml -- ./app blocks wait");
    let mut child = record
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let said = BufReader::new(child.stdout.take().unwrap()).lines().next();
    assert_eq!(said.unwrap().unwrap(), "waiting");
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert_eq!(steps(&sandbox.read("app.toml")), BLOCKS);
}

#[test]
fn restarts_and_child_processes_are_followed() {
    let sandbox = with_program();
    sandbox.script(
        "job",
        "./app blocks restart blocks && cd / && \"$OLDPWD/app\" blocks",
    );
    let recorded = command(&sandbox, "record -o job.toml -- ./job").exits(0);
    recorded
        .says("2 processes replayed as a `process` step")
        .says("recorded 49 steps");
    assert_eq!(sandbox.read("job.toml").matches("reinit").count(), 1);
}

#[test]
fn nothing_to_record_leaves_an_earlier_file_alone() {
    let sandbox = Sandbox::new();
    sandbox.write("app.toml", "earlier");
    command(&sandbox, "record -o app.toml -- true")
        .exits(125)
        .says("made no HSA memory call");
    command(&sandbox, "record -o app.toml -- ./absent")
        .exits(2)
        .says("cannot run ./absent");
    command(&sandbox, "record -o absent/app.toml -- touch ran")
        .exits(2)
        .says("cannot write absent/app.toml");
    assert_eq!(sandbox.read("app.toml"), "earlier");
    assert_eq!(sandbox.root().read_dir().unwrap().count(), 1);
}

#[test]
fn a_recording_that_lost_calls_is_an_error_and_replaces_nothing() {
    let sandbox = with_program();
    // The second process finds the disk full, or the file gone.
    for (output, place, cause) in [
        ("app.jsonl", "/dev/full", "No space left"),
        ("app.toml", "absent", "No such file"),
    ] {
        let job = format!("./app blocks && HSA_STRESS_RECORDING={place} ./app blocks 2>&-");
        sandbox.script("job", &job);
        sandbox.write(output, "earlier");
        command(&sandbox, &format!("record -o {output} -- ./job"))
            .exits(2)
            .says(&format!("cannot write {place}: {cause}"));
        assert_eq!(sandbox.read(output), "earlier");
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn memory_that_returns_late_on_another_thread_is_still_found() {
    if has_left_archive("7.2.4") {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.compile_c("app", &format!("#define VMEM\n{PROGRAM}"), Some("7.2.4"));
    command(
        &sandbox,
        "record --runtime 7.2.4 -o app.toml -- ./app blocks vmem-on-thread",
    )
    .exits(0);
    assert!(
        sandbox
            .read("app.toml")
            .contains(r#"name = "mapping.1", thread = 0"#)
    );
    let mut replay = command(&sandbox, "run --runtime 7.2.4 app.toml");
    replay.exits(0).says("unmap-keeps-memory");
}
