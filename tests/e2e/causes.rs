//! A leak names what holds it, and a wrong status the driver calls beneath it.

use hsa_stress_protocol::results::Reference::*;
use hsa_stress_protocol::results::{Cause, Finding, Outcome, Reference};
use hsa_stress_scenario::{Call, Check};

use crate::planted::{Planted, all_cases};
use crate::support::{EXECUTABLE, Run, Sandbox, has_left_archive};

/// A planted fault, what holds its leak, the call that made that, and the call that lets it go.
#[rustfmt::skip]
const HOLDERS: &[(&str, Reference, Call, Option<Call>)] = &[
    ("rare-vram-leak", KfdHandle, Call::PoolAllocate, None),
    ("leaks-once", AnonymousMapping, Call::PoolAllocate, None),
    ("guard-page-leak", SharedAnonymousMapping, Call::PoolAllocate, None),
    ("lock-leaks-heap", HeapBlock, Call::Lock, None),
    ("lock-leaks-descriptor", Descriptor, Call::Lock, None),
    ("shut-down-leaks", SharedAnonymousMapping, Call::ShutDown, None),
    ("double-charge", KfdHandle, Call::PoolAllocate, Some(Call::PoolFree)),
    ("access-leaks-dmabuf", Dmabuf, Call::SetAccess, None),
    ("freed-at-unreserve", KfdHandle, Call::Create, Some(Call::Unreserve)),
    ("release-dropped", KfdHandle, Call::Create, None),
    ("ranges-stay", KfdHandle, Call::Create, None),
    ("refusal-leaks", Descriptor, Call::Create, None),
    ("handle-holds-descriptor", Dmabuf, Call::Create, Some(Call::Release)),
    ("importer-leaks-vram", KfdHandle, Call::IpcAttach, None),
    ("importer-leaks-descriptor", Descriptor, Call::IpcAttach, None),
    ("dead-importer-counts", KfdHandle, Call::PoolAllocate, None),
    ("free-awaits-exporter", KfdHandle, Call::PoolAllocate, None),
    ("export-doubles", KfdHandle, Call::ExportDmabuf, Some(Call::CloseDmabuf)),
    ("refused-retain-leaks", Descriptor, Call::Retain, None),
    ("unload-leaks", SharedAnonymousMapping, Call::Load, None),
];

/// The suite's trial for these two faults has thousands of handles, which is slow to follow.
const HANDLES: &str = "steps = [{ op = 'create', name = 'h', size = '2 MiB', count = 16 },
    { op = 'release', name = 'h' }]";

pub const KV_CACHE: &str = r#"steps = [
  { op = "alloc", name = "weights", size = "256 MiB" },
  { op = "reserve", name = "kv", size = "2 GiB" },
  { op = "repeat", times = 5, steps = [
    { op = "create", name = "pages", size = "32 MiB", count = 8, type = "pinned" },
    { op = "map", name = "view", handle = "pages", at = "kv" },
    { op = "set-access", name = "view", access = { gpu = "rw" } },
    { op = "unmap", name = "view" },
    { op = "release", name = "pages" },
  ] },
]"#;

fn worst_leak(outcome: &Outcome) -> &Finding {
    let leaks = outcome
        .new_findings()
        .filter(|it| it.signature.resource().is_some());
    let worst = leaks.min_by_key(|it| it.signature.severity());
    worst.unwrap_or_else(|| panic!("no leak in {outcome:?}"))
}

#[track_caller]
fn assert_held(outcome: &Outcome, kind: Reference, maker: Call, releaser: Option<Call>) {
    let finding = worst_leak(outcome);
    let Some(Cause::Holders(holders)) = &finding.cause else {
        panic!("no holder in {finding:?}");
    };
    let (holder, releasers) = (&holders[0], holders[0].released_by.iter());
    let found = (
        holder.reference,
        holder.made_by.call,
        releasers.map(|it| it.call).next(),
    );
    assert_eq!(found, (kind, maker, releaser), "{finding:?}");
    assert!(holder.made_by.line > 0 && (!holder.made_by.is_implicit || maker == Call::Load));
}

fn planted_leaks_name_their_holders(release: &str, except: &[&str]) {
    let planted = Planted::around(Some(release));
    planted.sandbox.write("handles.toml", HANDLES);
    let is_leak =
        |signature: &str| signature.starts_with("leak/") || signature.starts_with("cost/");
    for (fault, trial, _) in all_cases().into_iter().filter(|case| is_leak(case.2)) {
        if except.contains(&fault) {
            continue;
        }
        let row = HOLDERS.iter().find(|row| row.0 == fault);
        let &(_, kind, maker, releaser) = row.unwrap_or_else(|| panic!("{fault} has no row"));
        let trial = if trial == "vmem/many-handles" {
            "handles.toml"
        } else {
            trial
        };
        let outcomes = planted
            .sandbox
            .outcomes(planted.hsa_stress("run", fault).arg(trial));
        assert_held(&outcomes[0], kind, maker, releaser);
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn every_planted_leak_names_its_holder() {
    planted_leaks_name_their_holders("6.3.3", &[]);
}

/// An attach whose import fails leaks its dmabuf. On a busy machine, the server's own socket and dmabuf
/// are often still open as it returns.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn the_descriptors_of_the_server_of_ipc_handles_are_not_blamed() {
    let sandbox = Sandbox::new();
    let scenario = "env = { HSA_ENABLE_IPC_MODE_LEGACY = 0 }
        steps = [{ op = 'alloc', name = 'a', size = '8 KiB' }, { op = 'ipc-create', name = 'h', from = 'a' },
        { op = 'inject', call = 'get-dmabuf-info', persistent = true },
        { op = 'ipc-attach', name = 'v', from = 'h' }]";
    sandbox.write("case.toml", scenario);
    for _ in 0..10 {
        let mut run = sandbox.hsa_stress(["run", "case.toml", "--runtime=6.3.3"]);
        let outcome = sandbox.outcomes(&mut run).remove(0);
        let Some(Cause::Holders(holders)) = &worst_leak(&outcome).cause else {
            panic!("no holder in {outcome:?}");
        };
        let found = holders
            .iter()
            .map(|it| (it.reference, it.made_by.call, it.released_by.len()));
        assert_eq!(Vec::from_iter(found), [(Dmabuf, Call::IpcAttach, 0)]);
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn it_does_so_beside_the_known_leak_of_the_newest_release() {
    if !has_left_archive("7.2.4") {
        // This release itself keeps the VRAM of every block that has an IPC handle.
        planted_leaks_name_their_holders(
            "7.2.4",
            &["dead-importer-counts", "free-awaits-exporter"],
        );
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn the_stale_mapping_is_named_on_the_emulated_and_the_hardware_path() {
    if has_left_archive("7.2.4") {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("kv.toml", KV_CACHE);
    let run = ["run", "kv.toml", "--runtime=7.2.4", "--known-failures=none"];
    let mut hardware = sandbox.hsa_stress(["emulate", "--runtime=7.2.4", "--", EXECUTABLE]);
    hardware
        .args(run)
        .args(["--device=hardware", "--lock-dir=."]);
    for mut command in [sandbox.hsa_stress(run), hardware] {
        let outcome = &sandbox.outcomes(&mut command)[0];
        assert_held(outcome, CpuMapping, Call::Map, Some(Call::Unreserve));
        let leaks = outcome
            .findings
            .iter()
            .filter(|it| it.signature.check == Check::Leak);
        assert_eq!(leaks.count(), 1);
        let excess = outcome
            .memory
            .iter()
            .map(|it| it.observed - it.allowed)
            .max();
        assert!(
            excess >= Some(255 << 20),
            "the chart lacks the leak: {excess:?}"
        );
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn on_hardware_a_dmabuf_is_named_and_a_handle_is_said_to_be_hidden() {
    let planted = Planted::around(Some("6.3.3"));
    planted.sandbox.write("handles.toml", HANDLES);
    let on_hardware = |fault, trial| {
        let mut command = planted.hsa_stress("emulate", fault);
        command.args([
            "--",
            EXECUTABLE,
            "run",
            trial,
            "--device=hardware",
            "--lock-dir=.",
        ]);
        planted
            .sandbox
            .outcomes(command.arg("--runtime").arg(&planted.library))
            .remove(0)
    };
    let outcome = on_hardware("access-leaks-dmabuf", "vmem/permissions");
    assert_held(&outcome, Dmabuf, Call::SetAccess, None);
    let outcome = on_hardware("release-dropped", "handles.toml");
    let cause = &worst_leak(&outcome).cause;
    assert!(
        matches!(cause, Some(Cause::Unknown(why)) if why.contains("does not show its handles")),
        "{cause:?}"
    );
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn what_comes_and_goes_beside_a_leak_is_no_second_bug() {
    let planted = Planted::around(Some("6.3.3"));
    for (fault, trial) in [
        // The heap has records of the leaked buffers.
        ("release-dropped", "vmem/many-handles"),
        // Each start of the runtime opens its descriptors anew.
        ("access-leaks-dmabuf", "lifecycle/restart-with-vmem"),
        // The allowance for an import stays until its block is freed.
        ("rare-vram-leak", "sharing/dmabuf[size=4MiB]"),
        // The leaked pages land among the addresses that the start had taken.
        ("shut-down-leaks", "lifecycle/restart"),
        // Unrelated rises add up to the size of a cached block.
        ("freed-at-unreserve", "churn/mixed-with-vmem"),
    ] {
        let mut run = planted.hsa_stress("run", fault);
        run.arg(trial).exits(1).says("1 new bug; ");
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_single_descriptor_too_many_has_its_holder() {
    let planted = Planted::around(Some("6.3.3"));
    planted
        .sandbox
        .write("s.toml", HANDLES.replace("count = 16", "count = 1"));
    let mut run = planted.hsa_stress("run", "handle-holds-descriptor");
    let outcomes = planted.sandbox.outcomes(run.arg("s.toml"));
    assert_held(&outcomes[0], Dmabuf, Call::Create, Some(Call::Release));
}

/// A handle may take addresses, and takes none. Until it is released, that hides the block's cost.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_cost_that_shows_at_the_release_of_another_object_is_called_a_cost() {
    let planted = Planted::around(Some("6.3.3"));
    let alloc = "{ op = 'alloc', name = 'a', size = '64 MiB' }";
    let create = "{ op = 'create', name = 'h', size = '64 MiB' }";
    for (first, second) in [(alloc, create), (create, alloc)] {
        let steps = format!("steps = [{first}, {second}, {{ op = 'release', name = 'h' }}]");
        planted.sandbox.write("s.toml", steps);
        let mut run = planted.hsa_stress("run", "double-charge");
        run.arg("s.toml")
            .exits(1)
            .says("finding: cost/hsa_amd_memory_pool_allocate/vram/vram")
            .says("leak/hsa_amd_vmem_handle_release/vmem/address-space")
            .says("1 new bug; ")
            .never_says("A leak of");
    }
}

#[test]
fn a_wrong_status_shows_the_driver_calls_beneath_it() {
    let sandbox = Sandbox::new();
    let granted =
        "steps = [{ op = 'alloc', name = 'a', size = '4 MiB', expect = 'OUT_OF_RESOURCES' }]";
    sandbox.write("s.toml", granted);
    let ran = sandbox.hsa_stress(["run", "s.toml"]).exits(1);
    ran.says("cause: no call to the driver failed beneath it:\n")
        .says("|   map-memory-to-gpu(");
    let refused = "steps = [{ op = 'alloc', name = 'a', size = '60%' },
        { op = 'alloc', name = 'b', size = '60%', expect = 'INVALID_AGENT' }]";
    sandbox.write("s.toml", refused);
    let ran = sandbox.hsa_stress(["run", "s.toml"]).exits(1);
    ran.says("cause: a call to the driver failed beneath it:\n")
        .says("|   alloc-memory-of-gpu(")
        .says(") = ENOMEM\n");
}

#[test]
fn so_does_a_wrong_status_in_a_child() {
    let sandbox = Sandbox::new();
    for (step, why) in [
        (
            "{ op = 'alloc', name = 'a', size = '4 MiB', expect = 'OUT_OF_RESOURCES' }",
            "|   map-memory-to-gpu(",
        ),
        // The runtime does not start at the second attempt either, and never asks the driver again.
        (
            "{ op = 'inject', call = 'get-version', at-start = true }",
            "cause: the runtime gave this answer without calling the driver",
        ),
    ] {
        sandbox.write(
            "s.toml",
            format!("steps = [{{ op = 'process', steps = [{step}] }}]"),
        );
        let mut run = sandbox.hsa_stress(["run", "s.toml", "--known-failures=none"]);
        run.exits(1).says("when: the process of line 1").says(why);
    }
}

#[test]
fn a_refusal_that_the_driver_had_no_part_in_is_blamed_on_no_limit() {
    let planted = Planted::around(None);
    for agent in ["cpu", "gpu"] {
        let steps = format!(
            "steps = [{{ op = 'alloc', name = 'a', agent = '{agent}', via = 'region', size = 64, count = 2049 }}]"
        );
        planted.sandbox.write("s.toml", steps);
        let ran = planted
            .hsa_stress("run", "table-full")
            .arg("s.toml")
            .exits(1);
        ran.says("OUT_OF_RESOURCES: cause unknown")
            .says("cause: the runtime gave this answer without calling the driver");
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_mistaken_call_is_shown_with_its_real_arguments() {
    if has_left_archive("7.2.4") {
        return;
    }
    let run = [
        "run",
        "errors/lock-arguments",
        "--runtime=7.2.4",
        "--known-failures=none",
    ];
    let ran = Sandbox::new().hsa_stress(run).exits(1);
    ran.says("call: hsa_amd_memory_lock_to_pool(0x7")
        .says(", 4096, ")
        .says(", 0x40000000, ");
}
