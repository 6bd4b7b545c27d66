//! The manual's scenarios run, and its pages name what the product has.

use std::fs;
use std::path::PathBuf;

use hsa_stress_model::release::{self, Release, Source};
use hsa_stress_protocol::results::Verdict;
use hsa_stress_report::Results;
use hsa_stress_scenario as scenario;
use hsa_stress_scenario::{Check, Mistake, Need, Op, Tuning};
use serde_json::Value;

use crate::support::{Run, Sandbox, has_left_archive, hsa_stress, repository};

fn page(name: &str) -> String {
    fs::read_to_string(repository(name)).unwrap()
}

fn pages() -> impl Iterator<Item = PathBuf> {
    let folders = ["docs", ""].into_iter();
    let entries = folders.flat_map(|folder| fs::read_dir(repository(folder)).unwrap());
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|end| end == "md"))
}

/// Runs every TOML block that has `steps`, and returns the reasons for any skips.
fn run_examples(options: &[&str]) -> Vec<String> {
    let sandbox = Sandbox::new();
    for path in pages() {
        let (stem, text) = (
            path.file_stem().unwrap().display(),
            fs::read_to_string(&path).unwrap(),
        );
        let blocks = text
            .split("```toml\n")
            .skip(1)
            .filter_map(|rest| rest.split("```").next());
        for (index, block) in blocks
            .filter(|block| block.contains("steps = ["))
            .enumerate()
        {
            sandbox.write(&format!("examples/{stem}-{index}.toml"), block);
        }
    }
    sandbox
        .hsa_stress(["run", "examples", "--out=out"])
        .args(options)
        .exits(0);
    let results = Results::load(&sandbox.path("out")).unwrap();
    let skipped = results
        .outcomes()
        .filter(|outcome| outcome.verdict == Verdict::Skipped);
    skipped
        .map(|outcome| format!("{}: {:?}", outcome.name, outcome.reason))
        .collect()
}

#[test]
fn the_examples_pass() {
    let skips = run_examples(&[]);
    assert!(skips.iter().all(|why| why.contains("vmem")), "{skips:?}");
}

#[test]
#[ignore = "needs the newest release"]
fn no_example_is_skipped_on_the_newest_release() {
    let newest = release::tested().last().unwrap().rocm.to_string();
    if !has_left_archive(&newest) {
        assert_eq!(run_examples(&["--runtime", &newest]), [""; 0]);
    }
}

#[test]
fn the_reference_names_every_operation_key_and_word() {
    let reference = page("docs/reference.md");
    let schema: Value = serde_json::from_str(&scenario::schema()).unwrap();
    let operations = schema["definitions"]["Step"]["oneOf"].as_array().unwrap();
    let tables = operations.iter().chain([&schema]);
    let keys = tables.flat_map(|table| table["properties"].as_object().unwrap().keys());
    let words = [
        Op::WORDS,
        Mistake::WORDS,
        Need::WORDS,
        Tuning::WORDS,
        Check::WORDS,
    ]
    .concat();
    for word in keys.map(String::as_str).chain(words) {
        let forms = [format!("`{word}`"), format!("`[{word}]`")];
        assert!(forms.iter().any(|form| reference.contains(form)), "{word}");
    }
}

#[test]
fn the_page_on_the_suite_names_every_topic_and_only_scenarios_that_exist() {
    let suite = page("docs/suite.md");
    let quoted: Vec<&str> = suite.split('`').skip(1).step_by(2).collect();
    let listed = hsa_stress(["list"]).exits(0).stdout;
    let topics: Vec<&str> = listed
        .lines()
        .filter_map(|name| name.split('/').next())
        .collect();
    for topic in &topics {
        assert!(quoted.contains(topic), "{topic}");
    }
    let in_a_topic = |word: &&&str| {
        word.split_once('/')
            .is_some_and(|(topic, _)| topics.contains(&topic))
    };
    hsa_stress(["list"])
        .args(quoted.iter().filter(in_a_topic))
        .exits(0);
}

#[test]
fn the_page_on_runtimes_lists_the_tested_releases() {
    let text = page("docs/runtimes.md");
    let is_release = |line: &&str| {
        line.strip_prefix("| ")
            .is_some_and(|it| it.starts_with(char::is_numeric))
    };
    let rows = text.lines().filter(is_release);
    let listed = rows.map(|row| row.split(" | ").take(3).collect::<Vec<_>>().join(" | "));
    let tested = release::tested().map(
        |Release {
             rocm,
             library,
             source,
         }| {
            let source = match source {
                Some(Source::Debian(suite)) => format!("Debian {suite}"),
                _ => "conda-forge".to_owned(),
            };
            format!("| {rocm} | {}.{} | {source}", library.0, library.1)
        },
    );
    assert_eq!(Vec::from_iter(listed), Vec::from_iter(tested));
}

/// Runs each page's `hsa-stress` commands in order, in a folder of its own. One that takes long, or
/// needs a program or a machine of the reader's, only has its options parsed.
#[test]
#[ignore = "needs every release"]
fn the_commands_run() {
    const ONLY_PARSED: [&str; 10] = [
        "--tag vmem --runtime",
        " fuzz ",
        " bench ",
        "emulated:tiny",
        "rocminfo",
        "my-program",
        "planted",
        "small.toml",
        "--fault-sweep",
        " repro ",
    ];
    let mut gone = Vec::from_iter(release::tested().map(|it| it.rocm.to_string()));
    gone.retain(|release| has_left_archive(release));
    let example = page("README.md");
    let example = example
        .split("```toml\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    for path in pages() {
        let (sandbox, text) = (Sandbox::new(), fs::read_to_string(&path).unwrap());
        sandbox.write("mine.toml", example);
        let blocks = text
            .split("```sh\n")
            .skip(1)
            .filter_map(|rest| rest.split("```").next());
        let mut complete = true;
        for line in blocks
            .flat_map(str::lines)
            .filter(|line| line.starts_with("hsa-stress "))
        {
            let words = shlex::split(line).unwrap();
            let (words, output) = match words.as_slice() {
                [_, words @ .., arrow, file] if arrow == ">" => (words, Some(file)),
                all => (&all[1..], None),
            };
            // What follows a command that was not run may need its output.
            complete &= !ONLY_PARSED.iter().any(|word| line.contains(word));
            complete &= !gone.iter().any(|release| line.contains(release));
            let ran = if complete {
                sandbox.hsa_stress(words).run()
            } else {
                let options = words.iter().take_while(|word| *word != "--");
                sandbox.hsa_stress(options).arg("--help").run()
            };
            let may_find = words[0] == "compare" || line.contains("--known-failures none");
            assert!(
                ran.code == Some(0) || (may_find && ran.code == Some(1)),
                "{line}\n{ran}"
            );
            if let Some(file) = output {
                sandbox.write(file, &ran.stdout);
            }
        }
    }
}
