//! The suite finds the faults that `tests/planted` plants around a real runtime.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use hsa_stress_protocol::results::{Cause, Outcome, Verdict};
use hsa_stress_report::Results;
use hsa_stress_scenario::Check;

use crate::support::{Run, Sandbox, has_left_archive, hsa_stress, repository};

/// A fault, a trial that shows it, and how the signature of its finding starts.
pub type Case = (&'static str, &'static str, &'static str);

#[rustfmt::skip]
const IN_ANY_RELEASE: &[Case] = &[
    ("null-result", "churn/cycles[agent=gpu,via=pool,size=1000]", "status/hsa_amd_memory_pool_allocate/"),
    ("table-full", "alloc/count-by-order[agent=gpu,via=region]", "status/hsa_memory_allocate/"),
    ("size-wraps", "errors/sizes[of=pool]", "status/hsa_amd_memory_pool_allocate/"),
    ("size-truncated", "alloc/around-4-gib[agent=gpu,via=pool]", "status/hsa_amd_memory_pool_allocate/vram/unusable-result"),
    ("misaligned-kernarg", "alloc/every-memory[of=pool]", "alignment/hsa_amd_memory_pool_allocate/host/"),
    ("given-twice", "threads/allocate[of=pool]", "overlap/hsa_amd_memory_pool_allocate/"),
    ("stray-word", "alloc/count-by-order[agent=cpu,via=pool]", "content/"),
    ("short-copy", "copy/between-pools", "content/hsa_amd_memory_async_copy/"),
    ("fill-overrun", "copy/fill-host[value=0]", "content/hsa_amd_memory_fill/host/overrun"),
    ("interior-base", "alloc/around-2-mib[of=pool]", "query/hsa_amd_pointer_info/"),
    ("callback-stays", "query/deallocation-callbacks[via=pool]", "query/"),
    ("rare-vram-leak", "churn/every-pool[of=pool]", "leak/"),
    ("leaks-once", "alloc/around-2-mib[of=pool]", "leak/"),
    ("guard-page-leak", "alloc/every-memory[of=pool]", "leak/"),
    ("lock-leaks-heap", "threads/lock-and-copy", "leak/"),
    ("lock-leaks-descriptor", "lock/pages[svm=1]", "leak/hsa_amd_memory_lock/system/descriptors"),
    ("shut-down-leaks", "lifecycle/restart", "leak/"),
    ("double-charge", "alloc/large[agent=gpu,size=48MiB]", "cost/hsa_amd_memory_pool_allocate/vram/"),
    ("stall", "churn/random[agent=cpu,via=pool]", "latency/hsa_amd_memory_pool_allocate/"),
];

#[rustfmt::skip]
const IN_NEWER_CALLS: &[Case] = &[
    ("grant-dropped", "access/host-memory", "query/hsa_amd_pointer_info/host/wrong-agents"),
    ("never-revokes", "access/revoke[size=8KiB]", "query/hsa_amd_pointer_info/host/extra-agents"),
    ("alignment-capped", "vmem/aligned-reservations", "alignment/hsa_amd_vmem_address_reserve_align/"),
    ("free-overstated", "exhaustion/free-memory", "query/"),
    ("free-understated", "exhaustion/free-memory", "query/hsa_agent_get_info/vram/free-memory"),
    ("read-only-writable", "vmem/cpu-access", "access/hsa_amd_vmem_set_access/vmem/allowed"),
    ("access-leaks-dmabuf", "vmem/memory-returns-at-release", "leak/"),
    ("freed-at-unreserve", "vmem/memory-returns-at-release", "leak/"),
    ("release-dropped", "vmem/many-handles", "leak/"),
    ("ranges-stay", "vmem/memory-returns-at-release", "leak/"),
    ("refusal-leaks", "driver-errors/vmem[call=alloc-memory-of-gpu]", "leak/hsa_amd_vmem_handle_create/vmem/descriptors"),
    ("reserve-races", "threads/vmem-cycles", "status/hsa_amd_vmem_address_reserve/"),
    ("handle-holds-descriptor", "vmem/many-handles", "cost/hsa_amd_vmem_handle_create/vmem/descriptors"),
];

const IPC: &str = "processes/ipc[legacy=0]";
const IPC_AND_THREADS: &str = "sharing/ipc-outlives-block[legacy=0,size=4MiB]";
const WRONG_OBJECT: &str = "errors/wrong-object[object=vram,calls=others]";

/// Faults in sharing, in parts of blocks, in starting and stopping, and in calls on a wrong object.
#[rustfmt::skip]
const IN_SHARING_AND_RANGES: &[Case] = &[
    ("attach-drops-offset", "sharing/ipc-outlives-block[legacy=0,size=8KiB]", "content/hsa_amd_ipc_memory_attach/vram-fragment/wrong-memory"),
    ("offset-stays-in-exporter", IPC, "content/hsa_amd_ipc_memory_attach/vram-fragment/wrong-memory"),
    ("attach-copies", IPC, "content/hsa_amd_memory_async_copy/vram/corrupted"),
    ("handles-collide", IPC_AND_THREADS, "content/hsa_amd_ipc_memory_attach/vram/wrong-memory"),
    ("importer-leaks-vram", IPC, "leak/hsa_amd_ipc_memory_detach/shared/vram"),
    ("importer-leaks-descriptor", IPC, "leak/hsa_amd_ipc_memory_attach/vram/descriptors"),
    ("detach-does-nothing", IPC, "query/hsa_amd_ipc_memory_detach/shared/still-live"),
    ("dead-importer-counts", "processes/killed-importer[legacy=0]", "leak/hsa_amd_memory_pool_free/vram/vram"),
    ("free-awaits-exporter", IPC_AND_THREADS, "leak/"),
    ("export-offset-in-block", "sharing/dmabuf-parts[offset=100]", "content/hsa_amd_memory_async_copy/shared/corrupted"),
    ("export-doubles", "sharing/dmabuf[size=4MiB]", "cost/hsa_amd_portable_export_dmabuf/vram/vram"),
    ("close-deferred", "sharing/dmabuf-parts[offset=100]", "query/hsa_amd_portable_close_dmabuf/shared/still-live"),
    ("release-deferred", "smoke/vmem-handle", "query/hsa_amd_vmem_handle_release/vmem/still-live"),
    ("lock-gives-page", "lock/parts[svm=1]", "content/hsa_amd_memory_lock/system/wrong-memory"),
    ("lock-hides-pages", "processes/fork-locked", "access/fork/system/denied"),
    ("copy-drops-offset", "copy/parts[offset=1]", "content/hsa_amd_memory_async_copy/host/wrong-copy"),
    ("fill-underrun", "copy/fill-parts", "content/hsa_amd_memory_fill/host/overrun"),
    ("copy-never-waits", "copy/chain[threads=1]", "status/hsa_amd_memory_async_copy/host/ran-early"),
    ("kernel-misses-remap", "vmem/remap-both-engines", "content/hsa_amd_memory_async_copy/vmem/wrong-copy"),
    ("svm-drops-attribute", "lock/managed-attributes", "query/hsa_amd_svm_attributes_get/system/wrong-properties"),
    ("svm-spills", "lock/managed-attributes", "query/hsa_amd_svm_attributes_get/system/wrong-properties"),
    ("prefetch-does-nothing", "lock/managed", "query/hsa_amd_svm_attributes_get/system/wrong-properties"),
    ("prefetch-spills", "lock/managed-attributes", "query/hsa_amd_svm_attributes_get/system/wrong-properties"),
    ("importer-leaks-descriptor", "processes/ipc-racing[legacy=0]", "leak/hsa_amd_ipc_memory_attach/"),
    ("unmap-trusts-pointer", WRONG_OBJECT, "crash/hsa_amd_vmem_unmap/vram/signal-11"),
    ("refused-retain-leaks", WRONG_OBJECT, "leak/hsa_amd_vmem_retain_alloc_handle/vram/descriptors"),
    ("detach-frees-block", WRONG_OBJECT, "query/hsa_amd_ipc_memory_detach/vram/wrong-type"),
    ("release-hits-bystander", WRONG_OBJECT, "status/hsa_amd_vmem_get_alloc_properties_from_handle/"),
    ("failed-start-counts", "driver-errors/start[call=get-version]", "status/hsa_amd_memory_pool_get_info/-/returned-NOT_INITIALIZED"),
    ("unload-leaks", "lifecycle/unload", "leak/"),
];

/// Faults that need legacy IPC or several GPUs. In its other mode the runtime has the first itself.
#[rustfmt::skip]
const ON_MI300X: &[Case] = &[
    ("stale-handle-works", "sharing/ipc-stale[legacy=1,size=4MiB]", "content/hsa_amd_ipc_memory_attach/vram/wrong-memory"),
    ("attach-maps-everywhere", IPC_AND_THREADS, "query/hsa_amd_pointer_info/shared/extra-agents"),
];

#[rustfmt::skip]
const FATAL_IN_A_CHILD: &[Case] = &[
    ("importer-crashes", IPC, "crash/hsa_amd_ipc_memory_attach/vram-fragment/signal-11"),
    ("importer-hangs", IPC, "timeout/hsa_amd_ipc_memory_attach/vram-fragment/hung"),
];

#[rustfmt::skip]
const FATAL: &[Case] = &[
    ("crash", "alloc/around-2-mib[of=pool]", "crash/hsa_amd_memory_pool_allocate/host/signal-11"),
    ("abort", "lock/pages[svm=1]", "crash/hsa_amd_memory_unlock/system/signal-6"),
    ("hang", "access/grant-cycles[agent=cpu]", "timeout/hsa_amd_agents_allow_access/host/hung"),
];

/// Every fault that a check catches.
pub fn all_cases() -> Vec<Case> {
    [
        IN_ANY_RELEASE,
        IN_NEWER_CALLS,
        IN_SHARING_AND_RANGES,
        ON_MI300X,
        FATAL,
        FATAL_IN_A_CHILD,
    ]
    .concat()
}

/// The library of planted faults, built around a real runtime.
pub struct Planted {
    /// What to give `--runtime`.
    pub library: PathBuf,
    /// The folder that its commands run in.
    pub sandbox: Sandbox,
}

impl Planted {
    /// Builds it around `runtime`, or around the default one.
    pub fn around(runtime: Option<&str>) -> Self {
        Self::built(runtime, &[])
    }

    /// The same, with faults that no variable changes.
    pub fn always(runtime: Option<&str>, faults: &str) -> Self {
        Self::built(runtime, &[&format!("-DPLANTED=\"{faults}\"")])
    }

    /// The same, with more `flags` for the compiler.
    pub fn built(runtime: Option<&str>, flags: &[&str]) -> Self {
        let sandbox = Sandbox::new();
        let library = sandbox.path("planted.so");
        hsa_stress(["emulate"])
            .args(runtime.iter().flat_map(|runtime| ["--runtime", runtime]))
            .args([&repository("tests/planted/build"), &library])
            .args(flags)
            .exits(0);
        Self { library, sandbox }
    }

    /// `hsa-stress COMMAND` on it, with `fault` planted; the empty name plants none.
    pub fn hsa_stress(&self, command: &str, fault: &str) -> Command {
        let mut command = self.sandbox.hsa_stress([command, "--runtime"]);
        command.arg(&self.library).env("HSA_STRESS_PLANTED", fault);
        command
    }

    /// Runs trials that must fail, by default with the built-in known failures in force.
    fn failing_run(&self, fault: &str, args: &[&str]) -> Vec<Outcome> {
        let mut run = self.hsa_stress("run", fault);
        run.args(["--out", fault]).args(args).exits(1);
        let results = Results::load(&self.sandbox.path(fault)).unwrap();
        results.outcomes().cloned().collect()
    }

    fn is_caught_in(&self, cases: &[Case]) {
        let trials = cases.iter().map(|(_, trial, _)| trial);
        self.hsa_stress("run", "").args(trials).exits(0);
        for &(fault, trial, signature) in cases {
            assert_finds(&self.failing_run(fault, &[trial])[0], fault, signature);
        }
    }

    fn survives_each_fatal_fault(&self) {
        for &(fault, trial, signature) in FATAL {
            let args = [trial, "smoke/allocation", "--jobs=1", "--timeout=10s"];
            let outcomes = self.failing_run(fault, &args);
            assert_finds(&outcomes[0], fault, signature);
            assert!(outcomes[0].new_findings().all(|finding| finding.line > 0));
            let went_on = matches!(outcomes[1].verdict, Verdict::Passed | Verdict::KnownFailure);
            assert!(went_on, "after {fault}: {:?}", outcomes[1]);
        }
    }
}

#[track_caller]
fn assert_finds(outcome: &Outcome, fault: &str, signature: &str) {
    let found: Vec<String> = outcome
        .new_findings()
        .map(|f| f.signature.to_string())
        .collect();
    let is_found = found.iter().any(|found| found.starts_with(signature));
    assert!(is_found, "{fault}: expected {signature} among {found:?}");
}

#[test]
fn each_fault_is_caught_by_the_right_check() {
    Planted::around(None).is_caught_in(IN_ANY_RELEASE);
}

/// The runtime makes a queue at the first copy on each route between GPUs, and keeps it.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn the_queue_for_a_copy_of_an_attached_block_is_no_leak() {
    let planted = Planted::around(Some("6.3.3"));
    let run = |fault, attached_for: &[&str], copy| {
        let own = attached_for.last().unwrap();
        let steps = format!(
            "env = {{ HSA_ENABLE_IPC_MODE_LEGACY = 0 }}
            steps = [{{ op = 'alloc', name = 'host', agent = 'cpu', size = '4 MiB' }},
            {{ op = 'alloc', name = 'own', agent = '{own}', size = '4 MiB' }},
            {{ op = 'allow-access', name = 'own', agents = {attached_for:?} }},
            {{ op = 'alloc', name = 'a', agent = 'gpu:2', size = '4 MiB', count = 2 }},
            {{ op = 'ipc-attach', name = 'v', from = 'a', agents = {attached_for:?} }},
            {{ op = 'copy', {copy} }}]"
        );
        planted.sandbox.write("case.toml", steps);
        let mut run = planted.hsa_stress("run", fault);
        run.args(["case.toml", "--device=emulated:mi300x-8"]);
        planted.sandbox.outcomes(&mut run).remove(0)
    };
    let pull = "from = 'v[0]', to = 'own'";
    for (attached_for, copy, is_waived) in [
        (&["gpu:0"][..], pull, true),
        (&["gpu:0"], "from = 'v[0]', to = 'own', size = 0", false),
        (&["gpu:0"], "from = 'own', to = 'v[0]'", false),
        (&["gpu:0"], "from = 'v[0]', to = 'v[1]'", false),
        (&["gpu:0", "gpu:1"], pull, false),
    ] {
        let sound = run("", attached_for, copy);
        assert_eq!(sound.new_findings().count(), 0, "{sound:?}");
        let why = sound.not_checked.get(&Check::Leak);
        assert_eq!(why.is_some(), is_waived, "{copy}: {why:?}");
        let fault = match is_waived {
            true => "guard-page-leak",
            false => "leaks-once",
        };
        assert_finds(&run(fault, attached_for, copy), fault, "leak/");
    }
}

/// Threads that wait only for one another are no excuse.
#[test]
fn a_stall_among_busy_threads_is_caught() {
    let busy = (1..8).map(|thread| {
        format!("{{ op = 'repeat', thread = {thread}, for = '5s', steps = [{{ op = 'query' }}] }},")
    });
    let steps = format!(
        "checks = ['latency']\nsteps = [{{ op = 'parallel', threads = 8, steps = [{}
        {{ op = 'repeat', thread = 0, times = 4600, max-latency = '200ms', steps = [
            {{ op = 'alloc', name = 'b', size = '16 KiB' }}, {{ op = 'free', name = 'b' }}] }}] }}]",
        String::from_iter(busy)
    );
    let planted = Planted::around(None);
    planted.sandbox.write("case.toml", steps);
    let run = || {
        planted
            .sandbox
            .outcomes(planted.hsa_stress("run", "stall").arg("case.toml"))
    };
    // Other tests may truly starve the threads of one run.
    let mut outcomes = std::iter::repeat_with(run).take(5).flatten();
    let is_starved =
        |it: &Outcome| it.findings.is_empty() && it.not_checked.contains_key(&Check::Latency);
    let checked = outcomes.find(|it| !is_starved(it));
    let outcome = checked.expect("some run checks latency");
    assert_finds(&outcome, "stall", "latency/hsa_amd_memory_pool_allocate/");
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn each_fault_in_the_newer_calls_is_caught_by_the_right_check() {
    Planted::around(Some("6.3.3")).is_caught_in(IN_NEWER_CALLS);
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn each_fault_in_sharing_and_ranges_is_caught_by_the_right_check() {
    let planted = Planted::around(Some("6.3.3"));
    planted.is_caught_in(IN_SHARING_AND_RANGES);
    for &(fault, trial, signature) in ON_MI300X {
        let args = [trial, "--device=emulated:mi300x-8"];
        let mut unplanted = planted.hsa_stress("run", "");
        unplanted.args(args).run().never_says(signature);
        assert_finds(&planted.failing_run(fault, &args)[0], fault, signature);
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_crash_and_a_hang_in_a_child_name_it_in_every_report() {
    let planted = Planted::around(Some("6.3.3"));
    for &(fault, trial, signature) in FATAL_IN_A_CHILD {
        let outcome = &planted.failing_run(fault, &[trial, "--timeout=10s"])[0];
        assert_finds(outcome, fault, signature);
        let finding = outcome.findings.last().unwrap();
        assert!(finding.source_line.contains("ipc-attach"), "{finding:?}");
        let Some(Cause::Backtrace(frames)) = &finding.cause else {
            panic!("no backtrace in {finding:?}");
        };
        let mut functions = frames.iter().map(|it| it.function.as_deref());
        assert!(functions.any(|it| it == Some("hsa_amd_ipc_memory_attach")));

        let process = finding.process.unwrap().to_string();
        let mut terminal = planted
            .sandbox
            .hsa_stress(["report", fault, "--out", fault]);
        terminal.exits(1).says(&process);
        let folder = planted.sandbox.path(fault);
        let bug = fs::read_dir(folder.join("bugs")).unwrap().next().unwrap();
        for report in [
            folder.join("report.html"),
            folder.join("junit.xml"),
            bug.unwrap().path().join("bug-report.md"),
        ] {
            let text = fs::read_to_string(&report).unwrap();
            assert!(text.contains(&process), "{}", report.display());
        }
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn every_fault_is_caught_around_the_newest_release() {
    if has_left_archive("7.2.4") {
        return;
    }
    let planted = Planted::around(Some("7.2.4"));
    planted.is_caught_in(&[IN_ANY_RELEASE, IN_NEWER_CALLS].concat());
    planted.survives_each_fatal_fault();
}

#[test]
#[ignore = "needs ROCr 6.4.3"]
fn a_wrong_cost_fails_on_a_release_after_6_3() {
    if has_left_archive("6.4.3") {
        return;
    }
    let cost = IN_ANY_RELEASE
        .iter()
        .filter(|case| case.0 == "double-charge");
    Planted::around(Some("6.4.3")).is_caught_in(&Vec::from_iter(cost.copied()));
}

#[test]
fn a_crash_an_abort_and_a_hang_name_their_call_and_the_run_goes_on() {
    Planted::around(None).survives_each_fatal_fault();
}

#[test]
fn every_fault_is_tested_and_documented() {
    let header = fs::read_to_string(repository("tests/planted/planted.h")).unwrap();
    let page = fs::read_to_string(repository("docs/suite.md")).unwrap();
    let mut planted: Vec<&str> = (header.lines())
        .filter(|line| line.trim_start().starts_with("X("))
        .map(|line| line.split('"').nth(1).unwrap())
        .collect();
    planted.sort_unstable();

    let cases = all_cases();
    // No check judges how latency grows. `bench` shows it.
    let mut tested: Vec<&str> = cases
        .iter()
        .map(|case| case.0)
        .chain(["slow-free"])
        .chain([crate::bugs::INIT_ABORTS])
        .chain(crate::native::faults())
        .chain(crate::sanitizers::FAULTS)
        .chain(crate::reproducers::FAULTS)
        .collect();
    tested.sort_unstable();
    tested.dedup();
    assert_eq!(planted, tested);
    for fault in planted {
        assert!(page.contains(&format!("| `{fault}` |")), "{fault}");
    }
}
