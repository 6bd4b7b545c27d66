use std::fs;

use hsa_stress_protocol::results::{Cause, Excuse, Frame, Outcome, Verdict};
use hsa_stress_supervisor::Conclusion;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use quick_junit::{Report, TestCaseStatus};

use super::fixtures::{LEAK, ended, outcome, run, trial};
use super::*;

fn shard(index: usize, count: usize, outcomes: impl IntoIterator<Item = Outcome>) -> Results {
    let mut run = run(outcomes);
    run.shard = Some(Shard { index, count });
    run.into()
}

fn problems(results: &Results) -> Vec<&str> {
    Vec::from_iter(results.summary.problems.iter().map(String::as_str))
}

#[test]
fn one_failure_among_repeats_is_a_failure_with_its_rate() {
    let mut group = StackGroup::new(StackRecord::default());
    for attempt in 0..200 {
        let outcome = outcome("a", if attempt == 7 { &[LEAK] } else { &[] });
        assert_eq!(group.add(&outcome).verdict, attempt == 0 || attempt == 7);
    }
    group.add(&ended("a", Verdict::NotRun));
    assert_eq!(group.totals(), "1 failed");
    let rate = group.get("a").unwrap().failure_rate();
    assert_eq!(rate.unwrap(), "failed 1 of 200 runs (under 1%)");
}

#[test]
fn a_shard_with_nothing_to_run_does_not_spoil_the_whole() {
    let idle = || [shard(1, 3, []), shard(2, 3, [ended("a", Verdict::Skipped)])];
    let merged = Results::merge(idle().into_iter().chain([shard(3, 3, [outcome("b", &[])])]));
    assert_eq!(merged.summary.conclusion, Conclusion::Clean);
    let merged = Results::merge(idle().into_iter().chain([shard(3, 3, [])]));
    assert_eq!(problems(&merged), ["no scenario ran"]);
}

#[test]
fn a_shard_of_another_stack_fills_no_gap() {
    let mut other = shard(2, 2, [outcome("b", &[])]);
    other.runs[0].stack.device = "hardware".into();
    let merged = Results::merge([shard(1, 2, [outcome("a", &[])]), other]);
    assert_eq!(merged.summary.conclusion, Conclusion::CouldNotTest);
    let expected = [
        "missing 1 shard of ROCr on emulated:tiny: 2/2",
        "missing 1 shard of ROCr on hardware: 1/2",
    ];
    assert_eq!(problems(&merged), expected);
}

#[test]
fn shards_that_kept_no_list_merge_with_a_note_and_only_with_each_other() {
    let old = |index, name| shard(index, 2, [outcome(name, &[])]);
    let merged = Results::merge([old(1, "a"), old(2, "b")]);
    assert_eq!(merged.summary.conclusion, Conclusion::Clean);
    let groups = merged.groups();
    let xml = junit::render(&groups, &merged.summary).unwrap();
    for text in [xml, html::render(&merged, &groups, &merged.bugs())] {
        assert!(text.contains("cannot be proven to belong together"));
    }

    let mut new = old(2, "b");
    new.runs[0].scenario_list = ScenarioList::new(&[trial("a"), trial("b")]).ok();
    let mixed = Results::merge([old(1, "a"), new]);
    assert_eq!(mixed.summary.conclusion, Conclusion::CouldNotTest);
    assert!(problems(&mixed)[0].ends_with("was cut by another release of hsa-stress"));
}

#[test]
fn an_interrupted_run_counts_the_repeats_that_it_never_reached() {
    let folder = tempfile::tempdir().unwrap();
    let planned = Run {
        repeat: 1000,
        ..Run::default()
    };
    let journal = Journal::create(folder.path(), planned, &[trial("a"), trial("b")]).unwrap();
    journal.close(None).unwrap();
    let results = Results::merge([Results::load(folder.path()).unwrap()]);
    assert_eq!(results.outcomes().count(), 2);
    assert_eq!(results.summary.count(Verdict::NotRun), 2000);
}

#[test]
fn a_shards_trouble_survives_any_number_of_merges() {
    let mut hung = shard(2, 1_000_000_000, [outcome("b", &[])]);
    hung.runs[0]
        .summary
        .problem(Conclusion::Unhealthy, "hung".into());
    let merged = Results::merge([hung]);
    assert_eq!(merged.summary.conclusion, Conclusion::Unhealthy);
    assert!(problems(&merged)[0].ends_with("and 999999995 more"));
    assert_eq!(Results::merge([merged.clone(), merged.clone()]), merged);
}

#[test]
fn a_journal_cut_anywhere_gives_what_had_finished() {
    let folder = tempfile::tempdir().unwrap();
    let trials = [trial("a"), trial("bü")];
    let mut journal = Journal::create(folder.path(), run([]), &trials).unwrap();
    let path = folder.path().join(hsa_stress_scenario::JOURNAL);
    let length = || fs::metadata(&path).unwrap().len();
    let (head, mut ends) = (length(), Vec::new());
    for trial in &trials {
        journal.event(&RunEvent::Started(trial)).unwrap();
        let outcome = Box::new(outcome(&trial.name, &[]));
        journal.event(&RunEvent::Finished(trial, outcome)).unwrap();
        ends.push(length());
    }
    assert!(matches!(
        Journal::create(folder.path(), run([]), &trials),
        Err(ReportError::Busy(_))
    ));

    let file = fs::File::options().write(true).open(&path).unwrap();
    for cut in (head..=length()).rev() {
        file.set_len(cut).unwrap();
        let summary = Results::load(folder.path()).unwrap().summary;
        let finished = ends.iter().filter(|&&end| end <= cut).count() as u64;
        assert_eq!(summary.count(Verdict::Passed), finished);
        assert_eq!(summary.count(Verdict::NotRun), 2 - finished);
        assert_eq!(summary.conclusion, Conclusion::CouldNotTest);
    }
}

#[test]
fn failures_get_folders_of_their_own_inside_the_results() {
    let folder = tempfile::tempdir().unwrap();
    let names = ["../a/b", "a-b", "A b", "..", "a-b"];
    let results = Results::from(run(names.map(|name| outcome(name, &[LEAK]))));
    results.write(folder.path()).unwrap();
    let entries = fs::read_dir(folder.path().join("failures")).unwrap();
    let mut folders: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    folders.sort();
    assert_eq!(folders, ["A-b-3", "a-b", "a-b-2", "scenario"]);
}

#[test]
fn a_bug_report_counts_the_attempts_of_every_merged_run() {
    let folder = tempfile::tempdir().unwrap();
    let runs = [run([outcome("a", &[LEAK])]), run([outcome("a", &[])])];
    let merged = Results::merge(runs.map(Results::from));
    merged.write(folder.path()).unwrap();
    let report = fs::read_to_string(folder.path().join("failures/a/bug-report.md")).unwrap();
    assert!(report.contains("failed 1 of 2 runs"), "{report}");
}

#[test]
fn junit_names_a_known_failure_that_did_not_show() {
    let mut passed = outcome("a", &[]);
    passed.unexpected_passes.push("old-bug".into());
    let results = Results::from(run([passed]));
    let xml = junit::render(&results.groups(), &results.summary).unwrap();
    assert!(xml.contains("did not show: old-bug"), "{xml}");
}

#[test]
fn junit_passes_a_known_failure_and_names_no_path() {
    let mut known = outcome("a", &[LEAK]);
    known.findings[0].excuse = Some(Excuse::Baseline);
    known.judge();
    let on = |path: &str| {
        let mut run = run([known.clone()]);
        run.stack.runtime = format!("ROCr 1.18 at {path}/libhsa-runtime64.so.1");
        run.stack.device = format!("emulated:{path}/card.toml");
        Results::from(run)
    };
    let cases = |results: Results| {
        let xml = junit::render(&results.groups(), &results.summary).unwrap();
        let suites = Report::deserialize_from_str(&xml).unwrap().test_suites;
        let case = |suite: quick_junit::TestSuite| {
            let case = &suite.test_cases[0];
            assert!(matches!(case.status, TestCaseStatus::Success { .. }));
            assert!(case.system_out.as_ref().unwrap().contains(LEAK));
            format!(
                "{}: {}",
                suite.name.as_str(),
                case.classname.as_ref().unwrap().as_str()
            )
        };
        Vec::from_iter(suites.into_iter().map(case))
    };
    assert_eq!(cases(on("/build/1")), cases(on("/build at home/2")));
    let merged = cases(Results::merge([on("/build/1"), on("/build/2")]));
    assert!(merged[0].ends_with("ROCr 1.18 on emulated:card.toml"));
    assert!(merged[1].ends_with("ROCr 1.18 on emulated:card.toml #2"));
}

#[test]
fn only_a_web_address_becomes_a_link() {
    for (link, linked) in [
        ("https://example.org/1", true),
        ("javascript:alert(1)", false),
    ] {
        let mut known = outcome("a", &[LEAK]);
        let (id, reason) = Default::default();
        known.findings[0].excuse = Some(Excuse::Known {
            id,
            reason,
            link: Some(link.into()),
        });
        let results = Results::from(run([known]));
        let page = html::render(&results, &results.groups(), &results.bugs());
        assert_eq!(page.contains(&format!("href=\"{link}")), linked);
    }
}

/// Results with `text` wherever a user or a runtime has a say.
fn with_text(text: &str) -> Results {
    let mut failed = outcome("a", &[LEAK]);
    let finding = &mut failed.findings[0];
    for field in [
        &mut finding.file,
        &mut finding.source_line,
        &mut finding.actual,
        &mut finding.replay,
        &mut failed.name,
        &mut failed.output,
    ] {
        *field = format!("x{text}x");
    }
    let frame = Frame {
        library: text.to_owned(),
        build_id: None,
        offset: 1,
        function: Some(text.to_owned()),
    };
    failed.findings[0].cause = Some(Cause::Backtrace(vec![frame]));
    failed.description = Some(text.to_owned());
    failed.notes.push(text.to_owned());
    let mut run = run([failed]);
    run.stack.runtime = text.to_owned();
    run.stack.fact(text, text);
    run.summary.problems.insert(text.to_owned());
    run.into()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn text_stays_text(text in r#"([<>&"'`%:,|\n\r\x00\x1b\u{ffff} ]|</script>|\]\]>|```|::error|\PC){1,12}"#) {
        let (results, plain) = (with_text(&text), with_text("plain"));
        let groups = results.groups();

        let page = |results: &Results| html::render(results, &results.groups(), &results.bugs());
        for mark in ['<', '>', '"'] {
            prop_assert_eq!(page(&results).matches(mark).count(), page(&plain).matches(mark).count());
        }

        let xml = junit::render(&groups, &results.summary).unwrap();
        prop_assert!(!xml.contains(['\0', '\x1b', '\u{ffff}']), "XML cannot hold these");
        let parsed = Report::deserialize_from_str(&xml).unwrap();
        let case = &parsed.test_suites[0].test_cases[0];
        prop_assert_eq!(case.name.as_str(), words::printable(&format!("x{text}x")));
        prop_assert!(matches!(case.status, TestCaseStatus::NonSuccess { .. }), "it failed");

        let finding = &results.runs[0].outcomes[0].findings[0];
        for line in finding_text(finding).lines() {
            prop_assert!(!line.contains(char::is_control) && !line.trim_start().starts_with("::"));
        }

        let block = markdown::block("", &text);
        let fence = block.lines().next().unwrap();
        prop_assert_eq!(block.matches(fence).count(), 2);
        let span = markdown::span(&text);
        let fence = &span[..span.find(|c| c != '`').unwrap()];
        prop_assert!(span.matches(fence).count() == 2 && !span.contains(['\n', '\r']));
    }
}
