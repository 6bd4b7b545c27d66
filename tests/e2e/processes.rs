//! A trial of several processes, one of which is killed, says so and leaves nothing behind.
//!
//! The test runs itself again under `emulate`, so that all of its trials share one device and it can
//! read that device's counters. It also adopts orphans there, so it sees every process that is left.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use hsa_stress_model::signature::Mismatch;
use hsa_stress_report::Results;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, getpid, pidfd_open, pidfd_send_signal,
    set_child_subreaper, wait,
};

use crate::interrupted::{state_and_parent, wait_for};
use crate::support::{EXECUTABLE, Run, Sandbox};

/// The step that starts the processes of each generation is on the line in [`LINES`].
const SCENARIO: &str = "checks = ['content']
env = { HSA_ENABLE_IPC_MODE_LEGACY = 1 }
steps = [
  { op = 'alloc', name = 'blocks', size = '4 MiB', count = 2 },
  { op = 'ipc-create', name = 'handle', from = 'blocks[0]' },
  { op = 'export', name = 'fd', from = 'blocks[1]' },
  { op = 'parallel', processes = 2, steps = [
    { op = 'alloc', name = 'own', size = ['8 KiB', '4 MiB'] },
    { op = 'ipc-attach', name = 'attached', from = 'handle' },
    { op = 'process', steps = [
      { op = 'import', name = 'imported', from = 'fd' },
      { op = 'alloc', name = 'host', agent = 'cpu', size = '1 MiB' },
      { op = 'alloc', name = 'pages', via = 'system', size = '256 KiB' },
      { op = 'process', start = 'fork', steps = [
        { op = 'repeat', for = '20ms', steps = [{ op = 'write', name = 'pages' }] },
      ] },
    ] },
  ] },
]";

/// With the legacy ioctls the driver keeps the IPC handles, so it has those to give back too.
const PROFILE: &str = "version = 1
driver = { kfd-interface = '1.17', legacy-ipc = true }
gpu = { chip = 'gfx1030', vram = '1 GiB' }";

/// The line by which a finding names a process, for each generation from the worker's on.
const LINES: [Option<u32>; 4] = [None, Some(7), Some(10), Some(14)];

const POLL: Duration = Duration::from_millis(4);

/// Set in the second run of the test.
const INSIDE: &str = "HSA_STRESS_TEST_IS_EMULATED";

/// The children that any thread of a process has started.
fn children(parent: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter();
    let lists = (threads.flatten().flatten())
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    let words = String::from_iter(lists);
    words.split_whitespace().flat_map(str::parse).collect()
}

/// The processes that are so many generations below `root`.
fn descendants(root: u32, generation: usize) -> Vec<u32> {
    (0..generation).fold(vec![root], |parents, _| {
        parents.into_iter().flat_map(children).collect()
    })
}

/// Kills a descendant of `root`, and returns whether it was still running. It is stopped first, as
/// only then is that certain.
fn kill(root: u32, generation: usize, pid: u32) -> bool {
    let open = |pid| pidfd_open(pid, PidfdFlags::empty()).ok();
    // Once the descriptor is open it names one process, so this check rules out a reused id.
    let process = Pid::from_raw(pid as i32).and_then(open);
    let Some(process) = process.filter(|_| descendants(root, generation).contains(&pid)) else {
        return false;
    };
    let _ = pidfd_send_signal(&process, Signal::STOP);
    let has_stopped = wait_for("a process to stop", || match state_and_parent(pid) {
        Some(('T', _)) => Some(true),
        None | Some(('Z' | 'X', _)) => Some(false),
        Some(_) => None,
    });
    pidfd_send_signal(&process, Signal::KILL).is_ok() && has_stopped
}

/// The device's figures for VRAM and GTT in use, and the processes that its driver knows.
fn charges() -> ([String; 2], BTreeSet<PathBuf>) {
    let used = |kind| format!("/sys/class/drm/renderD128/device/mem_info_{kind}_used");
    let figures = ["vram", "gtt"].map(|kind| fs::read_to_string(used(kind)).unwrap());
    (figures, files(Path::new("/sys/class/kfd/kfd/proc")))
}

fn files(folder: &Path) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(folder).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// Starts the scenario, and returns its supervisor once that has begun the trial.
fn start(sandbox: &Sandbox) -> Child {
    let _ = fs::remove_dir_all(sandbox.path("out"));
    let supervisor = Command::new(EXECUTABLE)
        .args(["run", "s.toml", "--device=hardware", "--lock-dir=locks"])
        .args(["--known-failures=none", "--timeout=60s", "--out=out"])
        .arg("--runtime")
        .arg(env::var_os("HSA_RUNTIME_LIBRARY").unwrap())
        .env("TMPDIR", sandbox.path("tmp"))
        .current_dir(sandbox.root())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    wait_for("the trial to start", || {
        let journal = fs::read_to_string(sandbox.path("out/journal.jsonl")).ok()?;
        journal.contains("\"started\":\"s\"").then_some(())
    });
    supervisor.unwrap()
}

/// Runs the scenario undisturbed, and returns for how long each generation had a process. The
/// supervisor's is the first.
fn lifetimes(sandbox: &Sandbox) -> Vec<Duration> {
    let (idle, mut was_charged) = (charges(), false);
    let (mut supervisor, mut seen) = (start(sandbox), BTreeMap::new());
    while supervisor.try_wait().unwrap().is_none() {
        for generation in 0..=LINES.len() {
            if !descendants(supervisor.id(), generation).is_empty() {
                let now = Instant::now();
                seen.entry(generation).or_insert((now, now)).1 = now;
            }
        }
        was_charged = was_charged || charges() != idle;
        thread::sleep(POLL);
    }
    assert!(supervisor.wait().unwrap().success() && was_charged);
    assert_eq!(seen.len(), 1 + LINES.len());
    seen.values().map(|&(first, last)| last - first).collect()
}

/// Kills one process of a generation, `delay` after the first has started. Returns whether there
/// still was one.
fn kill_one(supervisor: &mut Child, generation: usize, mut delay: Duration, choice: usize) -> bool {
    while supervisor.try_wait().unwrap().is_none() {
        let all = descendants(supervisor.id(), generation);
        match all.get(choice % all.len().max(1)) {
            Some(_) if !delay.is_zero() => thread::sleep(std::mem::take(&mut delay)),
            Some(&pid) if kill(supervisor.id(), generation, pid) => return true,
            _ => thread::sleep(POLL),
        }
    }
    false
}

#[track_caller]
fn assert_names_the_killed_process(sandbox: &Sandbox, line: Option<u32>) {
    let results = Results::load(&sandbox.path("out")).unwrap();
    let outcome = results.outcomes().next().unwrap();
    let findings = outcome.new_findings();
    let found = findings.map(|it| (it.signature.mismatch, it.process.map(|it| it.line)));
    let expected = (Mismatch::Signal(Signal::KILL.as_raw()), line);
    assert_eq!(Vec::from_iter(found), [expected], "{:#?}", outcome.findings);
}

fn kill_at_random(kills: usize) {
    set_child_subreaper(Some(getpid())).unwrap();
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", SCENARIO);
    fs::create_dir(sandbox.path("tmp")).unwrap();
    let (idle, shared_memory) = (charges(), files(Path::new("/dev/shm")));
    let lifetimes = [(); 3].map(|()| lifetimes(&sandbox));

    let (mut rng, mut counts) = (ChaCha8Rng::seed_from_u64(kills as u64), BTreeMap::new());
    while counts.values().sum::<usize>() < kills {
        let generation = rng.random_range(0..=LINES.len());
        // Most processes would not live as long as that of a slow run.
        let lifetime = lifetimes.iter().map(|it| it[generation]).min().unwrap();
        let (delay, choice) = (lifetime.mul_f64(rng.random()), rng.random_range(0..2));
        let mut supervisor = start(&sandbox);
        let has_killed = kill_one(&mut supervisor, generation, delay, choice);
        let status = supervisor.wait().unwrap();
        eprintln!("generation {generation} after {delay:.0?}: {status}");
        match (has_killed, generation) {
            (false, _) => assert!(status.success()),
            (true, 0) => {
                assert_eq!(status.signal(), Some(Signal::KILL.as_raw()));
                wait_for("the orphans to die", || wait(WaitOptions::NOHANG).err());
            }
            (true, _) => assert_names_the_killed_process(&sandbox, LINES[generation - 1]),
        }
        assert_eq!(children(std::process::id()), [0; 0], "processes are left");
        assert_eq!(charges(), idle);
        assert_eq!(files(&sandbox.path("tmp")), BTreeSet::new());
        assert!(files(Path::new("/dev/shm")).is_subset(&shared_memory));
        *counts.entry(generation).or_default() += usize::from(has_killed);
    }
    println!("kills by generation: {counts:?}");
}

/// `HSA_STRESS_KILLS=1000` kills that many processes. The number is also the seed.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn killing_any_process_of_a_trial_leaves_no_process_file_or_charge() {
    if env::var_os(INSIDE).is_some() {
        return kill_at_random(env::var("HSA_STRESS_KILLS").map_or(30, |it| it.parse().unwrap()));
    }
    let sandbox = Sandbox::new();
    sandbox.write("legacy.toml", PROFILE);
    let ran = sandbox
        .hsa_stress([
            "emulate",
            "--runtime=6.3.3",
            "--device=emulated:./legacy.toml",
            "--",
        ])
        .arg(env::current_exe().unwrap())
        .args(["--exact", "--include-ignored", "--nocapture"])
        .arg(thread::current().name().unwrap())
        .env(INSIDE, "1")
        .exits(0);
    print!("{}", ran.says("1 passed").stdout);
}
