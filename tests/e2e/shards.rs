//! Shards: the verdict that `report` gives on them together, and the templates that run them.

use std::fs;
use std::process::Command;

use crate::results::{PASSES, SKIPS};
use crate::support::{Run, Sandbox, repository};

const TRACE: &str = "Operation,Agent_Id,Allocation_Size,Address\nALLOCATE,CPU 0,100,0x1000\n";

/// Runs one of `count` shards, into a folder named by its index.
fn shard(sandbox: &Sandbox, index: usize, count: usize, args: &[&str]) -> Command {
    let mut command = sandbox.hsa_stress(args);
    command.args([format!("--shard={index}/{count}"), format!("--out={index}")]);
    command
}

#[test]
fn shards_of_different_lists_make_no_whole_run() {
    let sandbox = Sandbox::new();
    for folder in ["set", "moved", "more", "edited"] {
        sandbox.write(&format!("{folder}/a.toml"), PASSES);
        sandbox.write(&format!("{folder}/b.toml"), PASSES);
    }
    sandbox.write("more/c.toml", PASSES);
    sandbox.write("edited/b.toml", PASSES.replace("2 MiB", "4 MiB"));
    sandbox.write("t.csv", TRACE);
    // This has the same outline: one step, and one page.
    sandbox.write("other/t.csv", TRACE.replace("100,", "200,"));

    shard(&sandbox, 1, 2, &["set", "t.csv"]).exits(0);
    let merge_with = |args: &[&str]| {
        shard(&sandbox, 2, 2, args).exits(0);
        sandbox.hsa_stress(["report", "1", "2"])
    };
    merge_with(&["t.csv", "moved"]).exits(0).never_says("Note:");
    for (args, cause) in [
        (["more", "t.csv"], "adds c"),
        (["set/a.toml", "t.csv"], "lacks b"),
        (["edited", "t.csv"], "changes b"),
        (["set", "other/t.csv"], "changes t"),
    ] {
        merge_with(&args).exits(125).says(&format!(
            "The 2/2 that was given was cut from another list of scenarios, which {cause}\n"
        ));
    }
}

#[test]
fn merged_shards_have_the_verdict_of_the_whole_run_on_a_required_check() {
    let sandbox = Sandbox::new();
    // Each of these has a shard to itself, and the fourth shard is empty.
    sandbox.write("set/a.toml", PASSES);
    sandbox.write("set/d.toml", PASSES.replace(", 'leak'", ""));
    sandbox.write("set/0.toml", SKIPS);
    // Only the scenario that is skipped would check `content`.
    for (check, code) in [("leak", 0), ("content", 125)] {
        let args = ["set", "--require-checks", check];
        sandbox.hsa_stress(args).exits(code);
        shard(&sandbox, 1, 1, &args).exits(code);
        let shards = [1, 2, 3, 4].map(|index| shard(&sandbox, index, 4, &args).exits(0).stdout);
        for note in ["no scenario ran", "the `"] {
            let note = format!("Note: in this shard, {note}");
            assert!(shards.concat().contains(&note), "{shards:#?}");
        }
        let merged = sandbox
            .hsa_stress(["report", "1", "2", "3", "4"])
            .exits(code);
        let problem = format!("Problem: the `{check}` check is required");
        assert_eq!(merged.stdout.contains(&problem), code != 0, "{merged}");
    }
}

#[test]
fn a_resubmitted_slurm_index_runs_the_same_shard_into_the_same_folder() {
    let sandbox = Sandbox::new();
    sandbox.script("hsa-stress", r#"echo "$@""#);
    let task = |job, tasks, args: &[&str]| {
        let mut script = Command::new("/bin/sh");
        script
            .arg(repository("ci/templates/slurm-array.sh"))
            .args(args);
        script.env("PATH", sandbox.root()).envs([
            ("SLURM_ARRAY_JOB_ID", job),
            ("SLURM_ARRAY_TASK_COUNT", tasks),
            ("SLURM_ARRAY_TASK_ID", "3"),
        ]);
        script.exits(0).stdout
    };
    let first = task("70", "4", &[]);
    assert!(
        first.ends_with("--shard 3/4 --out shards-70/3\n"),
        "{first}"
    );
    assert_eq!(task("71", "1", &["70"]), first);
}

#[test]
fn templates_ask_for_their_resources_and_set_nothing_for_other_jobs() {
    let template = |name| fs::read_to_string(repository("ci/templates").join(name)).unwrap();
    for (name, requests) in [
        (
            "slurm-array.sh",
            ["#SBATCH --cpus-per-task=", "#SBATCH --mem="],
        ),
        ("kubernetes-job.yaml", [" cpu: ", " memory: "]),
    ] {
        assert!(
            requests
                .iter()
                .all(|request| template(name).contains(request)),
            "{name}"
        );
    }
    // An included file shares its top level with the pipeline that includes it.
    for line in template("gitlab.yml").lines() {
        let is_ours = line.trim_start_matches('.').starts_with("hsa-stress");
        assert!(
            is_ours || line.is_empty() || line.starts_with([' ', '#']),
            "{line}"
        );
    }
}
