//! Red means a bug in the stack: not the user's limits, a pause or an author's mistake.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use hsa_stress_protocol::results::Verdict;
use hsa_stress_scenario::Check;
use rustix::process::{Pid, Signal, kill_process, setpriority_process};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::checks::outcome;
use crate::support::{Run, Sandbox, has_left_archive, hsa_stress, warn};

/// The same command, under `ulimit LIMIT`.
fn limited(limit: &str, command: &Command) -> Command {
    let mut shell = Command::new("bash");
    shell.args(["-c", &format!("ulimit {limit}; exec \"$@\""), "-"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    shell
}

#[test]
fn a_users_limit_on_memory_is_a_skip() {
    let run = hsa_stress([
        "run",
        "smoke",
        "alloc/around-4-gib",
        "exhaustion/free-memory",
    ]);
    limited("-v 4000000", &run).exits(0).says("`ulimit -v`");
    limited("-d 4000000", &run).exits(0).says("`ulimit -d`");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_users_limit_on_descriptors_is_a_skip() {
    let sandbox = Sandbox::new();
    let steps = "steps = [{ op = 'create', name = 'h', size = '2 MiB', count = 100 }, { op = 'export', name = 'fd', from = 'h' }]";
    let mut run = hsa_stress(["run", "--runtime=6.3.3"]);
    run.arg(sandbox.write("case.toml", steps));
    limited("-n 64", &run)
        .exits(125)
        .says("Skipped\n")
        .says("`ulimit -n`");
}

#[test]
fn a_users_limit_on_cpu_time_is_a_skip() {
    let sandbox = Sandbox::new();
    let steps = "steps = [{ op = 'repeat', for = '60s', steps = [{ op = 'query' }] }]";
    let mut run = hsa_stress(["run"]);
    run.arg(sandbox.write("case.toml", steps));
    limited("-t 2", &run)
        .exits(125)
        .says("Skipped\n")
        .says("`ulimit -t`");
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_runtime_that_cannot_start_under_a_users_limit_was_not_tested() {
    if !has_left_archive("7.2.4") {
        let run = hsa_stress(["run", "smoke", "--runtime=7.2.4"]);
        limited("-v 1500000", &run).exits(125).says("`ulimit -v`");
    }
}

/// A retain costs the runtime nothing, while the worker notes each.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_worker_that_is_refused_memory_of_its_own_is_no_crash_of_the_runtimes() {
    let steps = "limits = { address-space = '3 GiB' }
        checks = ['status']
        steps = [{ op = 'reserve', name = 'r', size = '2 MiB' }, { op = 'create', name = 'h', size = '2 MiB' },
        { op = 'map', name = 'm', handle = 'h', at = 'r' },
        { op = 'reserve', name = 'rest', size = '16 MiB', count = 200, expect = 'any' },
        { op = 'repeat', times = 100000000, steps = [{ op = 'retain', name = 'again', from = 'm' }] }]";
    let outcome = outcome(steps, &["--runtime=6.3.3"]);
    assert_eq!(outcome.verdict, Verdict::CouldNotTest, "{outcome:?}");
    assert!(outcome.reason.unwrap().contains("for its own use"));
}

#[test]
fn asking_for_more_than_the_gpu_has_is_no_early_refusal() {
    let steps = "steps = [{ op = 'alloc', name = 'half', size = '50%' },
        { op = 'alloc', name = 'a', size = '1 GiB', until = 'refused', at-least = '75%' }]";
    let outcome = outcome(steps, &[]);
    assert_eq!(outcome.new_findings().count(), 0, "{outcome:?}");
    assert!(outcome.not_checked[&Check::Status].contains("was free"));
}

#[test]
fn a_limit_that_leaves_no_room_for_a_worker_means_that_nothing_was_tested() {
    let run = hsa_stress(["run", "smoke"]);
    limited("-f 1000000", &run)
        .exits(125)
        .says("ulimit -f")
        .never_says("unhealthy");
}

#[test]
#[ignore = "needs ROCr 5.2.3"]
fn a_limit_on_processes_means_that_nothing_was_tested() {
    let sandbox = Sandbox::new();
    let run =
        || sandbox.hsa_stress_as_ordinary_user(&["run", "smoke/allocation", "--runtime=5.2.3"]);
    run().exits(0);
    std::fs::rename(sandbox.path("hsa-stress"), sandbox.path("real")).unwrap();
    for limit in 1..=6 {
        sandbox.script(
            "hsa-stress",
            &format!("exec prlimit --nproc={limit} ./real \"$@\""),
        );
        run().exits(125).never_says("panicked");
    }
}

fn threads(process: Pid) -> impl Iterator<Item = Pid> {
    let tasks = std::fs::read_dir(format!("/proc/{process}/task"));
    let ids = tasks.into_iter().flatten().flatten();
    ids.filter_map(|task| Pid::from_raw(task.file_name().to_str()?.parse().ok()?))
}

/// The processes that any thread of a process has started.
fn children(process: &Child) -> Vec<Pid> {
    let process = Pid::from_child(process);
    let list = |thread| std::fs::read_to_string(format!("/proc/{process}/task/{thread}/children"));
    let lists = threads(process).flat_map(list);
    let all = Vec::from_iter(lists).concat();
    all.split_whitespace()
        .flat_map(|pid| Pid::from_raw(pid.parse().unwrap()))
        .collect()
}

#[test]
fn a_pause_is_no_time_out_and_no_slow_call() {
    let steps = "steps = [{ op = 'repeat', for = '2s', steps = [
        { op = 'alloc', name = 'x', size = '4 MiB' }, { op = 'free', name = 'x' }] }]";
    let sandbox = Sandbox::new();
    sandbox.write("case.toml", format!("checks = ['latency']\n{steps}"));
    let pause = |stops_supervisor: bool, stops_worker: bool| {
        let mut run = sandbox.hsa_stress(["run", "case.toml", "--timeout=4s"]);
        let mut child = run.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        lines.next();
        while children(&child).is_empty() {
            sleep(Duration::from_millis(10));
        }
        sleep(Duration::from_millis(500));
        let mut stopped = children(&child);
        stopped.retain(|_| stops_worker);
        stopped.extend(stops_supervisor.then(|| Pid::from_child(&child)));
        for (signal, time) in [(Signal::STOP, 5), (Signal::CONT, 0)] {
            stopped
                .iter()
                .for_each(|&pid| kill_process(pid, signal).unwrap());
            sleep(Duration::from_secs(time));
        }
        let output = Vec::from_iter(lines.map_while(Result::ok));
        assert!(child.wait().unwrap().success(), "{output:#?}");
    };
    std::thread::scope(|scope| {
        for (supervisor, worker) in [(true, false), (false, true), (true, true)] {
            scope.spawn(move || pause(supervisor, worker));
        }
    });
}

/// ROCr holds a lock while it spins for a fill, and the other threads sleep on that.
#[test]
fn a_wait_for_a_starved_thread_is_no_slow_call() {
    let steps = "steps = [{ op = 'parallel', threads = 4, steps = [{ op = 'alloc', name = 'b', size = '16 KiB' },
        { op = 'repeat', for = '3s', max-latency = '1s', steps = [{ op = 'fill', name = 'b', value = 0 }] }] }]";
    let sandbox = Sandbox::new();
    sandbox.write("case.toml", format!("checks = ['latency']\n{steps}"));
    let mut run = sandbox.hsa_stress(["run", "case.toml", "--verbose"]);
    let child = run.stdout(Stdio::piped()).spawn().unwrap();
    let mut one_cpu = CpuSet::new();
    one_cpu.set(sched_getcpu());
    let worker_threads = || Vec::from_iter(children(&child).into_iter().flat_map(threads));
    // The scenario's four have begun once nine threads last: a worker also rehearses some, briefly.
    let (started, mut before) = (Instant::now(), Vec::new());
    while started.elapsed() < Duration::from_secs(60) {
        let now = worker_threads();
        if now.len() >= 9 && now == before {
            break;
        }
        before = now;
        sleep(Duration::from_millis(100));
    }
    for thread in before {
        // It may have ended.
        let _ = sched_setaffinity(Some(thread), &one_cpu);
        let _ = setpriority_process(Some(thread), 19);
    }
    let has_ended = AtomicBool::new(false);
    let ended = std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                sched_setaffinity(None, &one_cpu).unwrap();
                while !has_ended.load(Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        let ended = child.wait_with_output();
        has_ended.store(true, Relaxed);
        ended.unwrap()
    });
    let output = String::from_utf8_lossy(&ended.stdout);
    assert!(ended.status.success(), "{output}");
    if !output.contains("waited long for a CPU") {
        warn("NOT CHECKED: a wait for a starved thread, since none was starved");
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_call_that_must_be_refused_is_the_authors_mistake() {
    let mapped = "{ op = 'reserve', name = 'r', size = '4 MiB' }, { op = 'create', name = 'h', size = '2 MiB' },
        { op = 'map', name = 'v', handle = 'h', at = 'r' }";
    #[rustfmt::skip]
    let mistakes = [
        ("op = 'unreserve', name = 'r'", "still mapped"),
        ("op = 'unmap', name = 'v' }, { op = 'unreserve', name = 'r', size = '2 MiB'", "not the reservation's"),
        ("op = 'unmap', name = 'v', size = '1 MiB'", "whole mappings"),
        ("op = 'map', name = 'w', handle = 'h', at = 'r'", "mapped there already"),
        ("op = 'map', name = 'w', handle = 'h', at = 'r', offset = '3 MiB'", "past the reservation"),
        ("op = 'map', name = 'w', handle = 'h', at = 'r', offset = '2 MiB', size = 100", "whole pages"),
        ("op = 'create', name = 'g', size = 100", "whole granules"),
        ("op = 'reserve', name = 's', size = 100", "whole pages"),
        ("op = 'reserve', name = 's', size = '2 MiB', align = '3 MiB'", "power of two"),
        ("op = 'unmap', name = 'v' }, { op = 'map', name = 'w', handle = 'h', at = 'r', size = '4 MiB'", "longer than its handle"),
        ("op = 'reserve', name = 's', size = '100 TiB', count = 2", "address space"),
        ("op = 'create', name = 'g', size = '2 MiB', agent = 'cpu'", "only of a GPU's memory"),
        ("op = 'alloc', name = 'a', size = 1, memory = 'group'", "cannot be allocated from"),
        ("op = 'alloc', name = 'a', size = 64, agent = 'cpu' }, { op = 'export', name = 'fd', from = 'a'", "can be exported"),
        ("op = 'alloc', name = 'a', size = 64, agent = 'cpu' }, { op = 'fill', name = 'a', value = 1, size = '1 MiB'", "past the block"),
    ];
    for (step, why) in mistakes {
        let outcome = outcome(
            &format!("steps = [{mapped}, {{ {step} }}]"),
            &["--runtime=6.3.3"],
        );
        assert_eq!(outcome.verdict, Verdict::Invalid, "{outcome:?}");
        assert!(outcome.reason.unwrap().contains(why), "{step}");
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn more_threads_than_the_c_library_would_cache_leave_no_trace() {
    if has_left_archive("7.2.4") {
        return;
    }
    let text = "steps = [{ op = 'repeat', times = 4, steps = [
        { op = 'parallel', threads = 200, steps = [{ op = 'init' }, { op = 'shut-down' }] }] }]";
    let outcome = outcome(text, &["--runtime=7.2.4"]);
    assert_eq!(outcome.verdict, Verdict::Passed, "{outcome:?}");
    assert!(
        outcome.memory.iter().all(|it| it.observed == 0),
        "{:?}",
        outcome.memory
    );
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn the_thread_that_a_first_prefetch_starts_is_no_cost() {
    let text = "steps = [{ op = 'alloc', name = 'p', size = '8 KiB', via = 'system' },
        { op = 'svm-set', name = 'p', agents = 'gpu' }, { op = 'prefetch', name = 'p' }, { op = 'reinit' }]";
    let outcome = outcome(text, &["--runtime=6.3.3"]);
    assert_eq!(outcome.verdict, Verdict::KnownFailure, "{outcome:?}");
}

#[test]
fn threads_that_allocate_leave_no_arena_behind() {
    let text = "steps = [{ op = 'parallel', threads = 32, steps = [
        { op = 'alloc', name = 'b', size = 1000, agent = 'cpu', count = 8 }] }]";
    let outcome = outcome(text, &[]);
    assert!(
        outcome.new_findings().next().is_none() && outcome.not_checked.is_empty(),
        "{outcome:?}"
    );
    let most_bytes = outcome
        .memory
        .iter()
        .map(|it| it.observed - it.allowed)
        .max();
    assert!(most_bytes.unwrap() < 4 << 20, "{:?}", outcome.memory);
}
