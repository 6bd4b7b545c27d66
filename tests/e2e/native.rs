//! Faults in the runtime's native code: their backtraces, and the poison in the heap.

use std::process::Command;

use hsa_stress_protocol::results::{Cause, Finding, Frame};

use crate::excuses::FAILED_GRANT;
use crate::planted::Planted;
use crate::support::{Run, Sandbox, releases};

/// Steps whose allocation, on line 3, sets off each fault of `tests/planted/native.c`.
pub const TRIGGER: &str = "steps = [
    { op = 'alloc', name = 'a', agent = 'cpu', size = '4 KiB' },
    { op = 'alloc', name = 'b', agent = 'cpu', size = '2049 KiB' },
]";

/// A fault, its signal, and a function that is on its stack.
const CRASHES: &[(&str, i32, &str)] = &[
    ("stack-overflow", 11, "recurse"),
    ("stack-smashed", 6, "smash_stack"),
    ("null-call", 11, "call_null"),
    ("heap-corrupted", 6, "corrupt_heap"),
    ("thread-aborts", 6, "abort_in_thread"),
    ("use-after-free", 11, "use_after_free"),
];

/// The faults that only this module tests.
pub fn faults() -> impl Iterator<Item = &'static str> {
    let others = ["deaf-hang", "killed", "takes-descriptors", "child-aborts"];
    CRASHES.iter().map(|case| case.0).chain(others)
}

/// The one new finding of a scenario.
#[track_caller]
pub fn finding(planted: &Planted, run: &mut Command, scenario: &str) -> Finding {
    planted.sandbox.write("case.toml", scenario);
    let outcome = planted.sandbox.outcomes(run.arg("case.toml")).remove(0);
    let findings = Vec::from_iter(outcome.new_findings());
    assert_eq!(findings.len(), 1, "{findings:#?}\n{:?}", outcome.reason);
    findings[0].clone()
}

#[track_caller]
fn finding_of(planted: &Planted, fault: &str, scenario: &str) -> Finding {
    finding(planted, &mut planted.hsa_stress("run", fault), scenario)
}

#[track_caller]
fn backtrace(finding: &Finding) -> &[Frame] {
    match &finding.cause {
        Some(Cause::Backtrace(frames)) => frames,
        other => panic!("{}: {other:?}", finding.signature),
    }
}

#[track_caller]
fn why_unknown(finding: &Finding) -> &str {
    match &finding.cause {
        Some(Cause::Unknown(why)) => why,
        other => panic!("{}: {other:?}", finding.signature),
    }
}

/// Whether a frame is in `function`, or in a part that the compiler has split from it.
pub fn is_in(frame: &Frame, function: &str) -> bool {
    let name = frame.function.as_deref().unwrap_or_default();
    name.split('.').next() == Some(function)
}

fn each_crash_has_its_stack(planted: &Planted) {
    for &(fault, signal, function) in CRASHES {
        let finding = finding_of(planted, fault, TRIGGER);
        let signature = format!("crash/hsa_amd_memory_pool_allocate/host/signal-{signal}");
        assert_eq!(finding.signature.to_string(), signature, "{fault}");
        assert_eq!(finding.line, 3, "{fault}");
        let is_foreign = finding.actual.contains("a thread of the runtime's own");
        assert_eq!(is_foreign, fault == "thread-aborts");
        let frames = backtrace(&finding);
        let first_own = frames.iter().find(|frame| frame.library == "planted.so");
        let is_named = first_own.is_some_and(|frame| is_in(frame, function));
        assert!(is_named, "{fault}: {frames:#?}");
        let is_ours = |frame: &Frame| frame.library == "hsa-stress";
        assert!(!frames.iter().any(is_ours), "{fault}: {frames:#?}");
    }
}

#[test]
fn a_crash_keeps_its_signal_and_its_stack_whatever_it_has_broken() {
    each_crash_has_its_stack(&Planted::around(None));
}

/// The checks' copy to the first block is still in flight when the second is allocated.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn only_a_gpu_fault_is_laid_at_a_copy_that_the_thread_has_gone_past() {
    let planted = Planted::around(Some("6.3.3"));
    let unmap_buffer = "{ op = 'alloc', name = 'a', size = '4 KiB' }, { op = 'free', name = 'a' },
        { op = 'free', name = 'a', via = 'interop', expect = 'any' },";
    #[rustfmt::skip]
    let cases = [
        ("deaf-hang", unmap_buffer, "crash/hsa_amd_memory_async_copy/vram-fragment/signal-6"),
        ("thread-aborts", "", "crash/hsa_amd_memory_pool_allocate/vram/signal-6"),
    ];
    for (fault, before, signature) in cases {
        let text = format!(
            "checks = ['content']
            steps = [{before} {{ op = 'alloc', name = 'b', size = ['4 KiB', '2 MiB + 1'], count = 2 }}]"
        );
        let mut run = planted.hsa_stress("run", fault);
        let found = finding(&planted, run.arg("--known-failures=none"), &text);
        assert_eq!(found.signature.to_string(), signature);
    }
}

#[test]
#[ignore = "needs every release"]
fn a_crash_has_its_stack_on_every_release() {
    for release in releases() {
        each_crash_has_its_stack(&Planted::around(Some(release)));
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_real_crash_names_the_runtimes_functions() {
    let sandbox = Sandbox::new();
    sandbox.write("case.toml", format!("steps = [{FAILED_GRANT}]"));
    let mut run = sandbox.hsa_stress(["run", "case.toml", "--runtime=6.3.3"]);
    let outcome = sandbox.outcomes(&mut run).remove(0);
    let frames = backtrace(outcome.findings.last().unwrap());
    let mut names = frames.iter().flat_map(|frame| &frame.function);
    let is_culprit = |name: &String| name.starts_with("rocr::core::Runtime::VMemorySetAccess(");
    assert!(names.any(is_culprit), "{frames:#?}");
}

#[test]
fn only_the_poison_shows_a_use_after_free() {
    let planted = Planted::around(None);
    finding_of(&planted, "use-after-free", TRIGGER);
    let mut run = planted.hsa_stress("run", "use-after-free");
    run.env("GLIBC_TUNABLES", "glibc.malloc.perturb=0");
    run.arg("case.toml").exits(0);
}

#[test]
fn a_frame_has_the_offset_and_the_build_id_that_binutils_know() {
    let planted = Planted::built(None, &["-g", "-Wl,--build-id=0xfeedc0de"]);
    let finding = finding_of(&planted, "crash", TRIGGER);
    let frames = backtrace(&finding);
    assert_eq!(frames[0].library, "planted.so");
    assert_eq!(frames[0].build_id.as_deref(), Some("feedc0de"));
    let call = frames.last().unwrap();
    assert!(is_in(call, "hsa_amd_memory_pool_allocate"), "{frames:#?}");

    let mut addr2line = Command::new("addr2line");
    addr2line.arg("-e").arg(&planted.library);
    let place = addr2line.arg(format!("{:#x}", frames[0].offset)).exits(0);
    let (file, line) = place.stdout.rsplit_once(':').unwrap();
    let line: usize = line.split_whitespace().next().unwrap().parse().unwrap();
    let source = std::fs::read_to_string(file).unwrap();
    let statement = source.lines().nth(line - 1).unwrap();
    assert_eq!(statement.trim(), "*size_class = size;");
}

#[test]
fn a_stripped_library_names_only_its_exported_functions() {
    let finding = finding_of(&Planted::built(None, &["-s"]), "heap-corrupted", TRIGGER);
    let own = (backtrace(&finding).iter()).filter(|frame| frame.library == "planted.so");
    let names = Vec::from_iter(own.map(|frame| frame.function.as_deref()));
    assert_eq!(names, [None, None, Some("hsa_amd_memory_pool_allocate")]);
}

#[test]
fn a_stack_overflows_on_one_of_several_threads() {
    let scenario = format!("steps = [{{ op = 'parallel', threads = 4, {TRIGGER} }}]");
    let finding = finding_of(&Planted::around(None), "stack-overflow", &scenario);
    assert!(finding.thread.is_some());
    assert!(is_in(&backtrace(&finding)[0], "recurse"));
}

#[test]
fn a_crash_has_its_stack_with_no_descriptor_left() {
    let planted = Planted::around(None);
    let scenario = format!("limits = {{ nofile = 128 }}\n{TRIGGER}");
    let finding = finding_of(&planted, "takes-descriptors,null-call", &scenario);
    assert!(is_in(&backtrace(&finding)[1], "call_null"));
}

#[test]
fn a_hang_has_the_stack_of_the_stuck_thread() {
    let scenario = "timeout = '3s'
        steps = [{ op = 'parallel', threads = 2, steps = [
            { op = 'alloc', name = 'a', agent = 'cpu', size = '4 KiB' },
            { op = 'repeat', times = 300, steps = [{ op = 'allow-access', name = 'a', agents = 'gpu' }] },
        ] }]";
    let finding = finding_of(&Planted::around(None), "hang", scenario);
    assert!(finding.signature.to_string().ends_with("/hung"));
    let frames = backtrace(&finding);
    assert!(frames[0].library.starts_with("libc"), "{frames:#?}");
    let call = frames.last().unwrap();
    assert!(is_in(call, "hsa_amd_agents_allow_access"), "{frames:#?}");
}

#[test]
fn where_there_is_no_stack_a_finding_says_why() {
    let planted = Planted::around(None);
    let killed = finding_of(&planted, "killed", TRIGGER);
    assert!(why_unknown(&killed).contains("SIGKILL"));
    let stuck = finding_of(&planted, "deaf-hang", &format!("timeout = '2s'\n{TRIGGER}"));
    let why = why_unknown(&stuck);
    assert!(why.contains("answered no signal: its state was S"), "{why}");
}

#[test]
fn the_death_of_a_forked_child_is_no_crash() {
    let planted = Planted::around(None);
    planted.sandbox.write("case.toml", TRIGGER);
    planted
        .hsa_stress("run", "child-aborts")
        .arg("case.toml")
        .exits(0);
    let crash = finding_of(&planted, "child-aborts,traps", TRIGGER);
    assert!(crash.signature.to_string().ends_with("/signal-5"));
}
