//! Tests of the format: what files mean, and how mistakes in them are reported.

mod processes;
mod properties;

use std::fs;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::*;

const ALLOC: &str = "{ op = 'alloc', name = 'a', size = 1 }";

fn read(text: &str) -> Result<Vec<Trial>, InputError> {
    Source::new("test", text).trials()
}

/// The scenario in `text`, printed, which is the same for all texts that mean the same.
#[track_caller]
fn meaning(text: &str) -> String {
    let trials = read(text).unwrap_or_else(|error| panic!("{error}"));
    trials[0].scenario.to_string()
}

#[track_caller]
fn refused(text: &str, why: &str) {
    let error = read(text).expect_err(text).to_string();
    assert!(error.contains(why), "expected {why:?} in\n{error}");
}

fn steps(list: &[&str]) -> String {
    format!("steps = [\n{},\n]\n", list.join(",\n"))
}

fn built_in_trials() -> Vec<Trial> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scenarios");
    let files = find_files(folder.as_ref()).unwrap().scenarios.into_iter();
    files
        .flat_map(|(name, path)| Source::read(name, &path).unwrap().trials().unwrap())
        .collect()
}

#[test]
fn every_built_in_scenario_prints_and_reads_back() {
    for trial in built_in_trials() {
        let printed = trial.scenario.to_string();
        assert_eq!(meaning(&printed), printed, "{}", trial.name);
    }
}

#[test]
fn the_built_in_suite_uses_every_operation_and_mistake() {
    let trials = built_in_trials();
    let all = trials.iter().map(|trial| &trial.scenario);
    assert!(
        all.clone()
            .all(|one| one.description.is_some() && !one.tags.is_empty())
    );

    let quick = all.filter(|scenario| !scenario.has_tag("soak"));
    let ops: Vec<&Op> = quick
        .flat_map(|one| walk(&one.steps))
        .map(|step| &step.op)
        .collect();
    for word in Op::WORDS {
        assert!(ops.iter().any(|op| op.word() == *word), "{word}");
    }
    for case in Mistake::ALL {
        let makes_it = |op: &&Op| matches!(op, Op::Misuse(keys) if keys.case == *case);
        assert!(ops.iter().any(makes_it), "{case}");
    }
}

#[test]
fn sizes_mean_what_they_do_across_rocm() {
    const KIB: u64 = 1 << 10;
    const MIB: u64 = 1 << 20;
    let scale = Scale {
        granule_bytes: 4 * KIB,
        pool_bytes: 1000 * MIB,
        free_bytes: 100 * MIB,
        max_bytes: 999 * MIB,
        ram_bytes: 64 * MIB,
    };
    for (spellings, bytes) in [
        (
            &[
                "4096",
                "4K",
                "4 kb",
                "4 KiB",
                "4_096",
                "4 096",
                "4096 bytes",
                "1 Granule",
            ][..],
            4 * KIB,
        ),
        (
            &[
                "2MB",
                "2 MiB",
                " 2m ",
                "2\u{a0}MiB",
                "2048 KB",
                "512 granules",
            ],
            2 * MIB,
        ),
        (&["1.5 MiB", "1 MiB + 512K", "2M-512K"], 1536 * KIB),
        (&["60%", "60 %", "60% of pool"], 600 * MIB),
        (&["90% free", "90% of FREE"], 90 * MIB),
        (&["200% ram"], 128 * MIB),
        (&["0.01%"], 100 * KIB),
        (&["max + 1"], 999 * MIB + 1),
        (&["18446744073709551615"], u64::MAX),
    ] {
        for text in spellings {
            let size = text.parse::<Size>().map(|size| size.resolve(&scale));
            assert_eq!(size, Ok(Some(bytes)), "{text}");
        }
    }
}

#[test]
fn a_size_that_is_ambiguous_or_impossible_says_why() {
    for (size, why) in [
        ("'1,500'", "ambiguous"),
        ("'1,5 MiB'", "ambiguous"),
        ("-1", "negative"),
        ("'1 KiB - 2 KiB'", "negative"),
        ("'16777216 TiB'", "64 bits"),
        ("'18446744073709551615 + 1'", "64 bits"),
        ("'2 pages'", "not a size"),
        ("'1 2 MiB'", "not a size"),
        ("'0.5'", "whole number of bytes"),
        ("'1.500'", "whole number of bytes"),
        ("'nan%'", "not a size"),
        ("''", "not a size"),
        ("[]", "empty"),
        ("{ min = 2, max = 1 }", "above"),
    ] {
        refused(
            &steps(&[&format!("{{ op = 'alloc', name = 'a', size = {size} }}")]),
            why,
        );
    }
}

#[test]
fn a_file_means_the_same_however_it_was_saved_or_typed() {
    let clean = "tags = ['a']\nlimits = { nofile = 64 }\nenv = { HSA_XNACK = 1 }\nsteps = [\n\
        { op = 'alloc', name = 'a', agent = 'gpu', memory = 'extended-fine', size = '2 MiB' },\n\
        { op = 'set-userdata', name = 'a', max-latency = '1s', expect = 'INVALID_ARGUMENT' },\n]\n";
    let typed = "Tags = ['a']\nLimits = { NoFile = 64 }\nENV = { hsa_xnack = '1' }\nSteps = [\n\
        { Op = 'ALLOC', Name = 'a', agent = 'GPU:0', memory = 'Extended_Fine', size = '2MB' },\n\
        { op = 'set_userdata', name = ' a ', max_latency = '1000 MS', \
          expect = ['HSA_STATUS_ERROR_INVALID_ARGUMENT'] },\n]";
    for text in [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        typed.to_owned(),
    ] {
        assert_eq!(meaning(&text), meaning(clean));
        assert_eq!(read(&text).unwrap()[0].scenario.steps[1].at.line, 6);
    }
}

#[test]
fn a_misspelling_is_shown_at_its_line_and_column_with_the_nearest_word() {
    for (step, column, nearest) in [
        ("{ op = 'aloc' }", 8, "alloc"),
        ("{ op = 'free', nmae = 'block' }", 16, "name"),
        ("{ op = 'settle', expects = 'ERROR' }", 18, "expect"),
        (
            "{ op = 'free', name = 'block', order = 'revers' }",
            40,
            "reverse",
        ),
        (
            "{ op = 'settle', expect = 'OUT_OF_RESOURCE' }",
            27,
            "OUT_OF_RESOURCES",
        ),
        (
            "{ op = 'misuse', case = 'fill-unalined' }",
            25,
            "fill-unaligned",
        ),
        ("{ op = 'free', name = 'blokc' }", 1, "block"),
    ] {
        let text = steps(&["{ op = 'alloc', name = 'block', size = 1 }", step]);
        for text in [text.replace('\n', "\r\n"), text] {
            refused(&text, &format!("test.toml:3:{column}\n"));
            refused(&text, &format!("did you mean `{nearest}`?"));
        }
    }
    refused(
        &format!("timeuot = '1s'\n{}", steps(&[ALLOC])),
        "`timeout`?",
    );
}

#[test]
fn a_file_of_the_wrong_shape_says_what_is_missing() {
    refused("", "`steps` is missing");
    refused("steps = []", "one step or more");
    refused("steps = ['settle']", "a step is a table");
    refused("steps = [{ name = 'a' }]", "`op` is missing");
    refused(
        "steps = [{ op = 'alloc', name = 'a' }]",
        "`size` is missing",
    );
    refused("steps = [{ op = 'settle', OP = 'settle' }]", "given twice");
    refused(
        &format!("[expect]\n{}", steps(&[ALLOC])),
        "must come before",
    );
    refused("version = 2\nfuture = true", "format version 2");
}

#[test]
fn a_mark_left_by_pasting_is_named() {
    let body = steps(&[ALLOC]);
    refused(&format!("```toml\n{body}```"), "Markdown fence");
    refused(
        &format!("{body}description =\u{a0}\"a b\""),
        "no-break space",
    );
    refused(&format!("{body}description = “a b”"), "curly quotes");
}

#[test]
fn the_environment_takes_only_numbers_for_tuning_variables() {
    let with = |setting: &str| format!("env = {{ {setting} }}\n{}", steps(&[ALLOC]));
    for name in ["LD_PRELOAD", "HSA_TOOLS_LIB", "PATH"] {
        refused(&with(&format!("{name} = 1")), "unknown tuning variable");
    }
    refused(&with("HSA_XNACK = 'on'"), "take a number");
}

#[test]
fn a_matrix_makes_a_named_trial_of_each_combination() {
    let step = "{ op = 'alloc', name = 'a', size = '$size', agent = '$agent' }";
    let text = steps(&[step]) + "[matrix]\nsize = [1, '2 MiB']\nagent = ['cpu', 'gpu']";
    let trials = read(&text).unwrap();
    let names: Vec<&str> = trials.iter().map(|trial| trial.name.as_str()).collect();
    assert_eq!(
        names,
        [
            "test[size=1,agent=cpu]",
            "test[size=1,agent=gpu]",
            "test[size=2MiB,agent=cpu]",
            "test[size=2MiB,agent=gpu]",
        ]
    );
    let third = "{ op = 'alloc', name = 'a', size = '2 MiB', agent = 'cpu' }";
    assert_eq!(trials[2].scenario.to_string(), meaning(&steps(&[third])));
    refused(&text.replace("$size", "$sise"), "did you mean `size`?");

    let named = read(&text.replace("[1, '2 MiB']", "{ small = 1, large = '2 MiB' }")).unwrap();
    assert_eq!(named[2].name, "test[size=large,agent=cpu]");
    assert_eq!(named[2].scenario.to_string(), meaning(&steps(&[third])));
    refused(&text.replace("[1, '2 MiB']", "{}"), "one value or more");
}

#[test]
fn each_limit_is_accepted_and_one_more_is_refused() {
    type Text = fn(u64) -> String;
    let cases: [(Text, u64); 4] = [
        (
            |n| {
                steps(&[&format!(
                    "{{ op = 'alloc', name = 'a', size = 1, count = {n} }}"
                )])
            },
            limits::COUNT,
        ),
        (
            |n| {
                steps(&[&format!(
                    "{{ op = 'parallel', threads = {n}, steps = [{ALLOC}] }}"
                )])
            },
            limits::THREADS.into(),
        ),
        (
            |n| {
                let wrap = |inner, _| format!("{{ op = 'repeat', times = 2, steps = [{inner}] }}");
                steps(&[&(0..n).fold(ALLOC.to_owned(), wrap)])
            },
            limits::NESTING as u64,
        ),
        (
            |n| format!("{}matrix.n = {:?}", steps(&[ALLOC]), Vec::from_iter(0..n)),
            limits::TRIALS as u64,
        ),
    ];
    for (text, limit) in cases {
        meaning(&text(limit));
        refused(&text(limit + 1), &limit.to_string());
    }
    refused(&format!("steps = {}", "[".repeat(100_000)), "test.toml:1:");
}

#[test]
fn a_file_that_is_too_large_or_not_text_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = || Source::read("test", file.path()).unwrap_err().to_string();
    file.as_file().set_len(limits::FILE_BYTES + 1).unwrap();
    assert!(error().contains("limit of 16 MiB"));
    fs::write(&file, b"\xff\xfes\0t\0").unwrap();
    assert!(error().contains("UTF-8"));
}

#[test]
fn undefined_calls_need_consent() {
    let free = "{ op = 'free', name = 'a' }";
    let in_a_loop = format!("{{ op = 'repeat', times = 2, steps = [{free}] }}");
    for text in [
        steps(&[ALLOC, free, free]),
        steps(&[ALLOC, "{ op = 'free', name = 'a[0]' }", free]),
        steps(&[ALLOC, &in_a_loop]),
        steps(&[ALLOC, "{ op = 'unlock', name = 'a' }"]),
    ] {
        refused(&text, "allow-undefined");
        meaning(&format!("allow-undefined = true\n{text}"));
    }
}

#[test]
fn steps_that_cannot_mean_anything_are_refused_even_with_consent() {
    for (rest, why) in [
        (
            "{ op = 'free', name = 'a' }, { op = 'write', name = 'a' }",
            "gone since line 4",
        ),
        (
            "{ op = 'reinit' }, { op = 'verify', name = 'a' }",
            "gone since line 4",
        ),
        ("{ op = 'free', name = 'a[1]' }", "past the end"),
        ("{ op = 'release', name = 'a' }", "is a block"),
        (
            "{ op = 'reserve', name = 'a', size = 4096 }",
            "still a block",
        ),
        ("{ op = 'copy', from = 'a', to = 'a' }", "onto itself"),
        ("{ op = 'shut-down' }", "needs an `init`"),
        ("{ op = 'write', name = 'a', by = 'this' }", "inside `each`"),
        (
            "{ op = 'parallel', threads = 2, steps = [{ op = 'reinit' }] }",
            "whole process",
        ),
        (
            "{ op = 'repeat', steps = [{ op = 'settle' }] }",
            "`times` or `for`",
        ),
    ] {
        refused(
            &format!("allow-undefined = true\n{}", steps(&[ALLOC, rest])),
            why,
        );
    }
}

#[test]
fn a_stale_handle_may_be_used_where_the_error_is_expected() {
    let create = "{ op = 'create', name = 'h', size = 4096 }";
    let release = "{ op = 'release', name = 'h' }";
    let again = "{ op = 'release', name = 'h', expect = 'INVALID_ALLOCATION' }";
    refused(
        &steps(&[create, release, release]),
        "give an error or \"any\" in `expect`",
    );
    meaning(&steps(&[create, release, again]));
}

/// Bug reports carry seeds, so these values may never change.
#[test]
fn a_seed_gives_the_same_stream_in_every_release() {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let sizes = [Distribution::Uniform, Distribution::Log]
        .map(|distribution| [(); 3].map(|()| distribution.draw(1, 1 << 30, &mut rng)));
    assert_eq!(
        sizes,
        [[432165691, 86311351, 640551617], [3752, 437, 56034]]
    );

    let step = "{ op = 'random', times = 10, size = { min = 1, max = 9999 }, \
        mix = { alloc = 2, free = 1, verify = 1, lock = 2, vmem = 3 } }";
    let trials = read(&steps(&[step])).unwrap();
    let Op::Random(keys) = &trials[0].scenario.steps[0].op else {
        unreachable!("the step is `random`")
    };
    let stream = |seed, stream| {
        let steps = Workload::new(keys, seed, stream).take(10);
        steps.map(|step| step.to_string()).collect::<Vec<_>>()
    };
    assert_eq!(
        stream(7, 0),
        [
            r#"{ op = "alloc", name = "block.0", size = 1821 }"#,
            r#"{ op = "alloc", name = "block.1", size = 7043 }"#,
            r#"{ op = "alloc", name = "block.2", size = 712 }"#,
            r#"{ op = "alloc", name = "pages.0", size = 831, via = "system" }"#,
            r#"{ op = "free", name = "block.2" }"#,
            r#"{ op = "verify", name = "block.0" }"#,
            r#"{ op = "lock", name = "pages.0" }"#,
            r#"{ op = "reserve", name = "range.0", size = "1024 granules" }"#,
            r#"{ op = "unlock", name = "pages.0" }"#,
            r#"{ op = "verify", name = "block.0" }"#
        ]
    );
    assert_ne!(stream(7, 1), stream(7, 0));
    assert_ne!(stream(8, 0), stream(7, 0));
}
