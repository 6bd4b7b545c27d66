//! The checks against real releases: what they must find, and what they must leave alone.

use std::collections::BTreeSet;

use hsa_stress_protocol::results::{Outcome, Refuser, Verdict};

use crate::support::{Run, Sandbox, has_left_archive, releases, repository};

/// Runs `args` and returns the outcomes, whatever they are.
fn outcomes(sandbox: &Sandbox, args: &[&str]) -> Vec<Outcome> {
    sandbox.outcomes(sandbox.hsa_stress(["run"]).args(args))
}

/// Runs one scenario's text.
pub fn outcome(text: &str, args: &[&str]) -> Outcome {
    let sandbox = Sandbox::new();
    sandbox.write("case.toml", text);
    outcomes(&sandbox, &[&["case.toml"], args].concat()).remove(0)
}

#[test]
#[ignore = "needs every release"]
fn the_suite_finds_each_defect_on_exactly_the_releases_that_have_it() {
    const VMEM: &str = "6.0.2 6.1.0 6.1.2 6.3.3 6.4.3 7.2.4";
    let all = releases().join(" ");
    #[rustfmt::skip]
    let defects = [
        ("exhaustion/second-handle", "status/hsa_amd_vmem_handle_create/vmem/null-result", "6.1.0 6.1.2"),
        ("vmem/access-across-mappings", "status/hsa_amd_vmem_set_access/vmem/returned-INVALID_ALLOCATION", "6.0.2"),
        ("query/after-free", "query/hsa_amd_pointer_info/vram-fragment/still-live", "5.2.3"),
        ("alloc/around-a-page", "query/hsa_amd_pointer_info/vram-fragment/rounded-size", "5.2.3"),
        ("copy/fill-host", "content/hsa_amd_memory_fill/host/low-byte-fill", &all),
        ("lifecycle/restart", "query/hsa_amd_memory_pool_get_info/host/max-size-changed", &all),
        ("vmem/cpu-access", "access/hsa_amd_vmem_unmap/vmem/hole", "6.0.2 6.1.0 6.1.2 6.3.3 6.4.3"),
        ("vmem/permissions", "query/hsa_amd_vmem_get_access/vmem/past-end", VMEM),
        ("vmem/permissions", "access/hsa_amd_vmem_address_reserve/vmem/allowed", "6.0.2 6.1.0 6.1.2 6.3.3"),
        ("vmem/permissions", "query/hsa_amd_pointer_info/vmem/query-as-base", "7.2.4"),
        ("vmem/memory-returns-at-release", "leak/hsa_amd_vmem_handle_release/vmem/vram", "7.2.4"),
        ("vmem/unregistered", "leak/hsa_amd_vmem_address_free/vmem/address-space", "7.2.4"),
        ("errors/lock-arguments", "status/hsa_amd_memory_lock_to_pool/-/returned-SUCCESS", "7.2.4"),
        ("sharing/ipc-returns[legacy=0]", "leak/hsa_amd_memory_pool_free/vram/vram", "7.2.4"),
        ("driver-errors/queue", "crash/hsa_amd_memory_async_copy/vram-fragment/signal-6", "7.2.4"),
        ("lifecycle/unload", "status/hsa_init/-/returned-OUT_OF_RESOURCES", "6.3.3 6.4.3 7.2.4"),
        ("processes/fork[memory=fine]", "access/fork/host/denied", "5.2.3 6.0.2 6.1.0 6.1.2 6.3.3 6.4.3"),
        ("sharing/dmabuf-parts[offset=100]", "query/hsa_amd_interop_unmap_buffer/shared/still-live", "6.1.0 6.1.2 6.3.3 6.4.3 7.2.4"),
    ];
    let sandbox = Sandbox::new();
    for release in releases() {
        let mut args = vec!["--known-failures=none", "--runtime", release];
        args.extend(BTreeSet::from_iter(defects.iter().map(|defect| defect.0)));
        let outcomes = outcomes(&sandbox, &args);
        for (_, signature, releases) in defects {
            let found = (outcomes.iter()).any(|outcome| outcome.has(signature.parse().unwrap()));
            assert_eq!(
                found,
                releases.contains(release),
                "{signature} on {release}"
            );
        }
    }
}

/// The signatures of all that a scenario's steps show on a release.
fn signatures(steps: &str, release: &str) -> BTreeSet<String> {
    let outcome = outcome(&format!("steps = [{steps}]"), &["--runtime", release]);
    assert!(
        outcome.reason.is_none() && outcome.notes.is_empty(),
        "{outcome:?}"
    );
    let all = outcome.findings.iter();
    all.map(|finding| finding.signature.to_string()).collect()
}

#[test]
#[ignore = "needs ROCr 6.4.3 and 7.2.4"]
fn one_unmap_over_two_mappings_ends_both_or_neither() {
    if has_left_archive("6.4.3") || has_left_archive("7.2.4") {
        return;
    }
    let steps = "{ op = 'reserve', name = 'r', size = '4 MiB' },
        { op = 'create', name = 'h', size = '2 MiB', count = 2 },
        { op = 'map', name = 'v', handle = 'h', at = 'r' },
        { op = 'unmap', name = 'v[0]', size = '4 MiB' },
        { op = 'unreserve', name = 'r' }";
    let statuses = |release| {
        let all = signatures(steps, release).into_iter();
        Vec::from_iter(all.filter(|signature| !signature.starts_with("query/hsa_amd_pointer_info")))
    };
    assert_eq!(statuses("7.2.4"), [""; 0]);
    assert_eq!(
        statuses("6.4.3"),
        ["status/hsa_amd_vmem_unmap/vmem/returned-INVALID_ARGUMENT"]
    );
}

#[test]
#[ignore = "needs every release"]
fn what_releases_do_differently_on_purpose_is_no_finding() {
    let steps = "{ op = 'alloc', name = 'host', size = '8 KiB', agent = 'cpu' },
        { op = 'lock', name = 'host' }, { op = 'unlock', name = 'host' },
        { op = 'alloc', name = 'vram', size = '64 KiB', count = 8, flags = 'uncached', expect = ['SUCCESS', 'INVALID_ARGUMENT'] }";
    for release in releases().into_iter().skip(1) {
        assert_eq!(signatures(steps, release), BTreeSet::new(), "{release}");
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn allow_access_on_a_mapping_may_reach_those_that_follow() {
    let text = "steps = [{ op = 'reserve', name = 'r', size = '8 MiB' },
        { op = 'create', name = 'h', size = '2 MiB', count = 2 },
        { op = 'map', name = 'low', handle = 'h', at = 'r' },
        { op = 'map', name = 'high', handle = 'h', at = 'r', offset = '4 MiB' },
        { op = 'allow-access', name = 'low', agents = 'gpu', expect = 'any' }]";
    for release in ["6.3.3", "6.4.3", "7.2.4"] {
        if !has_left_archive(release) {
            let outcome = outcome(text, &["--runtime", release]);
            let is_green = matches!(outcome.verdict, Verdict::Passed | Verdict::KnownFailure);
            assert!(is_green, "{outcome:?}");
        }
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_freed_address_may_go_to_a_lock() {
    let text = "env = { HSA_USE_SVM = 0 }
        steps = [{ op = 'alloc', name = 'pages', size = '4 KiB', via = 'system' },
        { op = 'alloc', name = 'blocks', size = '4 KiB', agent = 'cpu', count = 8 },
        { op = 'free', name = 'blocks' }, { op = 'lock', name = 'pages' }, { op = 'query', name = 'blocks' }]";
    let outcome = outcome(text, &["--runtime=6.3.3"]);
    assert_eq!(outcome.verdict, Verdict::Passed, "{outcome:?}");
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn memory_that_a_stale_mapping_holds_is_one_finding_with_its_size_and_cause() {
    if has_left_archive("7.2.4") {
        return;
    }
    let text = "checks = ['leak', 'cost']
        steps = [
          { op = 'alloc', name = 'weights', size = '64 MiB' },
          { op = 'reserve', name = 'cache', size = '1 GiB' },
          { op = 'create', name = 'pages', size = '8 MiB', count = 4 },
          { op = 'map', name = 'view', handle = 'pages', at = 'cache' },
          { op = 'unmap', name = 'view[1..4]' },
          { op = 'release', name = 'pages' },
        ]";
    let outcome = outcome(text, &["--runtime=7.2.4"]);
    let finding = &outcome.findings[0];
    assert_eq!((finding.line, outcome.verdict), (8, Verdict::KnownFailure));
    assert!(
        finding.actual.starts_with("24 MiB of VRAM stayed"),
        "{finding:?}"
    );
    assert!(finding.actual.contains("had left a CPU mapping"));
    let mut lines = outcome.findings.iter().map(|finding| finding.line);
    assert!(!lines.any(|line| line == 3), "{outcome:?}");
}

#[test]
#[ignore = "needs ROCr 6.4.3"]
fn a_defect_whose_check_never_ran_is_not_said_to_pass() {
    if has_left_archive("6.4.3") {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write(
        "old.toml",
        "[gpu]\nchip = 'gfx1030'\nvram = '1 GiB'\ndebug-firmware = false",
    );
    let args = [
        "run",
        "lifecycle/restart",
        "--strict",
        "--runtime=6.4.3",
        "--device=emulated:old.toml",
    ];
    let ran = sandbox.hsa_stress(args).exits(0);
    ran.says("restart-needs-debug-firmware")
        .never_says("now passes");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn behaviour_that_only_looks_like_a_defect_is_no_finding() {
    let text = r#"
        steps = [
          { op = "alloc", name = "cached", size = "4 KiB" },
          { op = "free", name = "cached" },
          { op = "alloc", name = "rounded", size = "2 MiB + 1" },
          { op = "free", name = "rounded" },
          { op = "settle" },
          { op = "reserve", name = "range", size = "4 MiB" },
          { op = "create", name = "handle", size = "4 MiB" },
          { op = "map", name = "view", handle = "handle", at = "range" },
          { op = "release", name = "handle" },
          { op = "unreserve", name = "range", expect = "RESOURCE_FREE" },
          { op = "unmap", name = "view" },
          { op = "settle" },
          { op = "reinit" },
        ]"#;
    let outcome = outcome(text, &["--runtime=6.3.3", "--known-failures=none"]);
    let found: BTreeSet<String> = outcome
        .findings
        .iter()
        .map(|f| f.signature.to_string())
        .collect();
    let real = [
        "access/hsa_amd_vmem_address_reserve/vmem/allowed",
        "query/hsa_amd_memory_pool_get_info/host/max-size-changed",
    ];
    assert_eq!(found, real.map(String::from).into());
}

#[test]
fn a_known_failure_hides_no_other_finding_and_one_that_passes_fails_only_when_strict() {
    let sandbox = Sandbox::new();
    let fill = r#"checks = ["status", "content"]
        steps = [
          { op = "alloc", name = "block", agent = "cpu", size = 64 },
          { op = "fill", name = "block", value = 0x11223344 },
          { op = "alloc", name = "nothing", size = 0 },
        ]"#;
    sandbox.write("both.toml", fill);
    sandbox.write("only.toml", fill.replace("size = 0", "size = 1"));
    sandbox.write(
        "fixed.toml",
        fill.replace("size = 0", "size = 1")
            .replace("0x11223344", "0"),
    );
    let known = |scenario: &str| {
        let entry = "[[failure]]\nid = 'fill'\nsignature = 'content/*/host/low-byte-fill'\nversions = '*'\nreason = 'memset'";
        sandbox.write("known.txt", format!("{entry}\nscenario = '{scenario}'"));
    };
    let run = |args: &[&str]| {
        let mut command = sandbox.hsa_stress(["run", "--known-failures=known.txt"]);
        command.args(args);
        command
    };
    known("only");
    run(&["only.toml", "--strict"])
        .exits(0)
        .says("- fill (1 scenario)");
    run(&["both.toml"])
        .exits(1)
        .says("returned-INVALID_ARGUMENT");
    known("fixed");
    run(&["fixed.toml"]).exits(0).says("fill");
    run(&["fixed.toml", "--strict"]).exits(1).says("now passes");
    run(&["only.toml", "--strict"]).exits(0);
    known("fxed");
    run(&["fixed.toml", "--strict"])
        .exits(2)
        .says("no such trial");
}

#[test]
fn a_known_failure_takes_rocm_numbers_and_a_bad_range_is_named() {
    let sandbox = Sandbox::new();
    let run = |versions: &str| {
        let entry = "[[failure]]\nid = 'all'\nsignature = 'status/*/*/*'\nreason = 'any'";
        sandbox.write("known.txt", format!("{entry}\nversions = {versions}"));
        sandbox.hsa_stress(["run", "zero.toml", "--known-failures=known.txt"])
    };
    sandbox.write(
        "zero.toml",
        "steps = [{ op = 'alloc', name = 'a', size = 0 }]",
    );
    run("'>=5.0'").exits(0);
    run("['4.5', '>=5']").exits(0);
    run("'<5.0'").exits(1);
    run("'ROCm 6'").exits(2).says("is not a range of releases");
    run("6.3").exits(2).says("in quotes");
}

#[test]
fn every_known_failure_is_explained_and_names_a_built_in_trial() {
    let read = |path| std::fs::read_to_string(repository(path)).unwrap();
    let known = crate::excuses::built_in();
    let (page, trials) = (
        read("docs/defects.md"),
        crate::support::hsa_stress(["list"]).exits(0).stdout,
    );
    for failure in known.all() {
        assert!(
            page.contains(&format!("### {}\n", failure.id))
                && page.contains(&format!("| [{0}](#{0}) |", failure.id)),
            "{}",
            failure.id
        );
        assert!(
            failure
                .scenario
                .iter()
                .all(|name| trials.lines().any(|trial| trial == name)),
            "{}",
            failure.id
        );
    }
}

#[test]
fn a_gpu_fills_to_its_profiles_limit_twice_over() {
    let text = r#"steps = [{ op = "repeat", times = 2, steps = [
          { op = "alloc", name = "all", size = "4 MiB", until = "refused", at-least = "90%" },
          { op = "free", name = "all" },
        ] }]"#;
    let outcome = outcome(text, &["--device=emulated:tiny"]);
    assert_eq!(outcome.verdict, Verdict::Passed, "{outcome:?}");
    let [first, second] = outcome.ceilings.as_slice() else {
        panic!("{:?}", outcome.ceilings)
    };
    assert_eq!(
        (first.refused_by, first.bytes),
        (Refuser::Runtime, second.bytes)
    );
    assert!((230 << 20..=256 << 20).contains(&first.bytes), "{first:?}");
    assert!(
        first
            .reason
            .starts_with("OUT_OF_RESOURCES: the GPU's memory ran out"),
        "{first:?}"
    );
}

#[test]
fn what_the_machine_or_the_budget_lacks_is_a_skip_with_the_reason() {
    let cases = [
        (
            "{ op = 'alloc', name = 'a', size = 1, agent = 'gpu:1' }",
            "2 GPUs",
        ),
        (
            "{ op = 'alloc', name = 'a', size = 1 }, { op = 'write', name = 'a', by = 'cpu' }",
            "a large BAR",
        ),
        (
            "{ op = 'alloc', name = 'a', size = '60% ram', agent = 'cpu', count = 2 }",
            "the memory budget allows",
        ),
    ];
    for (steps, reason) in cases {
        let outcome = outcome(
            &format!("steps = [{steps}]"),
            &["--device=emulated:small-bar"],
        );
        assert_eq!(outcome.verdict, Verdict::Skipped, "{steps}");
        assert!(
            outcome.reason.as_ref().unwrap().contains(reason),
            "{:?}",
            outcome.reason
        );
    }
}

#[test]
fn a_gpu_is_not_sent_to_memory_that_it_was_never_given() {
    let steps = "{ op = 'alloc', name = 'a', size = 1, agent = 'cpu' }, { op = 'write', name = 'a', by = 'gpu' }";
    let outcome = outcome(&format!("steps = [{steps}]"), &[]);
    assert_eq!(outcome.verdict, Verdict::Invalid);
    assert!(outcome.reason.unwrap().contains("allow-access"));
}

#[test]
fn a_known_failure_does_not_turn_an_impossible_scenario_green() {
    let steps = "{ op = 'repeat', times = 2, steps = [{ op = 'alloc', name = 'a', size = 4, agent = 'cpu' }] },
        { op = 'fill', name = 'a', value = 0x11223344 }, { op = 'free', name = 'a[7]' }";
    let outcome = outcome(&format!("steps = [{steps}]"), &[]);
    assert!(!outcome.findings.is_empty());
    assert_eq!(outcome.verdict, Verdict::Invalid);
    assert!(
        outcome
            .reason
            .unwrap()
            .contains("past the end of a group of 2")
    );
}

#[test]
fn empty_variables_and_results_among_scenarios_are_passed_over() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "mine/bad.toml",
        "steps = [{ op = 'alloc', name = 'a', size = 0 }]",
    );
    let mut run =
        sandbox.hsa_stress(["run", "mine", "--out=mine/results", "--known-failures=none"]);
    run.env("HSA_STRESS_SEED", "")
        .env("HSA_STRESS_GPU", "")
        .exits(1)
        .says("--known-failures none");
    assert_eq!(
        sandbox
            .hsa_stress(["list", "mine"])
            .exits(0)
            .stdout
            .lines()
            .count(),
        1
    );
}
