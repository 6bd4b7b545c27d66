use std::fs;

use hsa_stress_protocol::results::{Cause, DriverCall, Frame, Holder, Origin, Outcome, Reference};
use hsa_stress_scenario::Call;

use super::*;
use crate::Results;
use crate::fixtures::{CRASH, LEAK, outcome, run};

const MAPPINGS: &str = "leak/hsa_amd_memory_pool_free/vram/mappings";

fn held(reference: Reference, call: Call, calls: u64) -> Cause {
    let made_by = Origin {
        line: 2,
        call,
        memory: None,
        is_implicit: false,
    };
    Cause::Holders(vec![Holder {
        reference,
        made_by,
        calls,
        amount: 1,
        released_by: Vec::new(),
        is_surplus: false,
    }])
}

fn crashed_at(offset: u64) -> Cause {
    let frame = |library: &str, offset| Frame {
        library: library.into(),
        build_id: Some("abcd".into()),
        offset,
        function: None,
    };
    Cause::Backtrace(vec![
        frame("libc.so.6", 1),
        frame("libhsa-runtime64.so.1", offset),
    ])
}

fn with_causes<const N: usize>(name: &str, findings: [(&str, Cause); N]) -> Outcome {
    let mut outcome = outcome(name, &findings.each_ref().map(|it| it.0));
    for (finding, (_, cause)) in outcome.findings.iter_mut().zip(findings) {
        finding.cause = Some(cause);
    }
    outcome
}

/// The trials of each bug's sightings.
fn grouped(outcomes: impl IntoIterator<Item = Outcome>) -> Vec<String> {
    let trials = |bug: &Bug| String::from_iter(bug.sightings.iter().map(|it| it.trial.as_str()));
    Results::from(run(outcomes))
        .bugs()
        .iter()
        .map(trials)
        .collect()
}

#[test]
fn one_holder_is_one_bug_whatever_the_symptom_and_the_worst_leads() {
    let mapping = || held(Reference::CpuMapping, Call::Map, 1);
    let outcomes = [
        with_causes("a", [(MAPPINGS, mapping())]),
        with_causes("b", [(LEAK, mapping())]),
    ];
    assert_eq!(grouped(outcomes), ["ba"]);
}

#[test]
fn one_symptom_with_two_causes_is_two_bugs() {
    let leak = |name, kind, call| with_causes(name, [(LEAK, held(kind, call, 1))]);
    let outcomes = [
        leak("a", Reference::CpuMapping, Call::Map),
        leak("b", Reference::Dmabuf, Call::Map),
        leak("c", Reference::Dmabuf, Call::SetAccess),
        with_causes("d", [(CRASH, crashed_at(10))]),
        with_causes("e", [(CRASH, crashed_at(20))]),
        with_causes("f", [(CRASH, crashed_at(10))]),
    ];
    assert_eq!(grouped(outcomes), ["df", "e", "a", "b", "c"]);
}

#[test]
fn what_the_same_calls_leave_behind_is_one_bug() {
    let left = |mappings| {
        let handle = held(Reference::KfdHandle, Call::PoolAllocate, 3);
        let mapping = held(Reference::CpuMapping, Call::PoolAllocate, mappings);
        [with_causes("a", [(LEAK, handle), (MAPPINGS, mapping)])]
    };
    assert_eq!(grouped(left(3)), ["aa"]);
    assert_eq!(grouped(left(96)), ["a", "a"]);
}

#[test]
fn a_finding_without_evidence_joins_a_bug_only_if_one_alone_has_its_signature() {
    let leak = |name, call| with_causes(name, [(LEAK, held(Reference::Dmabuf, call, 1))]);
    let unexplained = || with_causes("u", [(LEAK, Cause::Unknown("no time".into()))]);
    assert_eq!(grouped([unexplained(), leak("x", Call::Map)]), ["xu"]);
    let outcomes = [
        unexplained(),
        leak("x", Call::Map),
        leak("y", Call::SetAccess),
    ];
    assert_eq!(grouped(outcomes), ["x", "y", "u"]);
}

#[test]
fn a_refusal_for_want_of_descriptors_goes_with_their_leak() {
    let refused = |error: &str| {
        let call = DriverCall {
            name: "export-dmabuf".into(),
            arguments: String::new(),
            error: Some(error.into()),
        };
        let status = "status/hsa_amd_vmem_map/vmem/returned-OUT_OF_RESOURCES";
        let dmabuf = held(Reference::Dmabuf, Call::Create, 9);
        let findings = [
            (status, Cause::DriverCalls(vec![call])),
            ("leak/-/-/descriptors", dmabuf),
        ];
        [with_causes("a", findings)]
    };
    assert_eq!(grouped(refused("EMFILE")), ["aa"]);
    assert_eq!(grouped(refused("ENOMEM")), ["a", "a"]);
}

#[test]
fn the_records_of_leaked_buffers_are_no_leak_of_their_own() {
    let leaked = |heap_bytes, call| {
        let heap = held(Reference::HeapBlock, call, 2000);
        let buffers = held(Reference::KfdHandle, Call::Create, 250);
        let mut both = with_causes("a", [(LEAK, buffers), ("leak/-/-/heap", heap)]);
        both.findings[1].amount = Some(heap_bytes);
        [both]
    };
    assert_eq!(grouped(leaked(250 * 4096, Call::Create)), ["aa"]);
    assert_eq!(grouped(leaked(250 * 4096 + 1, Call::Create)), ["a", "a"]);
    assert_eq!(grouped(leaked(100, Call::Lock)), ["a", "a"]);
}

#[test]
fn a_leaked_handle_is_one_bug_whether_it_was_created_or_imported() {
    let leak = |name, call| with_causes(name, [(LEAK, held(Reference::KfdHandle, call, 1))]);
    assert_eq!(
        grouped([leak("a", Call::Create), leak("b", Call::ImportHandle)]),
        ["ab"]
    );
}

#[test]
fn two_leaks_of_descriptors_in_one_trial_are_two_bugs() {
    let leak = |call| ("leak/-/-/descriptors", held(Reference::Descriptor, call, 1));
    let mut both = with_causes("a", [leak(Call::Lock), leak(Call::PoolAllocate)]);
    both.findings[1].line += 1;
    assert_eq!(grouped([both]), ["a", "a"]);
}

#[test]
fn both_calls_that_reserve_have_one_symptom() {
    let readable = |call| format!("access/hsa_amd_vmem_address_{call}/-/allowed");
    let outcomes = [("a", "reserve"), ("b", "reserve_align")];
    assert_eq!(
        grouped(outcomes.map(|(name, call)| outcome(name, &[&readable(call)]))),
        ["ab"]
    );
}

#[test]
fn the_repeat_that_found_the_cause_gives_it() {
    let explained = with_causes("a", [(LEAK, held(Reference::Dmabuf, Call::Map, 1))]);
    let bugs = Results::from(run([outcome("a", &[LEAK]), explained])).bugs();
    let expected = "A leak of VRAM: a dmabuf descriptor made by hsa_amd_vmem_map is never released";
    assert_eq!(bugs[0].title(), expected);
}

#[test]
fn a_frame_without_a_name_has_its_offset_and_build_id() {
    let lines = cause::lines(&crashed_at(0x1a2b));
    assert_eq!(
        lines[2],
        "  #1 libhsa-runtime64.so.1+0x1a2b (build id abcd)"
    );
}

#[test]
fn a_cause_that_shrinking_lost_stays_in_the_report() {
    let folder = tempfile::tempdir().unwrap();
    let explained = with_causes("a", [(LEAK, held(Reference::Dmabuf, Call::Map, 1))]);
    let results = Results::from(run([explained]));
    results.write(folder.path()).unwrap();
    let leak = &results.bugs()[0];
    let triage = triaged(Finding {
        cause: Some(Cause::Unknown("no time".into())),
        ..leak.lead().clone()
    });
    let report = results.write_bug(folder.path(), leak, Some(&triage));
    let report = fs::read_to_string(report.unwrap()).unwrap();
    assert!(
        report.starts_with(&format!("# {}", leak.title())),
        "{report}"
    );
    assert!(
        report.contains("made by hsa_amd_vmem_map on line 2"),
        "{report}"
    );
}

fn triaged(finding: Finding) -> Triage {
    Triage {
        scenario: "steps = []".into(),
        finding,
        shrinking: String::new(),
        releases: "first bad: 7".into(),
        program: Err("no C form".into()),
    }
}

#[test]
fn writing_the_reports_again_keeps_a_finished_one_and_drops_that_of_a_bug_that_is_gone() {
    let folder = tempfile::tempdir().unwrap();
    let results = Results::from(run([outcome("a", &[LEAK, CRASH])]));
    results.write(folder.path()).unwrap();
    let leak = &results.bugs()[1];
    let triage = triaged(leak.lead().clone());
    let report = results
        .write_bug(folder.path(), leak, Some(&triage))
        .unwrap();
    let folders = || fs::read_dir(folder.path().join("bugs")).map_or(0, Iterator::count);
    assert_eq!(folders(), 2);

    Results::from(run([outcome("a", &[LEAK])]))
        .write(folder.path())
        .unwrap();
    assert!(
        fs::read_to_string(&report)
            .unwrap()
            .contains("first bad: 7")
    );
    assert_eq!(folders(), 1);
    Results::from(run([outcome("a", &[])]))
        .write(folder.path())
        .unwrap();
    assert_eq!(folders(), 0);
}
