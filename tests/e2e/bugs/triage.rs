//! `triage`, `shrink` and `bisect` follow one bug, and take no other for it.

use std::fs;

use super::{CYCLES, HOST_BLOCK, TWO_LEAKS, bug_folders};
use crate::causes::KV_CACHE;
use crate::planted::Planted;
use crate::support::{Run, Sandbox, has_left_archive, releases};

const VMEM_LEAK: &str = "leak-vram-vmem-map-cpu-mapping-late";

/// The fault that only this module tests.
pub const INIT_ABORTS: &str = "init-aborts";

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_runtime_whose_other_leak_may_hide_the_bug_is_neither_good_nor_bad() {
    let [old, new] =
        ["release-dropped", "freed-at-unreserve"].map(|it| Planted::always(Some("6.3.3"), it));
    let steps = "steps = [{ op = 'reserve', name = 'r', size = '64 MiB' },
        { op = 'create', name = 'h', size = '8 MiB', count = 8 }, { op = 'map', name = 'm', handle = 'h', at = 'r' },
        { op = 'unmap', name = 'm' }, { op = 'release', name = 'h' }]";
    new.sandbox.write("s.toml", steps);
    new.hsa_stress("run", "")
        .args(["s.toml", "--out=out"])
        .exits(1);
    let mut triage = new
        .sandbox
        .hsa_stress(["triage", "out", "--shrink-time=0s", "6.3.3"]);
    triage
        .args([&old.library, &new.library])
        .exits(0)
        .says(&format!("first bad: {}", new.library.display()));
    let report = new
        .sandbox
        .read("out/bugs/leak-vram-vmem-handle-create-kfd-handle-late/bug-report.md");
    let skipped = "planted.so: skipped (another bug may hide it: ";
    assert!(
        report.contains(skipped) && report.contains("last good: 6.3.3"),
        "{report}"
    );
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn triage_knows_a_leak_alone_and_beside_another() {
    let faults = ["release-dropped", "release-dropped,access-leaks-dmabuf"];
    let [alone, both] = faults.map(|it| Planted::always(Some("6.3.3"), it));
    for (old, new) in [(&alone, &both), (&both, &alone)] {
        new.sandbox.write("s.toml", CYCLES);
        new.hsa_stress("run", "")
            .args(["s.toml", "--out=out"])
            .exits(1);
        let bug = "--bug=leak-vram-vmem-handle-create-kfd-handle";
        let mut triage =
            new.sandbox
                .hsa_stress(["triage", "out", bug, "--shrink-time=0s", "6.3.3"]);
        triage
            .args([&old.library, &new.library])
            .exits(0)
            .says(&format!("first bad: {}", old.library.display()));
    }
}

#[test]
fn a_runtime_that_aborts_as_it_starts_gets_a_program_and_stops_no_bisection() {
    let [broken, faulty] = [INIT_ABORTS, "interior-base"].map(|it| Planted::always(None, it));
    let sandbox = &broken.sandbox;
    sandbox.write(
        "s.toml",
        "steps = [{ op = 'alloc', name = 'a', size = '4 MiB' }]",
    );
    broken
        .hsa_stress("run", "")
        .args(["s.toml", "--out=out"])
        .exits(3);
    let ran = sandbox.hsa_stress(["triage", "out"]).exits(0);
    ran.says("hsa_init dies of SIGABRT")
        .says("the program exits 1");

    let mut bisect = sandbox.hsa_stress(["bisect", "s.toml", "--signature=query/*/*/wrong-base"]);
    bisect
        .args([&broken.library, &faulty.library])
        .exits(1)
        .says("skipped (")
        .says(&format!("first bad: {}", faulty.library.display()));
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn triage_takes_apart_two_leaks_of_one_trial() {
    let planted = Planted::around(Some("6.3.3"));
    let (sandbox, faults) = (&planted.sandbox, TWO_LEAKS);
    sandbox.write("s.toml", HOST_BLOCK);
    planted
        .hsa_stress("run", faults)
        .args(["s.toml", "--out=out"])
        .exits(1);
    let mut triage = sandbox.hsa_stress(["triage", "out"]);
    triage
        .env("HSA_STRESS_PLANTED", faults)
        .exits(0)
        .says("Finished 2 of 2");
    for (name, kind) in bug_folders(sandbox, "out")
        .iter()
        .zip(["private", "shared"])
    {
        let report = sandbox.read(&format!("out/bugs/{name}/bug-report.md"));
        assert!(
            report.contains(&format!("\na {kind} anonymous mapping holds it")),
            "{report}"
        );
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_new_leak_with_the_signature_of_a_known_one_is_told_from_it() {
    if has_left_archive("7.2.4") {
        return;
    }
    let planted = Planted::around(Some("7.2.4"));
    let (sandbox, fault) = (&planted.sandbox, "freed-at-unreserve");
    let steps = "steps = [{ op = 'reserve', name = 'r', size = '64 MiB' }, { op = 'create', name = 'h', size = '64 MiB' },
        { op = 'map', name = 'm', handle = 'h', at = 'r' }]";
    sandbox.write("s.toml", steps);
    planted
        .hsa_stress("run", "")
        .args(["s.toml", "--out=a"])
        .exits(0);
    planted
        .hsa_stress("run", fault)
        .args(["s.toml", "--out=b"])
        .exits(1);
    sandbox
        .hsa_stress(["compare", "a", "b"])
        .exits(1)
        .says("New in B\n  - leak-vram-vmem-handle-create");
    let shrunk = planted.hsa_stress("shrink", fault).arg("s.toml").exits(0);
    sandbox.write(
        "small.toml",
        &shrunk.says("vram without stale-mapping").stdout,
    );
    let mut bisect = sandbox.hsa_stress(["bisect", "small.toml", "7.2.4", "./planted.so"]);
    bisect
        .env("HSA_STRESS_PLANTED", fault)
        .exits(1)
        .says("first bad: ./planted.so");
}

#[test]
fn triage_keeps_the_time_limit_of_the_run() {
    let planted = Planted::around(None);
    let steps = "steps = [{ op = 'alloc', name = 'a', agent = 'cpu', size = '4 KiB' },
        { op = 'repeat', times = 500, steps = [{ op = 'allow-access', name = 'a', agents = 'gpu' }] }]";
    planted.sandbox.write("s.toml", steps);
    planted
        .hsa_stress("run", "hang")
        .args(["s.toml", "--timeout=2s", "--out=out"])
        .exits(1);
    let mut triage = planted
        .sandbox
        .hsa_stress(["triage", "out", "--shrink-time=0s"]);
    triage
        .env("HSA_STRESS_PLANTED", "hang")
        .env("CC", "no-such-compiler")
        .exits(0);
    let shrunk = planted
        .sandbox
        .read("out/bugs/timeout-agents-allow-access-hung/shrunk.toml");
    assert!(shrunk.contains("timeout = \"2s\""), "{shrunk}");
}

#[test]
fn triage_says_what_it_could_not_do() {
    let planted = Planted::around(None);
    let sandbox = &planted.sandbox;
    sandbox.write(
        "s.toml",
        "steps = [{ op = 'alloc', name = 'a', size = '4 MiB' }]",
    );
    planted
        .hsa_stress("run", "")
        .args(["s.toml", "--out=green"])
        .exits(0);
    sandbox
        .hsa_stress(["triage", "green"])
        .exits(0)
        .says("no new bug");
    planted
        .hsa_stress("run", "interior-base")
        .args(["s.toml", "--out=out"])
        .exits(1);
    let name = "query-pointer-info-wrong-base";
    sandbox
        .hsa_stress(["triage", "out", "--bug=query"])
        .exits(2)
        .says(name);

    // The fault is no longer planted, and the scenario's file has gone.
    fs::remove_file(sandbox.path("s.toml")).unwrap();
    let ran = sandbox.hsa_stress(["triage", "out"]).exits(125);
    ran.says("it did not show again in 10 runs");
    let mut triage = sandbox.hsa_stress(["triage", "out"]);
    triage
        .env("HSA_STRESS_PLANTED", "interior-base")
        .env("CC", "no-such-compiler");
    triage
        .exits(0)
        .says("the program is unproven")
        .never_says("first bad");
    let report = sandbox.read(&format!("out/bugs/{name}/bug-report.md"));
    assert!(report.contains("is unproven") && report.contains("no evidence beyond"));
}

#[test]
#[ignore = "needs ROCr 6.3.3, 6.4.3 and 7.2.4"]
fn the_vmem_leak_goes_from_a_run_to_one_finished_report() {
    if has_left_archive("6.4.3") || has_left_archive("7.2.4") {
        return;
    }
    let sandbox = Sandbox::new();
    let trials = [
        "vmem/large",
        "vmem/cycle",
        "workloads/growing-cache",
        "threads/one-reservation",
    ];
    let mut run = sandbox.hsa_stress([
        "run",
        "--runtime=7.2.4",
        "--known-failures=none",
        "--out=out",
    ]);
    run.args(trials).exits(1);
    let mut leaks = bug_folders(&sandbox, "out");
    leaks.retain(|name| name.starts_with("leak"));
    assert_eq!(leaks, [VMEM_LEAK]);

    let mut triage = sandbox.hsa_stress([
        "triage", "out", "6.3.3", "6.4.3", "7.2.4", "--bug", VMEM_LEAK,
    ]);
    triage.exits(0).says("first bad: 7.2.4");
    let read = |file| sandbox.read(&format!("out/bugs/{VMEM_LEAK}/{file}"));
    let (report, program) = (read("bug-report.md"), read("repro.c"));
    for part in [
        "# A leak of VRAM: a CPU mapping made by hsa_amd_vmem_map outlives",
        "last good: 6.4.3\nfirst bad: 7.2.4\n",
        "a CPU mapping holds it, made by hsa_amd_vmem_map on line 10;",
        "released only by hsa_amd_vmem_address_free",
        "int main(void)",
        "the program exits 1 on ROCm 7.2.4 (Debian) on emulated:radeon\nBUG",
        "the program exits 0 on ROCm 6.4.3",
        "runtime.sha256",
    ] {
        assert!(report.contains(part), "{part}: {report}");
    }
    assert!(
        read("shrunk.toml")
            .lines()
            .nth(9)
            .unwrap()
            .contains(r#"op = "map""#)
    );
    assert!(program.lines().count() <= 120, "{program}");
    for (release, code) in [("7.2.4", 1), ("6.4.3", 0)] {
        let built = sandbox.compile_c("repro", &program, Some(release));
        sandbox
            .hsa_stress(["emulate", "--runtime", release])
            .arg(built)
            .exits(code);
    }
}

#[test]
#[ignore = "needs every release"]
fn a_shrunk_file_keeps_its_leak_and_bisect_follows_it() {
    if has_left_archive("7.2.4") {
        return;
    }
    let sandbox = Sandbox::new();
    // Without the last two steps, the leak shows in the clean-up.
    let unfinished = "steps = [{ op = 'reserve', name = 'kv', size = '256 MiB' },
        { op = 'create', name = 'pages', size = '256 MiB' },
        { op = 'map', name = 'view', handle = 'pages', at = 'kv' }]";
    for text in [unfinished, KV_CACHE] {
        sandbox.write("kv.toml", text);
        let shrunk = sandbox
            .hsa_stress(["shrink", "kv.toml", "--runtime=7.2.4"])
            .exits(0);
        let steps = r#"
  { op = "reserve", name = "kv", size = "256 MiB" },
  { op = "create", name = "pages", size = "256 MiB" },
  { op = "map", name = "view", handle = "pages", at = "kv" },
  { op = "unmap", name = "view" },
  { op = "release", name = "pages" },
]"#;
        shrunk.says("actual:   256 MiB of VRAM stayed").says(steps);
        sandbox.write("small.toml", &shrunk.stdout);
    }
    let ran = sandbox
        .hsa_stress(["bisect", "small.toml"])
        .args(releases())
        .exits(1);
    assert!(ran.stdout.ends_with("\nfirst bad: 7.2.4\n"), "{ran}");
    // Other defects show there, and none is taken for its subject.
    let ran = sandbox
        .hsa_stress(["repro", "small.toml", "--runtime=6.3.3", "--tries=1"])
        .exits(125);
    ran.says("the signature that its description names");
}
