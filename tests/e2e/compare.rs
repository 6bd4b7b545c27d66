//! `compare`, on real runs.

use crate::results::mixed_set;
use crate::support::{Run, Sandbox};

#[test]
fn two_runs_of_one_stack_do_not_differ() {
    let sandbox = mixed_set();
    for out in ["--out=a", "--out=b"] {
        sandbox
            .hsa_stress(["set", "smoke/allocation", out])
            .exits(1);
    }
    (sandbox.hsa_stress(["compare", "a", "b"]).exits(0))
        .says("The stacks are the same")
        .says("No regression: 3 the same, 1 run on neither side")
        .says("not hardware");
}

#[test]
fn a_larger_gpu_shows_as_a_regression_and_as_another_status() {
    let sandbox = Sandbox::new();
    let small = "{ op = 'alloc', name = 'small', size = 1 }";
    let large = "op = 'alloc', name = 'large', size = '1 GiB'";
    let refused = "expect = ['OUT_OF_RESOURCES', 'INVALID_ALLOCATION']";
    let either = "expect = ['SUCCESS', 'OUT_OF_RESOURCES', 'INVALID_ALLOCATION']";
    let steps = |last| format!("checks = ['status']\nsteps = [\n{small},\n{{ {last} }},\n]");
    sandbox.write("set/must.toml", steps(format!("{large}, {refused}")));
    sandbox.write("set/may.toml", steps(format!("{large}, {either}")));
    sandbox
        .hsa_stress(["set", "--out=a", "--device=emulated:tiny"])
        .exits(0);
    sandbox.hsa_stress(["set", "--out=b"]).exits(1);

    (sandbox
        .hsa_stress(["compare", "a", "b", "--verbose"])
        .exits(1))
    .says("emulator.gpu.vram")
    .says("Newly failing\n  - must: passed -> failed\n    first diverges at line 4")
    .says("Changed\n  - may: passed -> passed\n    first diverges at line 4")
    .says("B: returned SUCCESS");
    sandbox
        .hsa_stress(["compare", "b", "a"])
        .exits(0)
        .says("1 fixed, 1 changed");

    sandbox
        .hsa_stress(["report", "a", "b", "--out=both"])
        .exits(1);
    sandbox
        .hsa_stress(["compare", "a", "both"])
        .exits(2)
        .says("both holds results of 2 stacks");
}

#[test]
#[ignore = "needs releases 6.0.2 and 6.1.0"]
fn a_known_failure_that_a_release_brought_is_a_regression() {
    let sandbox = Sandbox::new();
    for release in ["6.0.2", "6.1.0"] {
        sandbox
            .hsa_stress(["exhaustion/second-handle", "--device=emulated:tiny"])
            .args(["--runtime", release, "--out", release])
            .exits(0);
    }
    (sandbox.hsa_stress(["compare", "6.0.2", "6.1.0"]).exits(1))
        .says("New in B\n  - create-returns-no-handle: ");
    (sandbox
        .hsa_stress(["compare", "6.0.2", "6.1.0", "--verbose"])
        .exits(1))
    .says("(known: create-returns-no-handle)")
    .says("runtime.sha256")
    .says("libhsakmt.sha256")
    .says("Newly failing\n  - exhaustion/second-handle");
}
