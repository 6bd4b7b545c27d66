//! One bug is one report: in a run's output, in `triage`, `known` and `compare`.

use std::fs;

use hsa_stress_report::Results;

use crate::causes::KV_CACHE;
use crate::planted::Planted;
use crate::support::{Run, Sandbox, has_left_archive, releases, repository};

const VMEM_LEAK: &str = "leak-vram-vmem-map-cpu-mapping-late";

// The faults that only this module tests.
pub const INIT_ABORTS: &str = "init-aborts";
pub const RANGES_STAY: &str = "ranges-stay";

fn bug_folders(sandbox: &Sandbox, results: &str) -> Vec<String> {
    let entries = fs::read_dir(sandbox.path(results).join("bugs")).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

/// Each pair has one symptom in common, or one call, and is met in one trial and apart.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn two_planted_faults_in_one_run_stay_two_bugs() {
    const MAPPED: &str = "{ op = 'reserve', name = 'r', size = '64 MiB' },
        { op = 'create', name = 'h', size = '8 MiB', count = 8 }, { op = 'map', name = 'm', handle = 'h', at = 'r' }";
    const UNMAPPED: &str = "{ op = 'unmap', name = 'm' }, { op = 'release', name = 'h' }";
    let host =
        |size| format!("{{ op = 'alloc', name = 'a', agent = 'cpu', size = '{size}', count = 4 }}");
    let vram = "{ op = 'alloc', name = 'v', size = '4 MiB', count = 32 }".to_owned();
    let granted = format!(
        "{MAPPED}, {{ op = 'set-access', name = 'm', access = {{ gpu = 'rw' }} }}, {UNMAPPED}"
    );
    let handles = "{ op = 'create', name = 'h', size = '8 MiB', count = 8 }".to_owned();
    #[rustfmt::skip]
    let pairs = [
        ("leaks-once,guard-page-leak", [host("4 KiB"), host("3 MiB").replace(", count = 4", "")], ["allocate-anonymous-mapping", "allocate-shared-anonymous-mapping"]),
        ("rare-vram-leak,freed-at-unreserve", [vram.clone(), format!("{MAPPED}, {UNMAPPED}, {{ op = 'unreserve', name = 'r' }}, {vram}")], ["allocate-kfd-handle", "create-kfd-handle-late"]),
        ("double-charge,release-dropped", [handles.clone(), format!("{{ op = 'alloc', name = 'a', size = '64 MiB' }}, {{ op = 'free', name = 'a' }}, {handles}")], ["cost-vram-memory-pool-allocate-kfd-handle", "create-kfd-handle"]),
        ("rare-vram-leak,guard-page-leak", [vram, host("4 KiB")], ["allocate-shared-anonymous-mapping", "allocate-kfd-handle"]),
        ("access-leaks-dmabuf,freed-at-unreserve", [granted.clone(), format!("{MAPPED}, {UNMAPPED}")], ["create-kfd-handle-late", "set-access-dmabuf"]),
        ("access-leaks-dmabuf,release-dropped", [granted, handles], ["create-kfd-handle", "set-access-dmabuf"]),
    ];
    let planted = Planted::around(Some("6.3.3"));
    for (faults, scenarios, endings) in pairs {
        for (name, steps) in ["one.toml", "two.toml"].iter().zip(&scenarios) {
            planted.sandbox.write(name, format!("steps = [{steps}]"));
        }
        let mut run = planted.hsa_stress("run", faults);
        let ran = run.args(["one.toml", "two.toml", "--out=out"]).exits(1);
        let names = bug_folders(&planted.sandbox, "out");
        let has = |ending| names.iter().any(|name| name.ends_with(ending));
        assert!(
            names.len() == 2 && endings.into_iter().all(has),
            "{faults}: {ran}"
        );
        ran.says("2 new bugs; ");
    }
}

const CYCLES: &str = "steps = [{ op = 'alloc', name = 'a', size = '64 MiB' },
    { op = 'alloc', name = 'p', via = 'system', size = '4 KiB' }, { op = 'lock', name = 'p' },
    { op = 'reserve', name = 'r', size = '64 MiB' }, { op = 'repeat', times = 8, steps = [
      { op = 'create', name = 'h', size = '64 MiB' }, { op = 'map', name = 'm', handle = 'h', at = 'r' },
      { op = 'set-access', name = 'm', access = { gpu = 'rw' } },
      { op = 'unmap', name = 'm' }, { op = 'release', name = 'h' } ] }]";

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn faults_that_move_one_counter_in_one_trial_stay_apart() {
    let bugs = [
        ("access-leaks-dmabuf", "leak-vram-vmem-set-access-dmabuf"),
        ("double-charge", "cost-vram-memory-pool-allocate-kfd-handle"),
        ("freed-at-unreserve", "vmem-handle-create-kfd-handle-late"),
        ("lock-leaks-descriptor", "memory-lock-descriptor"),
        ("release-dropped", "vmem-handle-create-kfd-handle"),
    ];
    let planted = Planted::around(Some("6.3.3"));
    planted.sandbox.write("s.toml", CYCLES);
    // The first and the third hold the very same buffers, so no late release is to be seen.
    let pairs = (0..bugs.len()).flat_map(|b| (0..b).map(move |a| [a, b]));
    for pair in pairs.filter(|&it| it != [0, 2]) {
        let [(first, a), (second, b)] = pair.map(|index| bugs[index]);
        let mut run = planted.hsa_stress("run", &format!("{first},{second}"));
        let ran = run.args(["s.toml", "--out=out"]).exits(1);
        let names = bug_folders(&planted.sandbox, "out");
        let has = |ending| names.iter().any(|name| name.ends_with(ending));
        assert!(names.len() == 2 && has(a) && has(b), "{ran}");
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn one_fault_is_the_same_bugs_however_its_steps_are_written() {
    let reserve = |name, keys| format!("{{ op = 'reserve', name = '{name}', size = {keys} }}");
    let create = |name, count| {
        format!("{{ op = 'create', name = '{name}', size = '64 MiB', count = {count} }}")
    };
    let map = |handle, at| {
        format!("{{ op = 'map', name = 'in-{at}', handle = '{handle}', at = '{at}' }}")
    };
    let (plain, aligned) = ("'128 MiB'", "'128 MiB', align = '2 MiB'");
    #[rustfmt::skip]
    let scenarios = [
        vec![reserve("r", plain), create("h", 2), map("h", "r")],
        vec![reserve("r", plain), reserve("s", plain), create("h", 2), map("h[0]", "r"), map("h[1]", "s")],
        vec![reserve("r", plain), reserve("s", aligned), create("g", 1), create("h", 1), map("g", "r"), map("h", "s")],
    ];
    let planted = Planted::around(Some("6.3.3"));
    let bugs = scenarios.map(|steps| {
        let text = format!("checks = ['leak']\nsteps = [{}]", steps.join(",\n"));
        planted.sandbox.write("s.toml", text);
        let mut run = planted.hsa_stress("run", RANGES_STAY);
        run.args(["s.toml", "--out=out"]).exits(1);
        let names = bug_folders(&planted.sandbox, "out").into_iter();
        Vec::from_iter(names.map(|it| it.replace("reserve-align", "reserve")))
    });
    let of_vram = bugs[0].iter().filter(|it| it.starts_with("leak-vram"));
    assert_eq!(of_vram.count(), 1, "{bugs:#?}");
    assert!(bugs.iter().all(|it| *it == bugs[0]), "{bugs:#?}");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_leak_that_was_found_beside_another_can_be_known() {
    let planted = Planted::around(Some("6.3.3"));
    let (sandbox, faults) = (&planted.sandbox, "leaks-once,guard-page-leak");
    let steps = "steps = [{ op = 'alloc', name = 'a', agent = 'cpu', size = '4 MiB' }]";
    let entry = "[[failure]]\nid = 'table'\nversions = '6.3'\nreason = 'It stays.'
        signature = 'leak/hsa_amd_memory_pool_allocate/host/address-space'";
    sandbox.write("s.toml", steps);
    sandbox.write("mine.toml", entry);
    for (known, says) in [("none", "2 new bugs; "), ("mine.toml", "1 new bug; ")] {
        let mut run = planted.hsa_stress("run", faults);
        run.args(["s.toml", "--known-failures", known])
            .exits(1)
            .says(says)
            .says("another leak may be part of that");
    }
}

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
    let (sandbox, faults) = (&planted.sandbox, "leaks-once,guard-page-leak");
    let steps = "steps = [{ op = 'alloc', name = 'a', agent = 'cpu', size = '4 MiB' }]";
    sandbox.write("s.toml", steps);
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
fn a_fault_in_many_trials_is_one_bug_in_every_output() {
    let planted = Planted::around(None);
    let steps = "matrix = { size = ['4 KiB', '8 KiB', '12 KiB'] }
        steps = [{ op = 'alloc', name = 'a', agent = 'cpu', size = '$size' }]";
    let sandbox = &planted.sandbox;
    sandbox.write("s.toml", steps);
    let mut run = planted.hsa_stress("run", "guard-page-leak");
    let ran = run
        .args(["s.toml", "--out=out"])
        .env("GITHUB_ACTIONS", "true")
        .exits(1);
    ran.says("1 new bug; 3 failed").says("seen in: 3 scenarios");
    for once in ["FAIL ", "\nBug leak-", "::error "] {
        assert_eq!(ran.stdout.matches(once).count(), 1, "{once}: {ran}");
    }
    let page = sandbox.read("out/report.html");
    assert_eq!(page.matches(r#"<article class="card bad">"#).count(), 1);
    assert!(page.contains("above what is allowed") && page.contains(r#"<polygon class="over""#));
    let [name] = &bug_folders(sandbox, "out")[..] else {
        panic!("{ran}")
    };
    let report = sandbox.read(&format!("out/bugs/{name}/bug-report.md"));
    let title = "# A leak of address space: a shared anonymous mapping made by hsa_amd_memory_pool_allocate";
    assert!(report.starts_with(title), "{report}");

    // An entry from `known` excuses it there, and nowhere else.
    for extend in [&[][..], &["--extend"]] {
        let list = sandbox
            .hsa_stress(["known", "out"])
            .args(extend)
            .exits(0)
            .stdout;
        assert_eq!(list.contains("fill-writes-low-byte"), extend.is_empty());
        sandbox.write("mine.toml", list);
        sandbox.hsa_stress(["check", "mine.toml"]).exits(0);
        let again = |fault, file| {
            let mut run = planted.hsa_stress("run", fault);
            run.args([file, "--known-failures=mine.toml"]).run()
        };
        let excused = again("guard-page-leak", "s.toml");
        assert_eq!(excused.says(name).code, Some(0));
        let built_in = again("", "copy/fill-host[value=0x11223344]");
        assert_eq!(built_in.says("fill-writes-low-byte").code, Some(0));
        sandbox.write("other.toml", steps);
        assert_eq!(again("guard-page-leak", "other.toml").code, Some(1));
    }
}

#[test]
fn known_prints_the_built_in_list() {
    let sandbox = Sandbox::new();
    let list = fs::read_to_string(repository("scenarios/known-failures.toml")).unwrap();
    assert_eq!(sandbox.hsa_stress(["known"]).exits(0).stdout, list);
    sandbox
        .hsa_stress(["known", "absent"])
        .exits(2)
        .says("holds no results");
    sandbox.write("mine.toml", "extends = 'builtin'");
    sandbox
        .hsa_stress(["check", "mine.toml"])
        .exits(2)
        .says("built-in");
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

#[test]
#[ignore = "needs ROCr 6.4.3 and 7.2.4"]
fn a_green_suite_is_quiet_and_two_releases_compare_on_one_screen() {
    if has_left_archive("6.4.3") || has_left_archive("7.2.4") {
        return;
    }
    let sandbox = Sandbox::new();
    for release in ["6.4.3", "7.2.4"] {
        let ran = sandbox
            .hsa_stress(["run", "--runtime", release, "--out", release])
            .exits(0);
        assert!(
            ran.stdout.lines().count() + ran.stderr.lines().count() <= 40,
            "{ran}"
        );
        for bug in Results::load(&sandbox.path(release)).unwrap().bugs() {
            assert_eq!(ran.stdout.matches(&format!("- {} ", bug.name)).count(), 1);
        }
    }
    let ran = sandbox.hsa_stress(["compare", "6.4.3", "7.2.4"]).exits(1);
    assert!(ran.stdout.lines().count() <= 24, "{ran}");
    assert_eq!(ran.stdout.matches("unmap-keeps-memory").count(), 1);
}

#[test]
fn verbose_gives_each_trial_a_line_and_a_long_run_shows_progress_in_a_log() {
    let sandbox = Sandbox::new();
    let run = ["run", "smoke/allocation"];
    sandbox
        .hsa_stress(run)
        .exits(0)
        .never_says("smoke/allocation (");
    sandbox
        .hsa_stress(run)
        .arg("--verbose")
        .exits(0)
        .says("smoke/allocation (");
    let slow =
        "checks = ['status']\nsteps = [{ op = 'repeat', for = '11s', steps = [{ op = 'query' }] }]";
    sandbox.write("slow.toml", slow);
    let ran = sandbox.hsa_stress(["run", "slow.toml"]).exits(0);
    assert!(
        ran.stderr.contains(" s] 0 of 1 done; running slow\n"),
        "{ran}"
    );
}
