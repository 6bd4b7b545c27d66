//! What goes wrong in a check's own calls has a program too.

use std::process::Command;

use super::{PROVEN, build};
use crate::support::{Run, Sandbox, hsa_stress, repository};

const BLOCK: &str = "{ op = 'alloc', name = 'a', size = 8192 }";
const PAGES: &str = "{ op = 'alloc', name = 'a', via = 'system', size = 8192 }";
const IMPORT: &str =
    "{ op = 'export', name = 'fd', from = 'a' }, { op = 'import', name = 'i', from = 'fd' }";
const READ_MOSTLY: &str =
    "{ op = 'svm-set', name = 'a', agents = 'gpu', preferred = 'gpu', read-mostly = true }";
const FILL_VRAM: &str = "{ op = 'alloc', name = 'a', size = '64 MiB', until = 'refused' }";
const RESTART: &str = "{ op = 'reinit' }";

/// A fault of `faults.c`, the finding that it gives, and the steps that show that.
#[rustfmt::skip]
const CASES: &[(&str, &str, &[&str])] = &[
    ("start-aborts", "crash/hsa_init/-/signal-6", &[BLOCK]),
    ("free-exits", "crash/hsa_amd_memory_pool_free/*/exited", &[BLOCK]),
    ("signal-stays", "status/hsa_signal_destroy/-/returned-ERROR", &[BLOCK]),
    ("regions-go", "status/hsa_amd_memory_pool_get_info/-/returned-ERROR", &[RESTART]),
    ("region-differs", "query/*/*/inconsistent", &[BLOCK]),
    ("granule-grows", "query/*/*/attribute-changed", &[RESTART]),
    ("free-has-a-floor", "query/*/vram/free-memory", &[FILL_VRAM]),
    ("free-ends-early", "query/*/vram/free-memory", &[FILL_VRAM]),
    ("lock-is-a-block", "query/*/system/wrong-type", &[PAGES, "{ op = 'lock', name = 'a' }"]),
    ("no-agent-list", "status/hsa_amd_pointer_info/host/returned-ERROR", &[BLOCK]),
    ("no-agent-list", "status/hsa_amd_pointer_info/vram-fragment/returned-ERROR", &[BLOCK]),
    ("svm-is-silent", "status/hsa_amd_svm_attributes_get/*/*", &[PAGES, READ_MOSTLY]),
    ("svm-forgets", "query/hsa_amd_svm_attributes_get/*/*", &[PAGES, READ_MOSTLY]),
    ("import-is-short", "status/*/shared/unusable-result", &["{ op = 'alloc', name = 'a', size = '4 MiB' }", IMPORT]),
    ("import-is-shifted", "content/*/shared/corrupted", &[BLOCK, IMPORT]),
    ("no-handlers", "status/hsa_amd_register_system_event_handler/*/*",
        &["{ op = 'alloc', name = 'a', agent = 'cpu', size = 4096 }", "{ op = 'fault', name = 'a' }"]),
];

/// `faults.c`, built around ROCr 6.3.3.
struct Faults(Sandbox);

impl Faults {
    fn new() -> Self {
        let sandbox = Sandbox::new();
        let library = sandbox.path("faults.so");
        let compile = r#"folder=$(dirname "$HSA_RUNTIME_LIBRARY")
        cc -D_GNU_SOURCE -Wall -shared -fPIC -I "$folder/../include" "$0" -o "$1" \
            -Wl,--no-as-needed "$HSA_RUNTIME_LIBRARY" -ldl -Xlinker -rpath -Xlinker "$folder""#;
        hsa_stress(["emulate", "--runtime=6.3.3", "sh", "-c", compile])
            .args([&repository("tests/e2e/reproducers/faults.c"), &library])
            .exits(0);
        Self(sandbox)
    }

    fn hsa_stress(&self, command: &str, fault: &str) -> Command {
        let mut command = self.0.hsa_stress([command, "--runtime=./faults.so"]);
        command.env("FAULT", fault);
        command
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_fault_in_a_checks_call_has_a_program_that_follows_it() {
    let faults = Faults::new();
    for &(fault, signature, steps) in CASES {
        // A runtime that never starts cannot be tested, so that fault needs a scenario's setting.
        let settings = match fault {
            "start-aborts" => "env = { HSA_DISABLE_FRAGMENT_ALLOCATOR = 1 }",
            _ => "",
        };
        faults.0.write(
            "s.toml",
            format!("{settings}\nsteps = [\n{}\n]", steps.join(",\n")),
        );
        let options = ["s.toml", "--no-shrink", "--signature", signature];
        let ran = faults.hsa_stress("repro", fault).args(options).exits(0);
        let program = build(&faults.0, &ran.says(PROVEN).stdout);
        faults
            .hsa_stress("emulate", "")
            .arg(program)
            .exits(0)
            .says("ok");
    }
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn the_program_of_a_crash_poisons_its_own_heap() {
    let (faults, fault) = (Faults::new(), "uses-freed-record");
    faults.0.write("s.toml", format!("steps = [{BLOCK}]"));
    let mut repro = faults.hsa_stress("repro", fault);
    repro.env(
        "GLIBC_TUNABLES",
        "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0",
    );
    let ran = repro
        .args(["s.toml", "--no-shrink", "--signature=crash/*/*/*"])
        .exits(0);
    let program = build(&faults.0, &ran.stdout);
    let run = |tunables: &[(&str, &str)]| {
        let mut emulate = faults.hsa_stress("emulate", fault);
        emulate
            .env_remove("GLIBC_TUNABLES")
            .envs(tunables.iter().copied());
        emulate.arg(&program).run().code
    };
    assert_eq!(run(&[]), Some(1));
    assert_eq!(
        run(&[("GLIBC_TUNABLES", "glibc.malloc.tcache_count=7")]),
        Some(0)
    );
}
