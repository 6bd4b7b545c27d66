//! The shrunk program of each real defect fails on a release that has it, and passes on one without.

use std::collections::BTreeSet;
use std::process::Command;

use super::{PROVEN, build, emulate};
use crate::excuses::{ATTACH_BESIDE_CHANGES, PAST_EMPTY_ENTRY, built_in};
use crate::support::{Ran, Run, Sandbox, TIMED_OUT, has_left_archive, warn};

struct Defect {
    /// Its name in `scenarios/known-failures.toml`.
    id: &'static str,
    bad: &'static str,
    /// A release that has the calls and lacks the defect, if we can fetch one.
    good: Option<&'static str>,
    profile: &'static str,
    signature: &'static str,
    /// The scenario's keys beside its steps.
    settings: &'static str,
    steps: &'static [&'static str],
}

const fn defect(
    id: &'static str,
    (bad, good): (&'static str, Option<&'static str>),
    signature: &'static str,
    steps: &'static [&'static str],
) -> Defect {
    Defect {
        id,
        bad,
        good,
        profile: "radeon",
        signature,
        settings: "",
        steps,
    }
}

impl Defect {
    const fn on(self, profile: &'static str) -> Self {
        Self { profile, ..self }
    }

    const fn with(self, settings: &'static str) -> Self {
        Self { settings, ..self }
    }
}

const RESERVE: &str = "{ op = 'reserve', name = 'r', size = '4 MiB' }";
const CREATE: &str = "{ op = 'create', name = 'h', size = '2 MiB' }";
const CREATE_TWO: &str = "{ op = 'create', name = 'h', size = '2 MiB', count = 2 }";
const MAP: &str = "{ op = 'map', name = 'm', handle = 'h', at = 'r' }";
const TO_GPU: &str = "{ op = 'set-access', name = 'm', access = { gpu = 'rw' } }";
const TO_BOTH: &str = "{ op = 'set-access', name = 'm', access = { cpu = 'rw', gpu = 'rw' } }";
const FAIL_IMPORTS: &str = "{ op = 'inject', call = 'prime-fd-to-handle', persistent = true }";
const BLOCK: &str = "{ op = 'alloc', name = 'a', size = '4 MiB' }";
const HOST_BLOCK: &str = "{ op = 'alloc', name = 'a', agent = 'cpu', size = '64 KiB' }";
const IMPORT: &str =
    "{ op = 'export', name = 'fd', from = 'a' }, { op = 'import', name = 'view', from = 'fd' }";
const FREE: &str = "{ op = 'free', name = 'a' }";
const SHARE: &str = "{ op = 'ipc-create', name = 'handle', from = 'a' }";
const ATTACH: &str = "{ op = 'ipc-attach', name = 'view', from = 'a' }";
const ATTACH_STALE: &str = "{ op = 'process', steps = [{ op = 'ipc-attach', name = 'view', from = 'handle', expect = 'any' }] }";

const IPC: &str = "env = { HSA_ENABLE_IPC_MODE_LEGACY = 0 }";
const LEGACY_IPC: &str = "env = { HSA_ENABLE_IPC_MODE_LEGACY = 1 }";
const IPC_BRIEFLY: &str = "env = { HSA_ENABLE_IPC_MODE_LEGACY = 0 }\ntimeout = '4s'";
const IPC_UNFRAGMENTED: &str =
    "env = { HSA_ENABLE_IPC_MODE_LEGACY = 0, HSA_DISABLE_FRAGMENT_ALLOCATOR = 1 }";

#[rustfmt::skip]
const DEFECTS: &[Defect] = &[
    defect("unmap-keeps-memory", ("7.2.4", Some("6.4.3")), "leak/hsa_amd_vmem_handle_release/vmem/vram",
        &[RESERVE, CREATE, MAP, "{ op = 'unmap', name = 'm' }, { op = 'release', name = 'h' }"]),
    defect("create-returns-no-handle", ("6.1.0", Some("6.3.3")), "status/*/vmem/null-result",
        &["{ op = 'create', name = 'a', size = '60%' }", "{ op = 'create', name = 'b', size = '60%', expect = 'OUT_OF_RESOURCES' }"]),
    defect("set-access-cannot-span", ("6.0.2", Some("6.1.0")), "status/hsa_amd_vmem_set_access/*/*",
        &[RESERVE, CREATE_TWO, MAP, TO_GPU]),
    defect("freed-fragment-still-reported", ("5.2.3", Some("6.0.2")), "query/*/*/still-live",
        &["{ op = 'alloc', name = 'a', size = 4096 }"]),
    defect("size-is-rounded", ("5.2.3", Some("6.0.2")), "query/*/*/rounded-size",
        &["{ op = 'alloc', name = 'a', size = 100 }"]),
    defect("fill-writes-low-byte", ("6.3.3", None), "content/*/host/low-byte-fill",
        &["{ op = 'alloc', name = 'a', agent = 'cpu', size = 4096 }", "{ op = 'fill', name = 'a', value = 0x11223344 }"]),
    defect("max-size-grows-at-restart", ("6.3.3", None), "query/*/host/max-size-changed",
        &["{ op = 'reinit' }"]),
    defect("unmap-leaves-hole", ("6.3.3", Some("7.2.4")), "access/hsa_amd_vmem_unmap/vmem/hole",
        &[RESERVE, CREATE, MAP, TO_BOTH]),
    defect("get-access-past-end", ("6.3.3", None), "query/hsa_amd_vmem_get_access/vmem/past-end",
        &[RESERVE, CREATE, MAP, TO_GPU]),
    defect("reservation-is-host-memory", ("6.3.3", Some("6.4.3")), "access/hsa_amd_vmem_address_reserve/vmem/allowed",
        &[RESERVE]),
    defect("reservation-needs-ram", ("6.3.3", Some("6.4.3")), "status/*/vmem/returned-OUT_OF_RESOURCES",
        &["{ op = 'reserve', name = 'r', size = '16 TiB' }"]),
    defect("import-names-hidden-pool", ("6.3.3", Some("6.1.0")), "query/*/shared/wrong-properties",
        &[CREATE, "{ op = 'export', name = 'fd', from = 'h' }, { op = 'import', name = 'i', from = 'fd' }"]),
    defect("failed-map-leaks", ("6.3.3", None), "leak/*/vmem/descriptors",
        &[RESERVE, CREATE, FAIL_IMPORTS, MAP]),
    defect("gpu-permissions-not-enforced", ("6.3.3", None), "access/hsa_amd_memory_async_copy/vmem/allowed",
        &[RESERVE, CREATE, MAP, "{ op = 'set-access', name = 'm', access = { gpu = 'ro' } }, { op = 'fault', name = 'm' }"]),
    defect("unlisted-agents-keep-access", ("6.1.0", Some("6.0.2")), "access/hsa_amd_vmem_set_access/vmem/allowed",
        &[RESERVE, CREATE, MAP, TO_BOTH, TO_GPU]),
    defect("odd-size-keeps-agents", ("6.3.3", Some("5.2.3")), "query/*/host/extra-agents",
        &["{ op = 'alloc', name = 'a', agent = 'cpu', size = 8193 }", "{ op = 'allow-access', name = 'a', agents = 'gpu' }",
          "{ op = 'allow-access', name = 'a', agents = 'cpu' }"]),
    defect("cpu-span-maps-nothing", ("6.1.0", Some("6.3.3")), "content/*/vmem/*",
        &[RESERVE, CREATE_TWO, MAP, TO_BOTH, "{ op = 'verify', name = 'm', by = 'cpu' }"]),
    defect("failed-grant-crashes", ("6.3.3", None), "crash/hsa_amd_vmem_set_access/vmem/signal-11",
        &[RESERVE, CREATE, MAP, FAIL_IMPORTS, TO_GPU]),
    defect("failed-free-is-not-reported", ("6.3.3", None), "leak/*/*/vram",
        &["{ op = 'alloc', name = 'a', size = '4 MiB' }", "{ op = 'inject', call = 'free-memory-of-gpu', persistent = true }",
          "{ op = 'free', name = 'a' }"]),
    defect("import-stays-in-table", ("6.3.3", Some("6.0.2")), "query/hsa_amd_interop_unmap_buffer/*/*",
        &["{ op = 'alloc', name = 'a', size = '4 MiB' }", "{ op = 'export', name = 'fd', from = 'a' }",
          "{ op = 'import', name = 'view', from = 'fd' }", "{ op = 'free', name = 'view' }"]),
    defect("peer-grant-maps-owner", ("6.0.2", Some("6.1.0")), "status/hsa_amd_vmem_set_access/vmem/returned-ERROR",
        &[RESERVE, CREATE, MAP, "{ op = 'set-access', name = 'm', access = { 'gpu:0' = 'rw', 'gpu:1' = 'rw' } }"]).on("mi300x-8"),
    defect("unmap-cannot-span", ("6.3.3", Some("7.2.4")), "status/hsa_amd_vmem_unmap/*/*",
        &[RESERVE, CREATE_TWO, MAP, "{ op = 'unmap', name = 'm[0]', size = '4 MiB' }"]),
    defect("lock-takes-any-flags", ("7.2.4", Some("6.4.3")), "status/hsa_amd_memory_lock_to_pool/*/*",
        &["{ op = 'misuse', case = 'lock-flags' }"]),
    // Earlier releases do not describe mappings or reservations at all.
    defect("mapping-base-is-the-query", ("7.2.4", None), "query/*/vmem/query-as-base",
        &[RESERVE, CREATE, MAP]),
    defect("reservation-past-end", ("7.2.4", None), "query/hsa_amd_pointer_info/vmem/past-end",
        &[RESERVE]),
    defect("alignment-padding-leaks", ("7.2.4", None), "leak/*/vmem/address-space",
        &["{ op = 'reserve', name = 'r', size = '2 MiB', align = '2 MiB', flags = 'no-register' }"]),
    defect("restart-needs-debug-firmware", ("7.2.4", Some("6.3.3")), "status/hsa_init/*/*",
        &["{ op = 'reinit' }"]).on("apu"),
    defect("fork-loses-host-blocks", ("6.4.3", Some("7.2.4")), "access/fork/host/denied",
        &[HOST_BLOCK, "{ op = 'process', start = 'fork', steps = [{ op = 'verify', name = 'a' }] }"]),
    defect("ipc-create-keeps-memory", ("7.2.4", Some("6.4.3")), "leak/*/*/vram",
        &[BLOCK, SHARE, FREE]).with(IPC),
    defect("stale-ipc-handle-names-another", ("6.4.3", Some("7.2.4")), "content/hsa_amd_ipc_memory_attach/*/*",
        &[BLOCK, SHARE, FREE, BLOCK, ATTACH_STALE]).with(IPC),
    defect("refused-attach-keeps-import", ("7.2.4", Some("6.4.3")), "leak/hsa_amd_ipc_memory_attach/*/address-space",
        &[BLOCK, SHARE, FREE, BLOCK, ATTACH_STALE]).with(IPC),
    defect("refused-attach-keeps-addresses", ("6.3.3", None), "leak/hsa_amd_ipc_memory_attach/*/address-space",
        &[BLOCK, SHARE, FREE, BLOCK, ATTACH_STALE]).on("mi300x-8").with(LEGACY_IPC),
    defect("attach-leaks-socket", ("6.1.0", Some("6.3.3")), "leak/*/*/descriptors",
        &[BLOCK, ATTACH]).on("mi300x-8").with(LEGACY_IPC),
    defect("shared-fragments-never-return", ("6.3.3", None), "leak/*/*/vram",
        &["{ op = 'alloc', name = 'a', size = '8 KiB', count = 4 }", SHARE, FREE]).on("mi300x-8").with(LEGACY_IPC),
    defect("fill-of-reservation-crashes", ("7.2.4", Some("6.4.3")), "crash/hsa_amd_memory_fill/*/*",
        &[RESERVE, "{ op = 'fill', name = 'r', value = 0, size = 64, expect = 'any' }"]),
    defect("fill-of-handle-faults", ("6.3.3", Some("6.0.2")), "crash/hsa_amd_memory_fill/vmem/*",
        &[CREATE, "{ op = 'fill', name = 'h', value = 0, size = 64, expect = 'any' }"]),
    defect("fill-of-cpu-mapping-faults", ("7.2.4", Some("6.4.3")), "crash/hsa_amd_memory_fill/vmem/*",
        &[RESERVE, CREATE, MAP, "{ op = 'set-access', name = 'm', access = { cpu = 'rw' } }",
            "{ op = 'fill', name = 'm', value = 0, expect = 'any' }"]),
    defect("detach-destroys-imported-handle", ("6.3.3", None), "status/hsa_amd_vmem_map/*/*",
        &[RESERVE, CREATE, "{ op = 'export', name = 'fd', from = 'h' }, { op = 'import', name = 'i', from = 'fd' }",
            "{ op = 'free', name = 'i', via = 'ipc', expect = 'any' }, { op = 'map', name = 'm', handle = 'i', at = 'r' }"]),
    defect("attached-fragment-is-reused", ("6.3.3", None), "content/*/*/corrupted",
        &["{ op = 'alloc', name = 'a', size = '8 KiB' }", ATTACH, FREE, "{ op = 'alloc', name = 'later', size = '8 KiB' }, { op = 'verify', name = 'view' }"]).with(IPC),
    defect("attached-block-is-graphics", ("6.3.3", None), "query/*/shared/graphics-for-ipc",
        &[BLOCK, ATTACH]).with(IPC),
    defect("attach-takes-any-length", ("6.3.3", None), "status/hsa_amd_ipc_memory_attach/*/*",
        &[BLOCK, SHARE, "{ op = 'ipc-attach', name = 'view', from = 'handle', size = '8 MiB', expect = 'INVALID_ARGUMENT' }"]).with(IPC),
    defect("attach-after-free-hangs", ("6.3.3", None), "timeout/hsa_amd_ipc_memory_attach/*/*",
        &[BLOCK, SHARE, ATTACH, FREE, "{ op = 'process', steps = [{ op = 'ipc-attach', name = 'second', from = 'handle' }] }"]).with(IPC_BRIEFLY),
    defect("ipc-server-outlives-runtime", ("6.3.3", None), "leak/*/*/address-space",
        &[BLOCK, SHARE, "{ op = 'reinit' }"]).with(IPC),
    defect("ipc-create-asserts-on-other-memory", ("7.2.4", None), "crash/hsa_amd_ipc_memory_create/*/*",
        &[RESERVE, CREATE, MAP, "{ op = 'ipc-create', name = 'handle', from = 'm', expect = 'any' }"]).with(IPC),
    defect("export-of-import-crashes", ("6.3.3", None), "crash/hsa_amd_portable_export_dmabuf/*/*",
        &[BLOCK, IMPORT, "{ op = 'export', name = 'again', from = 'view', expect = 'any' }"]),
    defect("interop-unmap-takes-any-block", ("6.3.3", None), "query/hsa_amd_interop_unmap_buffer/*/*",
        &[BLOCK, "{ op = 'free', name = 'a', via = 'interop', expect = 'any' }"]),
    defect("refused-prefetch-aborts", ("7.2.4", None), "crash/hsa_amd_svm_prefetch_async/*/*",
        &[BLOCK, "{ op = 'prefetch', name = 'a', expect = 'any' }"]),
    defect("gpu-exec-cannot-be-read", ("6.3.3", None), "status/hsa_amd_svm_attributes_get/*/*",
        &["{ op = 'alloc', name = 'a', via = 'system', size = 4096 }, { op = 'svm-set', name = 'a', gpu-exec = true }"]),
    defect("retain-needs-first-byte", ("6.3.3", None), "status/hsa_amd_vmem_retain_alloc_handle/*/*",
        &[RESERVE, CREATE, MAP, "{ op = 'retain', name = 'again', from = 'm', offset = 4096 }"]),
    defect("shut-down-keeps-objects", ("6.3.3", None), "leak/*/*/vram",
        &[BLOCK, "{ op = 'reinit', keep = true }"]),
    defect("shut-down-with-mapping-crashes", ("6.4.3", Some("7.2.4")), "crash/hsa_shut_down/*/*",
        &[RESERVE, CREATE, MAP, TO_GPU, "{ op = 'reinit', keep = true }"]),
    defect("unload-is-final", ("6.3.3", Some("6.0.2")), "status/hsa_init/*/*",
        &["{ op = 'reinit', unload = true }"]),
    defect("failed-start-is-final", ("6.3.3", None), "status/hsa_init/*/*",
        &["{ op = 'process', steps = [{ op = 'inject', call = 'get-version', at-start = true }] }"]),
    // Older releases outlive this refusal, but may then hang in the next defect.
    defect("refused-event-aborts", ("7.2.4", None), "crash/*/*/signal-6",
        &["{ op = 'process', steps = [{ op = 'inject', call = 'create-event', at-start = true },
            { op = 'alloc', name = 'a', size = 4096 }] }"]),
    defect("refused-first-event-hangs", ("6.3.3", None), "timeout/hsa_amd_memory_async_copy/*/*",
        &["{ op = 'process', steps = [{ op = 'inject', call = 'create-event', at-start = true },
            { op = 'alloc', name = 'a', agent = 'cpu', size = '64 MiB' }, { op = 'allow-access', name = 'a', agents = 'gpu' },
            { op = 'alloc', name = 'b', size = '64 MiB' }, { op = 'copy', from = 'a', to = 'b' }] }"]).with("timeout = '4s'"),
    defect("refused-memory-aborts", ("6.4.3", None), "crash/hsa_init/*/*",
        &["{ op = 'process', steps = [{ op = 'inject', call = 'map-memory-to-gpu', nth = 5, at-start = true }] }"]),
    defect("refused-queue-aborts", ("7.2.4", None), "crash/hsa_amd_memory_async_copy/*/*",
        &["{ op = 'process', steps = [{ op = 'inject', call = 'create-queue', persistent = true, at-start = true },
            { op = 'alloc', name = 'a', size = 4096 }] }"]),
    defect("odd-size-cannot-be-shared", ("7.2.4", None), "crash/hsa_amd_ipc_memory_create/*/*",
        &["{ op = 'alloc', name = 'a', size = 100 }", SHARE]).with(IPC_UNFRAGMENTED),
    defect("large-attach-hangs", ("6.3.3", Some("7.2.4")), "timeout/hsa_amd_ipc_memory_attach/*/*",
        &["{ op = 'alloc', name = 'a', size = '2 GiB' }", ATTACH]).with(IPC_BRIEFLY),
    defect("detach-of-import-crashes", ("6.1.0", None), "crash/hsa_amd_ipc_memory_detach/*/*",
        &[BLOCK, IMPORT, "{ op = 'free', name = 'view', via = 'ipc', expect = 'any' }"]),
    defect("lock-takes-vram", ("6.1.0", Some("6.3.3")), "query/hsa_amd_memory_lock/*/*",
        &[BLOCK, "{ op = 'lock', name = 'a', expect = 'any' }"]),
    defect("free-revokes-neighbours", ("7.2.4", Some("6.4.3")), "status/hsa_amd_ipc_memory_attach/*/*",
        &["{ op = 'alloc', name = 'a', size = '4 KiB', count = 2 }", SHARE, "{ op = 'free', name = 'a[0]' }, { op = 'ipc-attach', name = 'view', from = 'handle[1]' }"]).with(IPC),
    defect("two-lock-sizes-never-unlock", ("7.2.4", None), "crash/hsa_amd_memory_unlock/*/*",
        &["{ op = 'alloc', name = 'a', via = 'system', size = '8 KiB' }, { op = 'lock', name = 'a', size = '4 KiB' }, { op = 'lock', name = 'a' }"]).with("env = { HSA_USE_SVM = 0 }"),
    defect("ipc-create-takes-freed-block", ("6.4.3", None), "status/hsa_amd_ipc_memory_create/*/*",
        &["{ op = 'alloc', name = 'a', size = '2 MiB' }", FREE, "{ op = 'ipc-create', name = 'handle', from = 'a', expect = 'INVALID_ARGUMENT' }"]).with(IPC),
    defect("ipc-create-leaves-empty-entry", ("7.2.4", Some("6.4.3")), "query/hsa_amd_pointer_info/vram/wrong-type",
        &[PAST_EMPTY_ENTRY]).with(IPC),
    defect("ipc-create-of-attached-crashes", ("6.4.3", None), "crash/hsa_amd_ipc_memory_create/shared/*",
        &["{ op = 'alloc', name = 'a', size = '8 KiB' }", ATTACH, "{ op = 'ipc-create', name = 'again', from = 'view', expect = 'any' }"]).on("mi300x-8").with(LEGACY_IPC),
    defect("attach-for-peer-faults-owner", ("6.4.3", None), "crash/hsa_amd_memory_fill/shared/*",
        &[BLOCK, "{ op = 'ipc-attach', name = 'view', from = 'a', agents = 'gpu:1' }",
            "{ op = 'fill', name = 'view', value = 0, expect = 'any' }"]).on("mi300x-8").with(IPC),
];

/// The defects that are races.
#[rustfmt::skip]
const RACES: &[Defect] = &[
    defect("handle-calls-take-no-lock", ("6.3.3", None), "status/hsa_amd_vmem_handle_release/*/*",
        &[RESERVE, CREATE, MAP, "{ op = 'parallel', threads = 4, steps = [{ op = 'repeat', times = 5000, steps = [
            { op = 'retain', name = 'again', from = 'm' }, { op = 'release', name = 'again' }] }] }"]),
    defect("attach-takes-no-lock", ("7.2.4", None), "crash/hsa_amd_ipc_memory_attach/*/*", &[ATTACH_BESIDE_CHANGES]).with(IPC),
    defect("ipc-create-races-for-token", ("7.2.4", None), "status/hsa_amd_ipc_memory_attach/*/*",
        &["{ op = 'alloc', name = 'a', size = '1 MiB', count = 128 }",
            "{ op = 'parallel', threads = 2, steps = [{ op = 'ipc-create', name = 'handle', from = 'a' }] }",
            "{ op = 'ipc-attach', name = 'view', from = 'handle' }"]).with(IPC),
];

impl Defect {
    fn named(id: &str) -> &'static Self {
        DEFECTS.iter().find(|it| it.id == id).unwrap()
    }

    /// `repro`, on its scenario and the release that has it.
    fn repro(&self, sandbox: &Sandbox) -> Command {
        sandbox.write("s.toml", self.scenario());
        sandbox.hsa_stress(["repro", "s.toml", "--runtime", self.bad])
    }

    /// Runs its program. With IPC, a stop of the runtime may crash it or fail its next handle
    /// (`ipc-server-outlives-runtime`), and then it gets two more runs. A hang or a wrong verdict gets none.
    fn verdict(&self, program: &mut Command) -> Ran {
        let retries = 2 * u32::from(self.scenario().contains("op = 'ipc-"));
        for _ in 0..retries {
            let ran = program.run();
            if matches!(ran.code, Some(0 | 1 | TIMED_OUT)) {
                return ran;
            }
            warn(&format!(
                "the program of {} gave no verdict, and runs again\n{ran}",
                self.id
            ));
        }
        program.run()
    }

    fn scenario(&self) -> String {
        format!(
            "{}\nsteps = [\n{}\n]",
            self.settings,
            self.steps.join(",\n")
        )
    }

    fn has_a_program_that_follows_it(&self) {
        let sandbox = Sandbox::new();
        sandbox.write("s.toml", self.scenario());
        let device = format!("--device=emulated:{}", self.profile);
        let on = |release| [device.as_str(), "--runtime", release];

        let mut run = sandbox.hsa_stress(["run", "s.toml"]);
        run.args(on(self.bad)).run().says(self.id);
        let mut repro = sandbox.hsa_stress(["repro", "s.toml", "--signature", self.signature]);
        let ran = repro.args(on(self.bad)).arg("--time=3s").exits(0);
        let program = build(&sandbox, &ran.says(PROVEN).stdout);
        let ran = self.verdict(&mut emulate(&program, &on(self.bad)));
        ran.exited(1).says("BUG");
        if let Some(good) = self.good.filter(|good| !has_left_archive(good)) {
            // Shrinking drops this where it is the default, as it is not on older releases.
            let mut run = emulate(&program, &on(good));
            run.env("HSA_ENABLE_IPC_MODE_LEGACY", "0");
            self.verdict(&mut run).exited(0).says("ok");
        }
    }
}

#[test]
#[ignore = "needs every tested release"]
fn each_defect_has_a_program_that_fails_only_where_it_is() {
    for defect in DEFECTS.iter().filter(|it| !has_left_archive(it.bad)) {
        eprintln!("{}", defect.id);
        defect.has_a_program_that_follows_it();
    }
}

/// The runtime's own thread aborts, so a program that does not wait for it may end first.
#[test]
#[ignore = "needs ROCr 7.2.4"]
fn a_program_waits_for_a_call_that_may_be_refused() {
    let defect = Defect::named("refused-prefetch-aborts");
    if !has_left_archive(defect.bad) {
        let ran = defect.repro(&Sandbox::new()).arg("--time=3s").exits(0);
        ran.says("\n    await_signal();");
    }
}

/// With more arenas, the new block may miss the old one's address, and the attach then hangs.
#[test]
#[ignore = "needs ROCr 6.4.3"]
fn a_program_with_ipc_has_one_arena_as_a_worker_does() {
    let defect = Defect::named("stale-ipc-handle-names-another");
    if !has_left_archive(defect.bad) {
        let ran = defect.repro(&Sandbox::new()).arg("--no-shrink").exits(0);
        ran.says("mallopt(M_ARENA_MAX, 1);").says(PROVEN);
    }
}

/// Otherwise it would now and then crash there, even on a release that lacks its bug.
#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_program_with_ipc_ends_without_a_stop_that_cannot_show_its_bug() {
    let (defect, sandbox) = (Defect::named("attach-takes-any-length"), Sandbox::new());
    let mut repro = defect.repro(&sandbox);
    let ran = repro.args(["--no-shrink", "--signature", defect.signature]);
    ran.exits(0).says(PROVEN).never_says("hsa_shut_down()");
}

#[test]
#[ignore = "needs ROCr 6.3.3 and 7.2.4"]
fn each_race_has_a_program_that_fails() {
    for race in RACES.iter().filter(|it| !has_left_archive(it.bad)) {
        let sandbox = Sandbox::new();
        sandbox.write(
            "s.toml",
            format!("checks = ['status']\n{}", race.scenario()),
        );
        let mut repro = sandbox.hsa_stress(["repro", "s.toml", "--tries=100", "--time=1s"]);
        let ran = repro
            .args(["--runtime", race.bad, "--signature", race.signature])
            .run();
        // Threads that never run at the same moment show it to no worker either.
        if ran.stderr.contains("did not fail") {
            warn(&format!(
                "NOT CHECKED: the program of {}, which needs two free cores",
                race.id
            ));
        } else {
            ran.says(PROVEN).says("run_threads(");
        }
    }
}

#[test]
fn every_known_failure_is_in_the_table() {
    let list = built_in();
    let known = BTreeSet::from_iter(list.all().iter().map(|it| it.id.as_str()));
    assert_eq!(known, DEFECTS.iter().chain(RACES).map(|it| it.id).collect());
}
