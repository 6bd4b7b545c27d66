//! Whatever was waived, cut short or never fired is said to be not checked, in every output.

use hsa_stress_scenario::{Call, Check};

use super::FAILED_GRANT;
use crate::checks::outcome;
use crate::running::cargo_test;
use crate::support::{Run, Sandbox, has_left_archive};

const NEVER_FIRES: &str = "steps = [{ op = 'inject', call = 'create-queue', persistent = true },
    { op = 'alloc', name = 'a', size = '4 KiB' }, { op = 'alloc', name = 'b', size = '4 KiB' },
    { op = 'copy', from = 'a', to = 'b' }, { op = 'recover' }]";

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn what_follows_an_excused_crash_is_not_checked() {
    let sandbox = Sandbox::new();
    let last = "{ op = 'alloc', name = 'x', size = 4096, expect = 'INVALID_ARGUMENT' }";
    sandbox.write("case.toml", format!("steps = [{FAILED_GRANT}, {last}]"));
    let run = |args: &[&str]| {
        let mut command = sandbox.hsa_stress(["run", "case.toml", "--runtime=6.3.3"]);
        command.args(args);
        command
    };
    let required = "--require-checks=leak,status";
    run(&[])
        .exits(0)
        .says("1 known failure, ")
        .says("Not checked");
    run(&[required]).exits(125).says("ended the trial early");
    run(&["--known-failures=none", "--out=before"]).exits(1);
    let baseline = ["--known-failures=none", "--baseline=before", required];
    run(&baseline).exits(125).says("ended the trial early");

    let foreseen = format!("tags = ['may-end-early']\nsteps = [{FAILED_GRANT}, {last}]");
    sandbox.write("case.toml", foreseen);
    run(&[required]).exits(0).says("ended the trial early");
}

#[test]
fn a_fault_that_never_fires_is_not_checked() {
    let unchecked =
        |text: &str, args: &[&str]| outcome(text, args).not_checked.remove(&Check::Status);
    assert!(unchecked(NEVER_FIRES, &[]).unwrap().contains("never fired"));
    let narrowed = format!("checks = ['leak']\n{NEVER_FIRES}");
    assert!(unchecked(&narrowed, &[]).is_some());
    let fires = NEVER_FIRES.replace("'create-queue', persistent = true", "'alloc-memory-of-gpu'");
    assert_eq!(
        unchecked(
            &fires
                .replace("4 KiB", "4 MiB")
                .replace("to = 'b'", "to = 'b', size = 64"),
            &[]
        ),
        None
    );
    let plain = "steps = [{ op = 'alloc', name = 'a', size = 1 }]";
    assert!(unchecked(plain, &["--inject=create-queue:999"]).is_some());
}

#[test]
fn bisect_says_what_was_not_checked_where_only_a_common_finding_showed() {
    let sandbox = Sandbox::new();
    let steps = "steps = [{ op = 'alloc', name = 'a', agent = 'cpu', size = '4 KiB' },
        { op = 'fill', name = 'a', value = 0x11223344 }]";
    sandbox.write("case.toml", steps);
    let never_fires = "--inject=create-queue:999";
    let mut run = sandbox.hsa_stress(["run", "case.toml", "--out=out", never_fires]);
    run.exits(0);
    let mut bisect = sandbox.hsa_stress(["bisect", "case.toml", "out"]);
    bisect.exits(1).says("not checked: status");
}

#[test]
fn every_command_says_what_was_not_checked() {
    let sandbox = Sandbox::new();
    sandbox.write("case.toml", NEVER_FIRES);
    let mut run = sandbox.hsa_stress(["run", "case.toml", "--out=out"]);
    run.env("GITHUB_ACTIONS", "true")
        .exits(0)
        .says("::warning title=Not checked::case: status");
    assert!(
        sandbox
            .read("out/junit.xml")
            .contains("not checked: status")
    );
    assert!(sandbox.read("out/report.html").contains("never fired"));
    sandbox
        .hsa_stress(["compare", "out", "out"])
        .exits(0)
        .says("1 not checked in full");
    sandbox
        .hsa_stress(["bisect", "case.toml", "out", "out"])
        .exits(0)
        .says("not checked: status");

    let noisy = "[gpu]\nchip = 'gfx1030'\nvram = '16 GiB'\n[untidy]\nper-process-counter = false\nneighbour = '2 GiB'";
    sandbox.write("noisy.txt", noisy);
    let mut fuzz = sandbox.hsa_stress([
        "fuzz",
        "--device=emulated:noisy.txt",
        "--seed=2",
        "--cases=4",
        "--jobs=1",
    ]);
    fuzz.exits(0).says("not checked: leak");
}

#[test]
#[ignore = "needs ROCr 6.1.0"]
fn free_memory_that_the_runtime_cannot_report_is_not_checked() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "old.toml",
        "[driver]\nkfd-interface = '1.6'\n[gpu]\nchip = 'gfx1030'\nvram = '16 GiB'",
    );
    let stack = ["--runtime=6.1.0", "--device=emulated:old.toml"];
    let mut run = sandbox.hsa_stress(["run", "exhaustion/free-memory"]);
    run.args(stack)
        .exits(0)
        .says("Not checked")
        .says("MEMORY_AVAIL");
    let mut info = sandbox.hsa_stress(["info"]);
    info.args(stack)
        .exits(0)
        .says("does not report free memory");
}

#[test]
#[ignore = "needs Cargo to build another test"]
fn cargo_test_says_what_it_did_not_check_and_can_require_it() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "scenarios/case.toml",
        format!("checks = ['status']\n{NEVER_FIRES}"),
    );
    let with = |variable: &str, value| cargo_test(&sandbox, &[]).env(variable, value).run();
    let (required, gpus) = ("HSA_STRESS_REQUIRE_CHECKS", "HSA_STRESS_EXPECT_GPUS");
    with(required, "")
        .says("not checked: status")
        .says("1 passed; 0 failed");
    with(required, "status").says("0 passed; 1 failed");
    with(required, "leak")
        .says("leaves it out")
        .says("1 failed");
    with(gpus, "1").says("1 passed; 0 failed");
    with(gpus, "2").says("expected 2 GPUs").says("1 failed");
    let skipped = "requires = ['two-gpus']\nchecks = ['leak']\nsteps = [{ op = 'query' }]";
    sandbox.write("scenarios/skipped.toml", skipped);
    with(required, "leak").says("leaves it out");
}

#[test]
fn a_fork_is_not_asked_for_a_block_that_is_a_buffer_of_the_drivers() {
    let text = "env = { HSA_USERPTR_FOR_PAGED_MEM = 0 }
        steps = [{ op = 'alloc', name = 'a', size = '4 KiB', agent = 'cpu' },
        { op = 'process', start = 'fork', steps = [{ op = 'verify', name = 'a' }] }]";
    let outcome = outcome(text, &[]);
    assert!(outcome.findings.is_empty(), "{outcome:?}");
    assert!(outcome.not_checked[&Check::Access].contains("no fork copies"));
}

#[test]
fn threads_do_not_ask_past_an_end_if_the_shell_turns_guard_pages_off() {
    let sandbox = Sandbox::new();
    let alloc = "{ op = 'alloc', name = 'a', size = '4 KiB', agent = 'cpu' }";
    let steps = format!("steps = [{{ op = 'parallel', threads = 2, steps = [{alloc}] }}]");
    sandbox.write("case.toml", steps);
    let run = || sandbox.hsa_stress(["run", "case.toml", "--require-checks=query"]);
    run().exits(0);
    let mut unguarded = run();
    unguarded.env("HSA_SVM_GUARD_PAGES", "0");
    unguarded.exits(125).says("no guard page");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn each_question_that_threads_leave_out_is_named_and_waives_no_check() {
    let steps = "{ op = 'alloc', name = 'a', size = '16 MiB' }, { op = 'alloc', name = 'b', size = '16 MiB' },
        { op = 'copy', from = 'a', to = 'b', offset = 100001, size = 100 },
        { op = 'reserve', name = 'r', size = '4 MiB' }, { op = 'create', name = 'h', size = '2 MiB' },
        { op = 'query', name = 'r' }, { op = 'map', name = 'm', handle = 'h', at = 'r' }, { op = 'query', name = 'm' },
        { op = 'export', name = 'fd', from = 'a' }, { op = 'close', name = 'fd' }";
    let run = |steps: &str| outcome(&format!("steps = [{steps}]"), &["--runtime=6.3.3"]);
    assert_eq!(run(steps).notes, [""; 0]);
    let threaded = run(&format!(
        "{{ op = 'parallel', threads = 2, steps = [{steps}] }}"
    ));
    for what in [
        "the ends of a part that is copied or locked",
        "a handle's properties",
        "holes in a reservation",
        "the first byte past a mapping",
        "a closed descriptor",
    ] {
        let note = format!("not checked while other threads run: {what}");
        assert!(threaded.notes.contains(&note), "{what}\n{threaded:#?}");
    }
    assert_eq!(threaded.not_checked.get(&Check::Query), None);
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn every_command_names_what_threads_leave_out() {
    let sandbox = Sandbox::new();
    let steps = "steps = [{ op = 'parallel', threads = 2, steps = [{ op = 'alloc', name = 'a', size = '4 MiB' },
        { op = 'export', name = 'fd', from = 'a' }, { op = 'close', name = 'fd' }] }]";
    sandbox.write("case.toml", steps);
    let note = "not checked while other threads run: a closed descriptor";
    for (command, text) in [
        ("run case.toml --out=out", note),
        ("run case.toml", "::warning title=Not checked::case: not"),
        ("bisect case.toml out", note),
        ("compare out out", "1 not checked in full"),
        ("fuzz --seed=6 --cases=1", "other threads run"),
    ] {
        let mut command = sandbox.hsa_stress(command.split(' '));
        command.envs([("HSA_STRESS_RUNTIME", "6.3.3"), ("GITHUB_ACTIONS", "true")]);
        command.exits(0).says(text);
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_closed_descriptor_is_not_checked_beside_the_thread_for_ipc() {
    let steps = "steps = [{ op = 'alloc', name = 'a', size = '4 MiB' }, { op = 'ipc-create', name = 'handle', from = 'a' },
        { op = 'export', name = 'fd', from = 'a' }, { op = 'close', name = 'fd' }]";
    for (legacy, has_thread) in [(0, true), (1, false)] {
        let text = format!("env = {{ HSA_ENABLE_IPC_MODE_LEGACY = {legacy} }}\n{steps}");
        let outcome = outcome(&text, &["--runtime=6.3.3", "--device=emulated:mi300x-8"]);
        let why = outcome.not_checked.get(&Check::Query);
        let says_so = why.is_some_and(|why| why.contains("a closed descriptor"));
        assert!(
            outcome.verdict.is_result() && says_so == has_thread,
            "{outcome:#?}"
        );
    }
}

/// Unregistered reservations have no guard pages, so the next may be another thread's.
#[test]
#[ignore = "needs ROCr 7.2.4"]
fn threads_map_nothing_past_their_reservations() {
    let steps = "steps = [{ op = 'parallel', threads = 4, steps = [{ op = 'repeat', times = 500, steps = [
        { op = 'create', name = 'h', size = '8 KiB' }, { op = 'reserve', name = 'r', size = '8 KiB', flags = 'no-register' },
        { op = 'map', name = 'past', handle = 'h', at = 'r', offset = '8 KiB', expect = 'INVALID_ARGUMENT' },
        { op = 'map', name = 'across', handle = 'h', at = 'r', offset = '4 KiB', expect = 'INVALID_ARGUMENT' },
        { op = 'map', name = 'm', handle = 'h', at = 'r' }, { op = 'unmap', name = 'm' },
        { op = 'release', name = 'h' }, { op = 'unreserve', name = 'r' }] }] }]";
    if !has_left_archive("7.2.4") {
        let outcome = outcome(
            &format!("checks = ['status']\n{steps}"),
            &["--runtime=7.2.4"],
        );
        assert_eq!(outcome.reason, None);
        assert!(outcome.not_checked[&Check::Status].contains("may be in another"));
        let mut calls = outcome.findings.iter().map(|it| it.signature.call);
        assert!(calls.all(|it| it != Some(Call::Map)), "{outcome:?}");
    }
}
