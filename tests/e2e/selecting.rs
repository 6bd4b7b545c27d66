//! `list`, `check` and `schema`, and choosing scenarios by name, tag and shard.

use std::fs;

use crate::support::{Run, Sandbox, hsa_stress, repository};

const STEPS: &str = "steps = [{ op = 'alloc', name = 'a', size = 1 }]\n";
const MATRIX: &str = "steps = [{ op = 'alloc', name = 'a', size = '$n' }]\nmatrix.n = [1, 2]\n";

fn list(sandbox: &Sandbox, args: &[&str]) -> Vec<String> {
    let ran = sandbox.hsa_stress(["list"]).args(args).exits(0);
    ran.stdout.lines().map(str::to_owned).collect()
}

#[test]
fn the_built_in_suite_is_the_scenarios_folder() {
    let elsewhere = Sandbox::new();
    let folder = repository("scenarios");
    assert_eq!(
        list(&elsewhere, &[]),
        list(&elsewhere, &[folder.to_str().unwrap()])
    );

    let source = hsa_stress(["list", "--source", "smoke/allocation"]).exits(0);
    assert_eq!(
        source.stdout,
        fs::read_to_string(folder.join("smoke/allocation.toml")).unwrap()
    );
}

#[test]
fn soaks_run_only_when_asked_for() {
    let sandbox = Sandbox::new();
    sandbox.write("mine/long.toml", format!("tags = ['Soak', 'a']\n{STEPS}"));
    sandbox.write("mine/short.toml", format!("tags = ['a']\n{STEPS}"));

    assert_eq!(list(&sandbox, &["mine"]), ["short"]);
    assert_eq!(list(&sandbox, &["mine", "--tag", "a"]), ["short"]);
    assert_eq!(list(&sandbox, &["mine", "--tag", "soak"]), ["long"]);
    assert_eq!(list(&sandbox, &["mine/long.toml"]), ["long"]);

    let soaks = list(&sandbox, &["soak"]);
    assert_eq!(soaks, list(&sandbox, &["--tag", "soak"]));
    assert!(list(&sandbox, &[]).iter().all(|name| !soaks.contains(name)));
}

#[test]
fn scenarios_are_chosen_by_name_topic_path_and_tag() {
    let sandbox = Sandbox::new();
    sandbox.write("mine/sizes.toml", MATRIX);
    sandbox.write("mine/deep/one.toml", format!("tags = ['Quick']\n{STEPS}"));
    sandbox.write("other/one.toml", STEPS);

    assert_eq!(
        list(&sandbox, &["Smoke/Allocation", "smoke/allocation"]),
        ["smoke/allocation"]
    );
    assert!(list(&sandbox, &["smoke"]).contains(&"smoke/vmem-handle".to_owned()));
    assert_eq!(
        list(&sandbox, &["mine"]),
        ["deep/one", "sizes[n=1]", "sizes[n=2]"]
    );
    assert_eq!(list(&sandbox, &["mine/sizes.toml[n=2]"]), ["sizes[n=2]"]);
    assert_eq!(list(&sandbox, &["mine", "--tag", "quick"]), ["deep/one"]);
    let namesakes = ["mine/deep/one.toml", "other/one.toml"];
    assert_eq!(list(&sandbox, &namesakes), namesakes);
}

#[test]
fn a_choice_that_matches_nothing_is_an_error() {
    let empty = Sandbox::new();
    for (argument, message) in [
        ("smoke/alocation", "did you mean `smoke/allocation`?"),
        ("--tag=smok", "did you mean `smoke`?"),
        ("smoke/allocation[n=1]", "unknown trial"),
        (".", "there is no .toml scenario under ."),
        ("--shard=0/4", "I from 1 to N"),
        ("--shard=5/4", "I from 1 to N"),
    ] {
        empty.hsa_stress(["run", argument]).exits(2).says(message);
    }
}

#[test]
fn shards_split_a_run_and_a_new_scenario_moves_no_other() {
    let sandbox = Sandbox::new();
    let shards = |args: &[&str]| {
        ["1/3", "2/3", "3/3"].map(|shard| list(&sandbox, &[args, &["--shard", shard]].concat()))
    };
    let (mut whole, before) = (list(&sandbox, &[]), shards(&[]));
    let mut joined = before.concat();
    joined.sort();
    whole.sort();
    assert_eq!(joined, whole);
    assert!(before.iter().all(|shard| shard.len() > whole.len() / 5));

    for name in ["a", "b", "c", "d", "e"] {
        sandbox.write(&format!("set/{name}.toml"), STEPS);
    }
    // Machines must agree on this, whatever their release of hsa-stress.
    assert_eq!(shards(&["set"]), [&[][..], &["a", "b"], &["c", "d", "e"]]);
    sandbox.write("more/0.toml", STEPS);
    sandbox.write("more/a.toml", STEPS);
    assert_eq!(
        shards(&["more", "set"]),
        [
            &["0"][..],
            &["b", "more/a.toml", "set/a.toml"],
            &["c", "d", "e"]
        ]
    );
}

#[test]
fn check_reports_every_bad_file() {
    let sandbox = Sandbox::new();
    sandbox.write("set/good.toml", STEPS);
    sandbox
        .hsa_stress(["check", "set"])
        .exits(0)
        .says("1 valid, 0 invalid");

    sandbox.write("set/a.toml", STEPS.replace("size", "sise"));
    sandbox.write("set/z.toml", "\nsteps = 1");
    sandbox.write("set/known-failures.toml", "[[failure]]");
    (sandbox.hsa_stress(["check", "absent.toml", "set"]).exits(2))
        .says("cannot read absent.toml")
        .says("set/a.toml:1:")
        .says("did you mean `size`?")
        .says("set/z.toml:2:")
        .says("set/known-failures.toml:1:")
        .says("1 valid, 4 invalid");
}

#[test]
fn check_knows_a_list_of_known_failures_and_a_profile_by_their_keys() {
    let sandbox = Sandbox::new();
    let known = fs::read_to_string(repository("scenarios/known-failures.toml")).unwrap();
    let profile = hsa_stress(["profiles", "tiny"]).exits(0).stdout;
    sandbox.write("set/mine.toml", &known);
    sandbox.write("set/card.toml", &profile);
    sandbox.write("set/one.toml", STEPS);
    let check = |path| sandbox.hsa_stress(["check", path]);
    for (path, valid) in [("set/mine.toml", 1), ("set/card.toml", 1), ("set", 3)] {
        check(path)
            .exits(0)
            .says(&format!("{valid} valid, 0 invalid"));
    }
    assert_eq!(list(&sandbox, &["set"]), ["one"]);

    for (text, message) in [
        (
            known.replace("reason =", "raeson ="),
            "did you mean `reason`?",
        ),
        (
            known.replace("[[failure]]", "[[failures]]"),
            "did you mean `failure`?",
        ),
        (
            profile.replace("256 MiB\"", "much\""),
            "`vram` must be a size",
        ),
        (format!("{STEPS}[gpu]"), "unknown key `gpu`"),
    ] {
        sandbox.write("set/bad.toml", text);
        check("set").exits(2).says("set/bad.toml").says(message);
        sandbox.hsa_stress(["list", "set"]).exits(2);
    }
}

#[test]
fn whatever_could_run_in_a_folder_runs_or_is_mentioned() {
    let sandbox = Sandbox::new();
    let left_out = [
        "set/app.csv",
        "set/.draft.toml",
        "set/.old/b.toml",
        "set/sub/results.json",
        "set/sub/failures/a/scenario.toml",
    ];
    let scenarios = ["set/sub/a.toml", "set/sub/failures/mine.toml"];
    for file in left_out.iter().chain(&scenarios).chain(&["set/README.md"]) {
        sandbox.write(file, STEPS);
    }
    sandbox.write("set/long.toml", format!("tags = ['soak']\n{STEPS}"));
    let ran = sandbox.hsa_stress(["list", "set"]).exits(0);
    assert_eq!(ran.stdout, "sub/a\nsub/failures/mine\n");
    for name in left_out.into_iter().chain(["long: a soak"]) {
        ran.says(name);
    }
    ran.never_says("README");
}

#[test]
fn the_published_schema_is_current() {
    let published = fs::read_to_string(repository("docs/scenario.schema.json")).unwrap();
    let current = hsa_stress(["schema"]).exits(0).stdout;
    assert!(
        published == current,
        "run: cargo run -- schema > docs/scenario.schema.json"
    );
}
