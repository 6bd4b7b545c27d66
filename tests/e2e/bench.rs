//! `bench`, and `compare` on what it writes.

use std::collections::BTreeSet;

use hsa_stress_report::bench::Timings;
use hsa_stress_scenario::Call;

use crate::planted::Planted;
use crate::support::{Run, Sandbox};

const BRIEF: [&str; 4] = ["--sizes=4K", "--live=0", "--threads=1", "--rounds=1"];

#[test]
fn each_call_is_timed_under_every_combination() {
    let sandbox = Sandbox::new();
    let grid = ["--sizes=4K,4 MiB,4096", "--live=0,5", "--threads=1,2"];
    let mut bench = sandbox.hsa_stress(["bench", "--rounds=1", "--out=a"]);
    bench.args(grid).exits(0).says("not a GPU").says("p99");

    let timings = Timings::load(&sandbox.path("a/bench.json")).unwrap();
    let mut calls = vec![Call::RegionAllocate, Call::RegionFree];
    calls.extend([Call::PoolAllocate, Call::PoolFree, Call::Lock, Call::Unlock]);
    if timings.stack.facts["runtime.features"].contains("vmem") {
        calls.extend([Call::Reserve, Call::Create, Call::Map, Call::SetAccess]);
        calls.extend([Call::Unmap, Call::Release, Call::Unreserve]);
    }
    for call in calls {
        let benchmarks = timings.rows.iter().map(|row| &row.benchmark);
        let benchmarks = benchmarks.filter(|benchmark| benchmark.call == call);
        let seen = BTreeSet::from_iter(benchmarks.map(|c| (c.size_bytes, c.live, c.threads)));
        assert_eq!(seen.len(), 8, "{call}: {seen:?}");
    }
    for all in timings.rows.iter().map(|row| row.overall()) {
        assert!(all.samples >= 16 && all.median_ns > 0);
        assert!(all.median_ns <= all.p99_ns && all.p99_ns <= all.worst_ns);
    }
}

#[test]
fn a_free_that_slows_as_blocks_add_up_is_a_slowdown() {
    let planted = Planted::around(None);
    for (fault, out) in [("", "--out=a"), ("slow-free", "--out=b")] {
        let grid = ["--sizes=4K", "--live=500", "--threads=1", "--rounds=3"];
        planted
            .hsa_stress("bench", fault)
            .args(grid)
            .arg(out)
            .exits(0);
    }
    let sandbox = &planted.sandbox;
    let compared = sandbox
        .hsa_stress(["compare", "a", "b", "--html=page.html"])
        .exits(1);
    let slower = compared.stdout.split_once("Slower\n").unwrap().1;
    assert!(slower.contains("hsa_amd_memory_pool_free"), "{compared}");
    compared.never_says("devices differ");
    assert!(
        sandbox
            .read("page.html")
            .contains("<td>hsa_amd_memory_pool_free")
    );
    sandbox
        .hsa_stress(["compare", "b", "b"])
        .exits(0)
        .says("No slowdown");
}

#[test]
fn compare_says_what_it_cannot_be_trusted_on() {
    let sandbox = Sandbox::new();
    for (device, out) in [("emulated", "a"), ("emulated:small-bar", "b")] {
        let mut bench = sandbox.hsa_stress(["bench", "--device", device, "--out", out]);
        bench.args(BRIEF).exits(0);
    }
    let compare = |b| sandbox.hsa_stress(["compare", "a", b]);
    compare("b")
        .exits(125)
        .says("The devices differ")
        .says("3 rounds");
    compare("nowhere")
        .exits(2)
        .says("nowhere holds no bench.json");
    sandbox.write("b/bench.json", &sandbox.read("a/bench.json")[..200]);
    compare("b").exits(2).says("is damaged");
}

#[test]
fn what_cannot_be_timed_is_named() {
    let bench = |option| {
        let mut command = crate::support::hsa_stress(["bench", option]);
        command.args(&BRIEF[1..]);
        command
    };
    bench("--sizes=3000").exits(2).says("a power of two");
    let too_large = bench("--sizes=1024GiB").run();
    assert_ne!(too_large.code, Some(0));
    too_large.says("Not measured in full: cpu fine pool, live 0, threads 1");
}
