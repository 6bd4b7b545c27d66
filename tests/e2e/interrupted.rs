//! Runs that end badly: a signal, a closed pipe, a full disk.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::results::{FAILS, PASSES, mixed_set, results};
use crate::support::{EXECUTABLE, Ran, Run, Sandbox, hsa_stress};

const ENDLESS: &str = "steps = [{ op = 'repeat', for = '2m', steps = [
  { op = 'alloc', name = 'a', size = 1 }, { op = 'free', name = 'a' },
] }]";

#[track_caller]
pub fn wait_for<T>(what: &str, mut ready: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = ready() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A process's state and its parent, unless it has gone.
pub fn state_and_parent(pid: u32) -> Option<(char, u32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

/// The child of `parent` that has loaded the runtime.
fn worker_of(parent: u32) -> Option<u32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let mut pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.find(|&pid| {
        let maps = || fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
        state_and_parent(pid).is_some_and(|(_, of)| of == parent)
            && maps().contains("libhsa-runtime")
    })
}

#[test]
fn a_signal_leaves_no_worker_and_the_finished_results_open() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let sandbox = Sandbox::new();
        for (name, text) in [
            ("1-fails", FAILS),
            ("2-endless", ENDLESS),
            ("3-waits", PASSES),
        ] {
            sandbox.write(&format!("set/{name}.toml"), text);
        }
        let mut run = sandbox.hsa_stress(["set", "--jobs=1", "--out=out"]);
        let mut child = run
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        wait_for("the second scenario", || {
            let journal = fs::read_to_string(sandbox.path("out/journal.jsonl")).ok()?;
            journal.contains("\"started\":\"2-endless\"").then_some(())
        });
        let worker = wait_for("its worker", || worker_of(child.id()));

        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(signal.as_raw()));
        wait_for("the worker to end", || {
            state_and_parent(worker)
                .is_none_or(|(state, _)| state == 'Z')
                .then_some(())
        });

        assert_eq!(
            sandbox.path("out/report.html").exists(),
            signal != Signal::KILL
        );
        (sandbox.hsa_stress(["report", "out", "--out=out"]).exits(1))
            .says("1 failed, 2 not run")
            .says("the run was interrupted during 2-endless");
        assert_eq!(results(&sandbox, "out")["runs"][0]["interrupted"], true);
        assert_eq!(sandbox.read("out/failures/1-fails/scenario.toml"), FAILS);
    }
}

#[test]
fn a_closed_pipe_ends_a_run_quietly_and_loses_no_result() {
    let sandbox = Sandbox::new();
    // Each pass has a line to print, and there are too many to have all run before the pipe closes.
    let sizes = Vec::from_iter(1..=1000);
    let steps = PASSES.replace("2 MiB", "$size");
    sandbox.write("many.toml", format!("{steps}\n[matrix]\nsize = {sizes:?}"));
    let mut run = sandbox.hsa_stress(["many.toml", "--out=out", "--verbose"]);
    let mut child = run
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let heading = BufReader::new(child.stdout.take().unwrap()).lines().next();
    assert!(heading.unwrap().unwrap().starts_with("Testing"));

    let ran = Ran::from(child.wait_with_output().unwrap());
    assert_eq!((ran.code, ran.stderr.as_str()), (Some(2), ""));
    let summary = &results(&sandbox, "out")["summary"];
    assert!(summary["verdicts"]["passed"].as_u64() >= Some(1));
    assert_eq!(summary["conclusion"], "could-not-test");
}

#[test]
fn a_full_disk_is_an_error_that_spoils_no_earlier_file() {
    let sandbox = mixed_set();
    let full = File::options().write(true).open("/dev/full").unwrap();
    let ran = sandbox.hsa_stress(["set"]).stdout(full).exits(2);
    ran.says("cannot write to standard output: No space left on device");

    sandbox.hsa_stress(["set", "--out=out"]).exits(1);
    let before = sandbox.read("out/results.json");
    // A limit on the size of files fails a write midway, as a full disk does.
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        "trap '' XFSZ; ulimit -f 1; \"$0\" report out --out out",
        EXECUTABLE,
    ]);
    let ran = limited.current_dir(sandbox.root()).exits(2);
    ran.says("cannot write out/results.json: File too large");
    assert_eq!(sandbox.read("out/results.json"), before);
}

#[test]
fn any_command_ends_quietly_on_a_closed_pipe_and_loudly_on_a_full_disk() {
    for command in ["list", "info", "schema", "--help", "--version"] {
        // Shut down, not closed, since a child that another test forks may hold a copy.
        let (closed, _reader) = UnixStream::pair().unwrap();
        closed.shutdown(Shutdown::Write).unwrap();
        let ran = hsa_stress([command]).stdout(OwnedFd::from(closed)).exits(2);
        assert_eq!(ran.stderr, "", "{command}");
        let full = File::create("/dev/full").unwrap();
        let ran = hsa_stress([command]).stdout(full).exits(2);
        ran.says("cannot write to standard output: No space left");
    }
}

#[test]
fn a_driver_log_that_cannot_be_written_is_an_error_and_no_finding() {
    let sandbox = mixed_set();
    let program = "#include <hsa/hsa.h>\nint main(void) { return hsa_init(); }";
    sandbox.compile_c("app", program, None);
    for words in [
        &["run", "set/passes.toml"][..],
        &["info"],
        &["emulate", "./app"],
    ] {
        let mut command = sandbox.hsa_stress(["--driver-log=/dev/full"]);
        let ran = command.args(words).exits(2);
        ran.says("cannot write /dev/full: No space left")
            .never_says("finding")
            .never_says("Nothing new");
    }
}
