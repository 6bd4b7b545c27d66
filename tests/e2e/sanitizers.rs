//! A runtime that was built with a sanitizer needs only `--runtime`, and each report is a finding.

use std::process::Command;

use hsa_stress_protocol::results::{Cause, Finding, Frame, Verdict};

use crate::native::{TRIGGER, finding, is_in};
use crate::planted::Planted;
use crate::support::{EXECUTABLE, Run, has_left_archive, pinned_runtime};

const ADDRESS: &[&str] = &["-g", "-fsanitize=address"];
const THREAD: &[&str] = &["-g", "-fsanitize=thread"];

const OVERFLOW: &str = "sanitizer/hsa_amd_memory_pool_allocate/host/heap-buffer-overflow";
const RACE: &str = "sanitizer/hsa_amd_memory_pool_allocate/host/data-race";

/// Steps whose allocation, on line 2, sets off a fault on several threads at once.
const ON_THREADS: &str = "steps = [{ op = 'parallel', threads = 4, steps = [
    { op = 'alloc', name = 'a', agent = 'cpu', size = '2049 KiB', count = 4 },
] }]";

/// The faults that are tested under a sanitizer.
pub const FAULTS: [&str; 6] = [
    "heap-overflow",
    "data-race",
    "races-own-thread",
    "signed-overflow",
    "huge-malloc",
    "exits",
];

#[track_caller]
fn evidence(finding: &Finding) -> (&str, &[Frame]) {
    match &finding.cause {
        Some(Cause::Sanitizer { report, frames }) => (report, frames),
        other => panic!("{}: {other:?}", finding.signature),
    }
}

#[track_caller]
fn finds_overflow(planted: &Planted, run: &mut Command) {
    let finding = finding(planted, run, TRIGGER);
    assert_eq!(finding.signature.to_string(), OVERFLOW);
    assert_eq!(finding.line, 3);
    let (report, frames) = evidence(&finding);
    assert!(report.contains("WRITE of size 1"), "{report}");
    assert!(report.contains("allocated by thread"), "{report}");
    assert!(is_in(&frames[0], "overflow_heap"), "{frames:#?}");
    let call = frames.last().unwrap();
    assert!(is_in(call, "hsa_amd_memory_pool_allocate"), "{frames:#?}");
}

#[track_caller]
fn finds_race(planted: &Planted, run: &mut Command) {
    let finding = finding(planted, run, ON_THREADS);
    assert_eq!(finding.signature.to_string(), RACE);
    assert_eq!((finding.line, finding.thread.is_some()), (2, true));
    let (report, frames) = evidence(&finding);
    assert!(report.starts_with("WARNING: ThreadSanitizer"), "{report}");
    assert!(report.lines().last().unwrap().starts_with("SUMMARY"));
    assert!(is_in(&frames[0], "count_request"), "{frames:#?}");
}

#[test]
fn address_sanitizer_finds_what_a_plain_build_survives() {
    let plain = Planted::around(None);
    plain.sandbox.write("case.toml", TRIGGER);
    let mut run = plain.hsa_stress("run", "heap-overflow");
    run.arg("case.toml").exits(0);
    run.arg("--require-checks=sanitizer")
        .exits(125)
        .says("built without one");

    let planted = Planted::built(None, ADDRESS);
    finds_overflow(&planted, &mut planted.hsa_stress("run", "heap-overflow"));
    let mut run = planted.hsa_stress("run", "use-after-free");
    let signature = finding(&planted, &mut run, TRIGGER).signature;
    assert!(signature.to_string().ends_with("/host/use-after-free"));
}

#[test]
fn each_of_thread_sanitizers_reports_is_a_finding_and_the_trial_goes_on() {
    let planted = Planted::built(None, THREAD);
    finds_race(&planted, &mut planted.hsa_stress("run", "data-race"));

    let mut run = planted.hsa_stress("run", "data-race,races-own-thread");
    let outcome = planted.sandbox.outcomes(run.arg("case.toml")).remove(0);
    assert!(!outcome.steps.is_empty());
    let place = |finding: &Finding| (finding.signature.to_string(), finding.line);
    assert!(
        outcome
            .new_findings()
            .all(|it| place(it) == (RACE.into(), 2))
    );
    for variable in ["'requests", "'flag"] {
        let is_about = |finding| evidence(finding).0.contains(variable);
        assert!(outcome.new_findings().any(is_about), "{outcome:#?}");
    }
}

#[test]
fn a_known_failure_can_name_a_report_and_its_control_run_has_no_race() {
    let planted = Planted::built(None, THREAD);
    planted.sandbox.write("case.toml", ON_THREADS);
    let known = format!(
        "[[failure]]\nid = 'counter'\nsignature = '{RACE}'\nversions = '>=5'\nonly = 'threads'\n\
         reason = 'It takes no lock.'"
    );
    planted.sandbox.write("known.toml", known);
    for (fault, is_excused) in [("data-race", true), ("races-own-thread", false)] {
        let mut run = planted.hsa_stress("run", fault);
        run.args(["case.toml", "--known-failures=known.toml"]);
        let outcome = planted.sandbox.outcomes(&mut run).remove(0);
        let mut findings = outcome.findings.iter();
        let race = findings.find(|it| it.signature.to_string() == RACE);
        assert_eq!(race.unwrap().excuse.is_some(), is_excused, "{outcome:#?}");
    }
}

#[test]
fn other_checks_still_work_and_say_what_they_leave_out() {
    for flags in [ADDRESS, THREAD] {
        let planted = Planted::built(None, flags);
        let mut run = planted.hsa_stress("run", "");
        run.args([
            "smoke",
            "threads/lock-and-copy",
            "--require-checks=sanitizer",
        ])
        .exits(0)
        .says("address space and mappings are not counted");
        let mut run = planted.hsa_stress("run", "lock-leaks-heap");
        let outcome = planted.sandbox.outcomes(run.arg("threads/lock-and-copy"));
        let is_heap = |it: &Finding| it.signature.mismatch.to_string() == "heap";
        assert!(outcome[0].new_findings().any(is_heap));

        let crash = finding(&planted, &mut planted.hsa_stress("run", "crash"), TRIGGER);
        assert!(crash.signature.to_string().ends_with("/signal-11"));
        assert!(matches!(crash.cause, Some(Cause::Backtrace(_))));

        let limited = format!("limits = {{ address-space = '64 GiB' }}\n{TRIGGER}");
        planted.sandbox.write("case.toml", limited);
        let mut run = planted.hsa_stress("run", "");
        let outcome = planted.sandbox.outcomes(run.arg("case.toml")).remove(0);
        assert_eq!(outcome.verdict, Verdict::Skipped);
        assert!(outcome.reason.unwrap().contains("Sanitizer cannot run"));
    }
}

#[test]
fn a_warning_that_is_no_report_leaves_descriptors_counted() {
    let planted = Planted::built(None, ADDRESS);
    let scenario = format!("limits = {{ nofile = 128 }}\n{TRIGGER}");
    planted.sandbox.write("case.toml", scenario);
    let mut run = planted.hsa_stress("run", "huge-malloc,takes-descriptors");
    let outcome = planted.sandbox.outcomes(run.arg("case.toml")).remove(0);
    assert!(
        outcome.output.contains("failed to allocate"),
        "{outcome:#?}"
    );
    let is_leak = |it: &Finding| it.signature.mismatch.to_string() == "descriptors";
    assert!(outcome.new_findings().any(is_leak), "{outcome:#?}");
}

#[test]
fn a_race_hides_no_exit_and_a_halt_at_a_race_is_no_crash() {
    let planted = Planted::built(None, THREAD);
    planted.sandbox.write("case.toml", TRIGGER);
    let exit = "crash/hsa_amd_memory_pool_allocate/host/exited";
    for (options, expected) in [("", &[RACE, exit][..]), ("halt_on_error=1", &[RACE])] {
        let mut run = planted.hsa_stress("run", "races-own-thread,exits");
        run.env("TSAN_OPTIONS", options).arg("case.toml");
        let outcome = planted.sandbox.outcomes(&mut run).remove(0);
        let found = Vec::from_iter(outcome.new_findings().map(|it| it.signature.to_string()));
        assert_eq!(found, expected, "{outcome:#?}");
    }
}

#[test]
fn undefined_behaviour_is_a_finding_whether_or_not_it_halts() {
    let planted = Planted::built(None, &["-g", "-fsanitize=address,undefined"]);
    for options in ["", "halt_on_error=1:color=always"] {
        let mut run = planted.hsa_stress("run", "signed-overflow");
        let finding = finding(&planted, run.env("UBSAN_OPTIONS", options), TRIGGER);
        let signature = "sanitizer/hsa_amd_memory_pool_allocate/host/other-report";
        assert_eq!(finding.signature.to_string(), signature);
        assert!(finding.actual.ends_with("reported signed integer overflow"));
        let (report, frames) = evidence(&finding);
        assert!(report.contains("native.c:"), "{report}");
        assert!(is_in(&frames[0], "overflow_int"), "{frames:#?}");
    }
}

#[test]
fn the_users_options_count_and_cannot_hide_a_report() {
    let planted = Planted::built(None, ADDRESS);
    let mut run = planted.hsa_stress("run", "heap-overflow");
    let options = "log_path=asan:exitcode=0:abort_on_error=1:color=always:print_summary=0";
    finds_overflow(&planted, run.env("ASAN_OPTIONS", options));
    let mut files = planted.sandbox.root().read_dir().unwrap().flatten();
    assert!(files.any(|it| it.file_name().to_string_lossy().starts_with("asan.")));

    let planted = Planted::built(None, THREAD);
    planted.sandbox.write("case.toml", ON_THREADS);
    planted.sandbox.write("ignored", "race:count_request\n");
    let mut run = planted.hsa_stress("run", "data-race");
    run.env("TSAN_OPTIONS", "suppressions=ignored");
    run.arg("case.toml").exits(0);
}

#[test]
fn every_command_takes_a_sanitized_runtime() {
    let planted = Planted::built(None, ADDRESS);
    let command = |name| planted.hsa_stress(name, "heap-overflow");
    command("info").exits(0).says("AddressSanitizer");

    let mut emulate = command("emulate");
    emulate.args([EXECUTABLE, "run", "--device=hardware", "--lock-dir=."]);
    finds_overflow(&planted, emulate.arg("--runtime").arg(&planted.library));

    let small = command("shrink").arg("case.toml").exits(0).stdout;
    assert_eq!(small.matches("op =").count(), 1, "{small}");
    planted.sandbox.write("small.toml", small);
    command("run").arg("small.toml").exits(1).says(OVERFLOW);

    let mut bisect = planted.sandbox.hsa_stress(["bisect", "small.toml"]);
    bisect.arg(pinned_runtime()).arg(&planted.library);
    let ran = bisect.env("HSA_STRESS_PLANTED", "heap-overflow").run();
    ran.says(OVERFLOW);

    let mut fuzz = planted.hsa_stress("fuzz", "");
    fuzz.args(["--seed=1", "--cases=4"]).exits(0);
}

#[test]
fn a_sanitizer_that_cannot_start_is_explained() {
    let planted = Planted::built(None, ADDRESS);
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -v 16000000; exec \"$@\"", "sh", EXECUTABLE]);
    limited.args(["run", "smoke", "--device=emulated", "--runtime"]);
    (limited.arg(&planted.library).exits(125)).says("`ulimit -v`");

    // This leaves the sanitizer's functions for a program to bring.
    let unlinked = Planted::built(None, &["-fsanitize=address", "-static-libasan"]);
    (unlinked.hsa_stress("run", "").exits(125)).says("remedy: link with the shared one");
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn both_sanitizers_work_on_a_newer_c_library() {
    if has_left_archive("7.2.4") {
        return;
    }
    let planted = Planted::built(Some("7.2.4"), ADDRESS);
    finds_overflow(&planted, &mut planted.hsa_stress("run", "heap-overflow"));
    let planted = Planted::built(Some("7.2.4"), THREAD);
    finds_race(&planted, &mut planted.hsa_stress("run", "data-race"));
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn the_suite_is_green_under_both_sanitizers() {
    for flags in [ADDRESS, THREAD] {
        let planted = Planted::built(Some("6.3.3"), flags);
        planted.hsa_stress("run", "").exits(0);
    }
}
