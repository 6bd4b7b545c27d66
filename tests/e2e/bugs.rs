//! One bug is one report: in a run's output and in `known`.

use std::fs;

use crate::planted::Planted;
use crate::support::{Run, Sandbox, repository};

mod triage;

pub use triage::INIT_ABORTS;

/// Two faults that both leak address space in `HOST_BLOCK`.
const TWO_LEAKS: &str = "leaks-once,guard-page-leak";
const HOST_BLOCK: &str = "steps = [{ op = 'alloc', name = 'a', agent = 'cpu', size = '4 MiB' }]";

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
        let mut run = planted.hsa_stress("run", "ranges-stay");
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
    let (sandbox, faults) = (&planted.sandbox, TWO_LEAKS);
    let entry = "[[failure]]\nid = 'table'\nversions = '6.3'\nreason = 'It stays.'
        signature = 'leak/hsa_amd_memory_pool_allocate/host/address-space'";
    sandbox.write("s.toml", HOST_BLOCK);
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
