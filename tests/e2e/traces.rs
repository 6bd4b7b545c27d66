//! rocprofv3's traces: writing one with `run --trace`, importing it, and streaming it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use crate::planted::Planted;
use crate::support::{Run, Sandbox};

const HEADER: &str = r#""Kind","Operation","Agent_Id","Allocation_Size","Address","Correlation_Id","Start_Timestamp","End_Timestamp""#;

struct Row {
    operation: String,
    agent: String,
    size: u64,
    address: u64,
    id: u64,
    start: u64,
    end: u64,
}

/// Reads a trace that we wrote, demanding the exact form.
fn rows(text: &str) -> Vec<Row> {
    assert_eq!(text.lines().next(), Some(HEADER));
    let row = |line: &str| {
        let cells: [&str; 8] = Vec::from_iter(line.split(',')).try_into().unwrap();
        let text = |n: usize| {
            cells[n]
                .strip_prefix('"')
                .unwrap()
                .strip_suffix('"')
                .unwrap()
        };
        let number = |n: usize| cells[n].parse().unwrap();
        assert_eq!(text(0), "MEMORY_ALLOCATION");
        Row {
            operation: text(1)
                .strip_prefix("MEMORY_ALLOCATION_")
                .unwrap()
                .to_owned(),
            agent: text(2).to_owned(),
            size: number(3),
            address: u64::from_str_radix(text(4).strip_prefix("0x").unwrap(), 16).unwrap(),
            id: number(5),
            start: number(6),
            end: number(7),
        }
    };
    text.lines().skip(1).map(row).collect()
}

/// A trace that allocates `sizes` on the GPU, with up to `live` at once.
fn trace(sizes: impl IntoIterator<Item = u64>, live: u64) -> String {
    let mut text = format!("{HEADER}\n");
    for (size, n) in sizes.into_iter().zip(0..) {
        let address = (n % live + 1) << 32;
        if n >= live {
            writeln!(text, "MEMORY_ALLOCATION,FREE,,0,{address:#x},1,{n},{n}").unwrap();
        }
        writeln!(
            text,
            "MEMORY_ALLOCATION,ALLOCATE,Agent 1,{size},{address:#x},1,{n},{n}"
        )
        .unwrap();
    }
    text
}

#[test]
fn our_trace_passes_the_checks_of_rocprofiler_sdk() {
    let sandbox = Sandbox::new();
    sandbox
        .hsa_stress(["run", "smoke/allocation", "--trace", "t.csv"])
        .exits(0);
    let rows = rows(&sandbox.read("t.csv"));
    let (mut sizes, mut agents, mut live, mut frees) =
        (BTreeMap::new(), BTreeSet::new(), BTreeSet::new(), 0);
    for row in &rows {
        assert!(0 < row.start && row.start < row.end);
        assert!(row.id > 0);
        if row.operation == "ALLOCATE" {
            *sizes.entry(row.size).or_insert(0) += 1;
            agents.insert(
                row.agent
                    .strip_prefix("Agent ")
                    .unwrap()
                    .parse::<u32>()
                    .unwrap(),
            );
            assert!(row.address != 0 && live.insert(row.address));
        } else {
            assert_eq!((&*row.operation, &*row.agent, row.size), ("FREE", "", 0));
            assert!(live.remove(&row.address));
            frees += 1;
        }
    }
    assert_eq!(sizes, BTreeMap::from([(1024, 6), (2048, 9)]));
    assert_eq!((frees, agents.len()), (15, 2));
}

/// Runs `steps`, then its trace as imported and as streamed, and compares the three traces.
fn round_trip(steps: &str, options: &[&str], length: usize) {
    let sandbox = Sandbox::new();
    let run = |input: &str, output: &str| {
        sandbox
            .hsa_stress(["run", input, "--trace", output])
            .args(options)
            .exits(0);
        // Addresses differ between runs, so a free is known by the row of its allocation.
        let mut made = BTreeMap::new();
        let calls = rows(&sandbox.read(output)).into_iter().enumerate();
        Vec::from_iter(calls.map(|(index, row)| {
            if row.size > 0 {
                made.insert(row.address, index);
            }
            (row.operation, row.agent, row.size, made[&row.address])
        }))
    };
    sandbox.write("first.toml", format!("steps = [{steps}]"));
    let first = run("first.toml", "first.csv");
    assert_eq!(first.len(), length);

    let imported = sandbox.hsa_stress(["import", "first.csv"]).exits(0);
    imported.never_says("guessed");
    sandbox.write("imported.toml", &imported.stdout);
    assert_eq!(run("imported.toml", "second.csv"), first);
    assert_eq!(run("first.csv", "third.csv"), first);
}

#[test]
fn our_trace_imports_back_to_the_same_allocations() {
    let steps = r#"
        { op = "alloc", name = "host", agent = "cpu", size = [1, 5000], count = 2 },
        { op = "random", times = 60, live = 8, size = { min = 1, max = "3 MiB" }, seed = 1 },
        { op = "free", name = "host", order = "reverse" }"#;
    round_trip(steps, &[], 72);
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn handles_and_agents_of_a_large_machine_import_back() {
    let steps = r#"
        { op = "alloc", name = "near", agent = "cpu", size = 100 },
        { op = "alloc", name = "host", agent = "cpu:1", size = 100 },
        { op = "alloc", name = "first", agent = "gpu", size = 100 },
        { op = "create", name = "handle", agent = "gpu:1", size = "2 MiB", count = 2 },
        { op = "release", name = "handle" },
        { op = "free", name = "first" },
        { op = "free", name = "near" },
        { op = "free", name = "host" }"#;
    round_trip(
        steps,
        &["--runtime", "6.3.3", "--device", "emulated:mi300x-8"],
        10,
    );
}

#[test]
fn several_workers_share_one_trace() {
    let sandbox = Sandbox::new();
    sandbox
        .hsa_stress([
            "run",
            "smoke/allocation",
            "--repeat",
            "3",
            "--trace",
            "t.csv",
        ])
        .exits(0);
    let ids = BTreeSet::from_iter(rows(&sandbox.read("t.csv")).iter().map(|row| row.id));
    assert_eq!(ids.len(), 90);
}

#[test]
fn a_trace_that_cannot_be_written_is_an_error() {
    let sandbox = Sandbox::new();
    let text = trace([4096], 1);
    sandbox.write("t.csv", &text);
    let run = |output| {
        sandbox
            .hsa_stress(["run", "t.csv", "--trace", output])
            .exits(2)
    };
    run("/dev/full").says("/dev/full: cannot write it: No space left");
    run("./t.csv").says("an input of the run");
    assert_eq!(sandbox.read("t.csv"), text);
    let agents = "Node_Id,Agent_Type\n0,CPU\n1,GPU\n";
    sandbox.write("t_agent_info.csv", agents);
    run("t.tsv")
        .says("t_agent_info.csv")
        .says("an input of the run");
    assert_eq!(sandbox.read("t_agent_info.csv"), agents);
}

#[test]
fn a_stream_says_what_it_guessed() {
    let sandbox = Sandbox::new();
    sandbox.write("T.CSV", trace([4096; 10], 3));
    let ran = sandbox.hsa_stress(["run", "T.CSV"]).exits(0);
    ran.says("guessed that agent 1 is gpu")
        .says("3 objects still live");
}

#[test]
fn a_trace_of_the_fourth_gpu_replays_on_a_machine_with_one() {
    let sandbox = Sandbox::new();
    sandbox.write("t.csv", trace([4096; 4], 2).replace("Agent 1", "GPU 3"));
    let ran = sandbox.hsa_stress(["run", "t.csv"]).exits(0);
    ran.says("1 passed").says("replayed gpu:3 as gpu");
}

#[test]
fn a_finding_in_a_stream_has_its_line_and_its_step() {
    let sandbox = Sandbox::new();
    // The recording says that a sound request was refused, and the runtime grants it.
    let recording = r#"{"hsa-stress-recording":1}
        {"process":1,"thread":1,"call":{"alloc":{"place":{"agent":"gpu"},"via":"pool","size":8,"flags":0}}}
        {"process":1,"thread":1,"status":"INVALID_ARGUMENT"}"#;
    sandbox.write("t.jsonl", recording);
    let ran = sandbox.hsa_stress(["run", "t.jsonl"]).exits(1);
    ran.says("t.jsonl:2")
        .says(r#"op = "alloc", name = "block.1", size = 8"#);
}

#[test]
fn a_leak_shows_in_a_stream_and_shrinks_from_the_trace() {
    let (sandbox, planted) = (Sandbox::new(), Planted::around(None));
    let on_host = trace([4096; 8], 3).replace("Agent 1", "Agent 0");
    let file = sandbox.write("t.csv", on_host);
    let command = |command, fault| planted.hsa_stress(command, fault).arg(&file).run();
    command("run", "").says("1 passed");
    // This verdict takes several runs of the steps.
    command("run", "guard-page-leak")
        .says("finding: leak/")
        .says("runs of the steps");
    let shrunk = command("shrink", "guard-page-leak");
    assert_eq!(
        shrunk.stdout.matches("op = \"alloc\"").count(),
        1,
        "{shrunk}"
    );
}

#[test]
fn a_trace_too_large_for_the_gpu_is_skipped_before_it_starts() {
    let sandbox = Sandbox::new();
    sandbox.write("t.csv", trace([100 << 20; 5], 3));
    let ran = sandbox
        .hsa_stress(["run", "t.csv", "--device", "emulated:tiny"])
        .exits(125);
    ran.says("needs 300 MiB of memory on gpu");
}

#[test]
fn every_command_refuses_a_rounded_trace() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "t.csv",
        trace([4096], 1).replace("0x100000000", "1.40341E+14"),
    );
    for command in ["import", "run", "check"] {
        let ran = sandbox.hsa_stress([command, "t.csv"]).exits(2);
        ran.says("t.csv:2:41: the address `1.40341E+14` has been rounded");
    }
}
