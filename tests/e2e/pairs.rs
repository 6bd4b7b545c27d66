//! No known failure hides a planted fault that it meets in one trial.

use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_model::signature::Mismatch;
use hsa_stress_protocol::results::{Excuse, Outcome};
use hsa_stress_scenario::{Check, Scenario, Source};
use rand::SeedableRng;
use rand::seq::IndexedRandom;

use crate::excuses::{
    DETACH_AT_STALE_IMPORT, FAILED_GRANT, FILL_AFTER_LOCK, FILL_OF_CPU_MAPPING,
    FILL_OF_GPU_MAPPING, FILL_OF_HOLE, FRAGMENT_AFTER_LOCK, GRANT_AFTER_DETACH,
    GRANT_ON_EMPTY_ENTRY, KEPT_CPU_GRANT, LOCK_WITHIN_STALE_LOCK, LOST_REFERENCE, PADDED_MAPPINGS,
    PAST_EMPTY_ENTRY, SEARCH_BESIDE_CHANGES, SPAN_WITHOUT_CPU, STALE_FRAGMENT_HANDLE, built_in,
};
use crate::planted::{Case, Planted, all_cases};
use crate::support::{has_left_archive, repository};

/// A known failure, a release and a profile that have it, and a trial or steps that show it.
type Defect = (&'static str, &'static str, &'static str, &'static str);

#[rustfmt::skip]
const DEFECTS: &[Defect] = &[
    ("unmap-keeps-memory", "7.2.4", "radeon", "vmem/memory-returns-at-release"),
    ("create-returns-no-handle", "6.1.0", "radeon", "driver-errors/vmem[call=alloc-memory-of-gpu]"),
    ("set-access-cannot-span", "6.0.2", "radeon", "vmem/access-across-mappings[count=2]"),
    ("freed-fragment-still-reported", "5.2.3", "radeon", "smoke/allocation"),
    ("size-is-rounded", "5.2.3", "radeon", "smoke/allocation"),
    ("fill-writes-low-byte", "6.3.3", "radeon", "copy/fill-host[value=0x11223344]"),
    ("max-size-grows-at-restart", "6.3.3", "radeon", "{ op = 'reinit' }"),
    ("unmap-leaves-hole", "6.3.3", "radeon", "vmem/cpu-access"),
    ("get-access-past-end", "6.3.3", "radeon", "vmem/permissions"),
    ("handle-calls-take-no-lock", "6.3.3", "radeon", "threads/retain-release"),
    ("handle-calls-take-no-lock", "6.3.3", "radeon", SEARCH_BESIDE_CHANGES),
    ("handle-calls-take-no-lock", "6.0.2", "radeon", "threads/retain-release"),
    ("handle-calls-take-no-lock", "6.3.3", "radeon", LOST_REFERENCE),
    ("reservation-is-host-memory", "6.3.3", "radeon", "vmem/permissions"),
    ("reservation-needs-ram", "6.3.3", "radeon", "vmem/reservations"),
    ("import-names-hidden-pool", "6.3.3", "radeon", "sharing/import-twice"),
    ("failed-map-leaks", "6.3.3", "radeon", "driver-errors/vmem[call=prime-fd-to-handle]"),
    ("gpu-permissions-not-enforced", "6.3.3", "radeon", "access/fault-on-mapping[permission=ro]"),
    ("unlisted-agents-keep-access", "6.1.0", "radeon", "vmem/unlisted-agents[then=#1]"),
    ("odd-size-keeps-agents", "6.3.3", "radeon", "access/revoke[size=8KiB+1]"),
    ("cpu-span-maps-nothing", "6.1.0", "radeon", "vmem/cpu-across-mappings"),
    ("failed-grant-crashes", "6.3.3", "radeon", FAILED_GRANT),
    ("failed-free-is-not-reported", "6.3.3", "radeon", FAILED_FREE),
    ("export-of-import-crashes", "6.3.3", "radeon", "errors/wrong-object[object=import,calls=export]"),
    ("import-stays-in-table", "6.3.3", "radeon", STALE_IMPORT),
    ("import-stays-in-table", "7.2.4", "radeon", "sharing/dmabuf-parts[offset=100]"),
    ("import-stays-in-table", "6.3.3", "radeon", DETACH_AT_STALE_IMPORT),
    ("peer-grant-maps-owner", "6.0.2", "mi300x-8", "multi-gpu/vmem"),
    ("unmap-cannot-span", "6.3.3", "radeon", "vmem/unmap-across-mappings"),
    ("lock-takes-any-flags", "7.2.4", "radeon", "errors/lock-arguments"),
    ("mapping-base-is-the-query", "7.2.4", "radeon", "vmem/permissions"),
    ("reservation-past-end", "7.2.4", "radeon", "vmem/permissions"),
    ("alignment-padding-leaks", "7.2.4", "radeon", "vmem/unregistered[align=2MiB]"),
    ("restart-needs-debug-firmware", "7.2.4", "apu", "{ op = 'reinit' }"),
    ("fork-loses-host-blocks", "6.3.3", "radeon", "processes/fork[memory=fine]"),
    ("ipc-create-keeps-memory", "7.2.4", "radeon", "sharing/ipc-returns[legacy=0]"),
    ("stale-ipc-handle-names-another", "6.3.3", "radeon", "sharing/ipc-stale[legacy=0,size=4MiB]"),
    ("refused-attach-keeps-import", "7.2.4", "radeon", "sharing/ipc-stale[legacy=0,size=4MiB]"),
    ("refused-attach-keeps-addresses", "6.3.3", "mi300x-8", "sharing/ipc-stale[legacy=1,size=4MiB]"),
    ("attach-leaks-socket", "6.1.0", "mi300x-8", "sharing/ipc-outlives-block[legacy=1,size=4MiB]"),
    ("shared-fragments-never-return", "6.3.3", "mi300x-8", "sharing/ipc-outlives-block[legacy=1,size=8KiB]"),
    ("attached-fragment-is-reused", "6.3.3", "radeon", "sharing/ipc-outlives-block[legacy=0,size=8KiB]"),
    ("attached-block-is-graphics", "6.3.3", "radeon", "sharing/ipc-odd-size[legacy=0,plain=0]"),
    ("attach-takes-any-length", "6.3.3", "radeon", "errors/ipc-arguments[legacy=0]"),
    ("attach-after-free-hangs", "6.3.3", "radeon", "sharing/ipc-after-free[legacy=0]"),
    ("ipc-server-outlives-runtime", "6.3.3", "radeon", "lifecycle/restart-with-ipc"),
    ("ipc-create-asserts-on-other-memory", "6.4.3", "radeon", "errors/wrong-object[object=host,calls=ipc]"),
    ("interop-unmap-takes-any-block", "6.3.3", "radeon", "errors/wrong-object[object=vram,calls=others]"),
    ("refused-prefetch-aborts", "7.2.4", "radeon", "errors/wrong-object[object=vram,calls=prefetch]"),
    ("gpu-exec-cannot-be-read", "6.3.3", "radeon", "lock/managed-attributes"),
    ("retain-needs-first-byte", "6.3.3", "radeon", "vmem/retain-inside"),
    ("shut-down-keeps-objects", "6.3.3", "radeon", "lifecycle/keep"),
    ("shut-down-keeps-objects", "5.2.3", "radeon", "lifecycle/keep"),
    ("shut-down-with-mapping-crashes", "6.4.3", "radeon", "lifecycle/keep-vmem"),
    ("shut-down-with-mapping-crashes", "6.3.3", "radeon", KEPT_CPU_GRANT),
    ("unload-is-final", "6.3.3", "radeon", "lifecycle/unload"),
    ("failed-start-is-final", "6.3.3", "radeon", "driver-errors/start[call=get-version]"),
    ("refused-event-aborts", "7.2.4", "radeon", "driver-errors/start[call=create-event]"),
    ("refused-queue-aborts", "7.2.4", "radeon", "driver-errors/queue"),
    ("odd-size-cannot-be-shared", "7.2.4", "radeon", "sharing/ipc-odd-size[legacy=0,plain=1]"),
    ("large-attach-hangs", "6.3.3", "radeon", "sharing/ipc-large[legacy=0]"),
    ("detach-of-import-crashes", "6.1.0", "radeon", "errors/wrong-object[object=import,calls=others]"),
    ("lock-takes-vram", "6.1.0", "radeon", "errors/wrong-object[object=vram,calls=others]"),
    ("fill-of-reservation-crashes", "7.2.4", "radeon", "errors/wrong-object-fill[object=range]"),
    ("free-revokes-neighbours", "7.2.4", "radeon", "sharing/ipc-neighbours[legacy=0]"),
    ("two-lock-sizes-never-unlock", "6.3.3", "radeon", "lock/two-sizes[svm=0]"),
    ("reservation-past-end", "7.2.4", "radeon", "vmem/permissions"),
    ("ipc-server-outlives-runtime", "6.3.3", "radeon", "lifecycle/restart-with-ipc"),
    ("failed-start-is-final", "7.2.4", "apu", "driver-errors/start[call=acquire-vm]"),
    ("refused-event-aborts", "6.4.3", "radeon", "driver-errors/start-persistent[call=create-event]"),
    ("failed-free-is-not-reported", "6.3.3", "radeon", "processes/fork-free"),
    ("refused-memory-aborts", "7.2.4", "radeon", REFUSED_EVENT_PAGE),
    ("refused-memory-aborts", "6.4.3", "radeon", "driver-errors/start-memory[nth=5]"),
    ("failed-start-is-final", "5.2.3", "radeon", "driver-errors/start-persistent[call=alloc-memory-of-gpu]"),
    ("fill-of-handle-faults", "6.3.3", "radeon", "errors/wrong-object-fill[object=handle]"),
    ("detach-destroys-imported-handle", "6.3.3", "radeon", "errors/detach-handle[via=ipc]"),
    ("detach-destroys-imported-handle", "6.3.3", "radeon", GRANT_AFTER_DETACH),
    ("refused-first-event-hangs", "6.3.3", "radeon", "driver-errors/start-then-wait"),
    ("interop-unmap-takes-any-block", "6.3.3", "radeon", "errors/wrong-object[object=vram,calls=others]"),
    ("two-lock-sizes-never-unlock", "6.3.3", "radeon", "lock/two-sizes[svm=0]"),
    ("shut-down-keeps-objects", "6.3.3", "radeon", "lifecycle/keep-locks[svm=0]"),
    ("fill-of-cpu-mapping-faults", "7.2.4", "radeon", "errors/fill-cpu-mapping"),
    ("import-stays-in-table", "6.3.3", "radeon", PAST_STALE_IMPORT),
    ("two-lock-sizes-never-unlock", "5.2.3", "radeon", LOCK_WITHIN_STALE_LOCK),
    ("lock-takes-vram", "6.1.0", "radeon", FRAGMENT_AFTER_LOCK),
    ("stale-ipc-handle-names-another", "7.2.4", "radeon", STALE_FRAGMENT_HANDLE),
    ("lock-takes-vram", "6.1.0", "radeon", FILL_AFTER_LOCK),
    ("unlisted-agents-keep-access", "6.1.2", "radeon", SPAN_WITHOUT_CPU),
    ("reservation-is-host-memory", "6.3.3", "radeon", FILL_OF_GPU_MAPPING),
    ("fill-writes-low-byte", "6.3.3", "radeon", FILL_OF_CPU_MAPPING),
    ("fill-of-reservation-crashes", "6.3.3", "radeon", FILL_OF_HOLE),
    ("ipc-create-takes-freed-block", "6.3.3", "radeon", "errors/ipc-freed-block[legacy=0]"),
    ("ipc-create-leaves-empty-entry", "7.2.4", "radeon", "errors/ipc-freed-block[legacy=0]"),
    ("ipc-create-leaves-empty-entry", "7.2.4", "radeon", PAST_EMPTY_ENTRY),
    ("ipc-create-leaves-empty-entry", "7.2.4", "radeon", GRANT_ON_EMPTY_ENTRY),
    ("two-lock-sizes-never-unlock", "6.3.3", "radeon", "lock/two-sizes[svm=0]"),
    ("ipc-create-of-attached-crashes", "6.3.3", "mi300x-8", "errors/ipc-of-attached[legacy=1,size=8KiB]"),
    ("attach-for-peer-faults-owner", "6.3.3", "mi300x-8", "multi-gpu/attached-for-peer[legacy=0,call=fill]"),
    ("export-of-import-crashes", "6.0.2", "mi300x-8", "errors/wrong-object[object=attached,calls=export]"),
    ("attach-takes-no-lock", "7.2.4", "radeon", "threads/ipc-attach"),
    ("alignment-padding-leaks", "7.2.4", "radeon", PADDED_MAPPINGS),
    ("ipc-create-races-for-token", "7.2.4", "radeon", "threads/ipc-create"),
];

const FAILED_FREE: &str = "{ op = 'alloc', name = 'a', size = '4 MiB' },
    { op = 'inject', call = 'free-memory-of-gpu', persistent = true },
    { op = 'free', name = 'a' }, { op = 'recover' }";

const REFUSED_EVENT_PAGE: &str = "{ op = 'process', steps = [
    { op = 'inject', call = 'alloc-memory-of-gpu', nth = 4, at-start = true },
    { op = 'alloc', name = 'a', size = 4096 }] }";

const STALE_IMPORT: &str = "{ op = 'alloc', name = 'a', size = '4 MiB' },
    { op = 'export', name = 'fd', from = 'a' }, { op = 'import', name = 'view', from = 'fd' },
    { op = 'free', name = 'view' }, { op = 'close', name = 'fd' },
    { op = 'alloc', name = 'later', size = '8 MiB', agent = 'cpu', count = 8 }";

const PAST_STALE_IMPORT: &str = "{ op = 'alloc', name = 'a', size = '4 MiB' },
    { op = 'export', name = 'fd', from = 'a' }, { op = 'import', name = 'view', from = 'fd' },
    { op = 'free', name = 'view' }, { op = 'close', name = 'fd' }, { op = 'free', name = 'a' },
    { op = 'alloc', name = 'later', size = '12 MiB', count = 4 },
    { op = 'export', name = 'part', from = 'later', offset = '11 MiB', size = 4096 }";

/// A built-in trial or some steps, with `prefix` before each name.
fn scenario(what: &str, prefix: &str) -> Scenario {
    let source = match what.split('[').next() {
        Some(file) if !what.starts_with('{') => Source::read(
            file.to_owned(),
            &repository(&format!("scenarios/{file}.toml")),
        )
        .unwrap(),
        _ => Source::new(what, format!("steps = [{what}]")),
    };
    let mut trials = source.trials().unwrap().into_iter();
    let mut text = trials
        .find(|it| it.name == what)
        .expect(what)
        .scenario
        .to_string();
    for key in ["name", "from", "to", "handle", "at"] {
        text = text.replace(&format!(" {key} = \""), &format!(" {key} = \"{prefix}"));
    }
    Source::new("renamed", text)
        .trials()
        .unwrap()
        .remove(0)
        .scenario
}

/// The steps of both scenarios, with every check and the settings of either.
fn joined(mut first: Scenario, second: Scenario) -> Scenario {
    first.steps.extend(second.steps);
    first.env.extend(second.env);
    first.requires.extend(second.requires);
    Scenario {
        checks: None,
        expect: None,
        limits: first.limits.or(second.limits),
        ..first
    }
}

fn run(planted: &Planted, fault: &str, profile: &str, scenario: &Scenario) -> Outcome {
    planted.sandbox.write("pair.toml", scenario.to_string());
    let mut run = planted.hsa_stress("run", fault);
    run.args(["pair.toml", &format!("--device=emulated:{profile}")]);
    run.args(matches!(fault, "hang" | "importer-hangs").then_some("--timeout=4s"));
    planted.sandbox.outcomes(&mut run).remove(0)
}

/// What is wrong in each new finding whose signature starts so.
fn mismatches(outcome: &Outcome, signature: &str) -> BTreeSet<Mismatch> {
    let all = outcome.new_findings().map(|it| it.signature);
    all.filter(|it| it.to_string().starts_with(signature))
        .map(|it| it.mismatch)
        .collect()
}

/// How a pair came out.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Meeting {
    /// Both showed, and the fault was reported.
    Reported,
    /// The fault was reported, and the defect did not show: the fault came first, or it is a race.
    ReportedAlone,
    /// Another check reported it, as when a short block now runs into a neighbour.
    ReportedOtherwise,
    /// The defect ended the trial, which said that the fault's check was not made.
    NotChecked,
    /// The fault cannot show on that release and profile.
    Impossible,
    /// It shows without the defect's steps, and not with them.
    Hidden,
}

/// What each fault shows by itself, on a release and a profile.
type Alone = BTreeMap<(&'static str, &'static str, &'static str), BTreeSet<Mismatch>>;

fn meet(
    planted: &Planted,
    alone: &mut Alone,
    (id, release, profile, what): Defect,
    (fault, trial, signature): Case,
) -> Meeting {
    let (known, own) = (scenario(what, "known."), scenario(trial, ""));
    let expected = alone
        .entry((release, profile, fault))
        .or_insert_with(|| mismatches(&run(planted, fault, profile, &own), signature));
    if expected.is_empty() {
        return Meeting::Impossible;
    }
    // No step may follow a `fault`.
    let both = match known.has_tag("gpu-fault") {
        true => joined(own, known),
        false => joined(known, own),
    };
    let outcome = run(planted, fault, profile, &both);
    let check: Check = signature.split('/').next().unwrap().parse().unwrap();
    let mut excuses = outcome.findings.iter().flat_map(|it| &it.excuse);
    let met = excuses.any(|it| matches!(it, Excuse::Known { id: own, .. } if own == id));
    let is_unchecked = outcome.not_checked.contains_key(&check)
        || (check.is_fatal() && outcome.not_checked.contains_key(&Check::Status));
    let found = mismatches(&outcome, signature);
    // Each resource that leaks is a finding of its own, which an entry could excuse by itself.
    let is_reported = match check {
        Check::Leak => found.is_superset(expected),
        _ => !found.is_empty(),
    };
    // The fault may show only in the control, which then withholds the excuse.
    let in_control =
        (outcome.notes.iter()).any(|note| note.contains(&format!("no excuse, since {signature}")));
    if in_control {
        Meeting::Reported
    } else if is_reported {
        if met {
            Meeting::Reported
        } else {
            Meeting::ReportedAlone
        }
    } else if is_unchecked && (check != Check::Status || outcome.not_checked.len() > 1) {
        Meeting::NotChecked
    } else if check == Check::Status && outcome.new_findings().next().is_some() {
        Meeting::ReportedOtherwise
    } else {
        Meeting::Hidden
    }
}

/// Tries each defect whose id starts with `ids` with `faults` of the planted faults, and counts how the pairs came out.
fn meet_all(ids: &str, faults: usize) -> BTreeMap<Meeting, u32> {
    let (mut libraries, mut alone, mut counts) = (BTreeMap::new(), Alone::new(), BTreeMap::new());
    let (cases, mut rng) = (all_cases(), rand_chacha::ChaCha8Rng::seed_from_u64(1));
    for &defect @ (id, release, ..) in DEFECTS
        .iter()
        .filter(|it| it.0.starts_with(ids) && !has_left_archive(it.1))
    {
        let planted = libraries
            .entry(release)
            .or_insert_with(|| Planted::around(Some(release)));
        for &case in cases.sample(&mut rng, faults) {
            let meeting = meet(planted, &mut alone, defect, case);
            eprintln!("{id} and {}: {meeting:?}", case.0);
            *counts.entry(meeting).or_default() += 1;
        }
    }
    counts
}

#[test]
fn every_known_failure_is_paired() {
    let known = built_in();
    let ids = Vec::from_iter(known.all().iter().map(|it| it.id.as_str()));
    assert_eq!(ids, Vec::from_iter(DEFECTS.iter().map(|it| it.0)));
}

/// `HSA_STRESS_PAIRS=ID` tries every fault with the defects whose ids start so, or if empty with all.
#[test]
#[ignore = "needs every release"]
fn a_known_failure_hides_no_planted_fault() {
    let counts = match std::env::var("HSA_STRESS_PAIRS") {
        Ok(ids) => meet_all(&ids, usize::MAX),
        Err(_) => {
            let counts = meet_all("", 1);
            assert!(
                2 * counts[&Meeting::Reported] > counts.values().sum(),
                "{counts:?}"
            );
            counts
        }
    };
    eprintln!("{counts:?}");
    assert_eq!(counts.get(&Meeting::Hidden), None);
    let impossible = counts.get(&Meeting::Impossible).unwrap_or(&0);
    assert!(2 * impossible < counts.values().sum(), "{counts:?}");
}
