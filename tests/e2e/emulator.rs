//! The emulated driver: under the real runtime, and alone.

mod check;
pub mod hip;
mod processes;
mod rocrtst;
mod tools;

use std::path::PathBuf;
use std::process::Command;

use hsa_stress_emulator::{CANNOT_EMULATE_EXIT_CODE, KERNEL_DISPATCH_EXIT_CODE, Launch, Profile};

use crate::support::{Run, Sandbox, has_left_archive, releases};

const COMMON: &str = include_str!("emulator/common.h");

/// A C program that runs the case named by its argument.
struct Cases {
    sandbox: Sandbox,
    program: PathBuf,
    runtime: Option<&'static str>,
}

impl Cases {
    fn compile(source: &str, runtime: Option<&'static str>) -> Self {
        let sandbox = Sandbox::new();
        let program = sandbox.compile_c("cases", &format!("{COMMON}{source}"), runtime);
        Self {
            sandbox,
            program,
            runtime,
        }
    }

    fn on_runtime(runtime: Option<&'static str>) -> Self {
        Self::with_runtime(include_str!("emulator/runtime.c"), runtime)
    }

    fn with_runtime(source: &str, runtime: Option<&'static str>) -> Self {
        Self::compile(
            &[include_str!("emulator/runtime.h"), source].concat(),
            runtime,
        )
    }

    fn without_runtime(source: &str) -> Self {
        Self::compile(&[include_str!("emulator/kfd.h"), source].concat(), None)
    }

    fn case(&self, name: &str, options: &[&str]) -> Command {
        let mut command = self.sandbox.hsa_stress(["emulate"]);
        command.args(
            self.runtime
                .iter()
                .flat_map(|runtime| ["--runtime", runtime]),
        );
        command.args(options).arg("--").arg(&self.program).arg(name);
        command
    }

    fn on(&self, profile: &str, name: &str) -> Command {
        self.case(name, &["--device", &format!("emulated:{profile}")])
    }

    /// On a gfx1030 of 1 GiB, with `settings` as its `[untidy]` table.
    fn untidy(&self, settings: &str, name: &str) -> Command {
        let profile = format!("[gpu]\nchip = 'gfx1030'\nvram = '1 GiB'\n[untidy]\n{settings}");
        self.sandbox.write("profile.toml", profile);
        self.on("./profile.toml", name)
    }

    /// As [`on`](Self::on), for a case that uses no runtime, so that none is too old for `profile`.
    fn on_driver(&self, profile: &str, name: &str) -> Command {
        let launch = Launch {
            profile: Profile::built_in(profile).unwrap(),
            ..Launch::default()
        };
        let settings = launch
            .env()
            .into_iter()
            .map(|(name, value)| [name, value].join("=".as_ref()));
        let mut command = self.sandbox.hsa_stress(["emulate", "--", "env"]);
        command.args(settings).arg(&self.program).arg(name);
        command
    }

    /// What every release does on the default profile.
    fn check_memory_and_queues(&self) {
        for name in [
            "round_trip",
            "rectangle",
            "locked",
            "managed",
            "counters",
            "barrier",
            "shared_memory",
        ] {
            self.case(name, &[]).exits(0);
        }
        self.case("locked", &[]).env("HSA_USE_SVM", "0").exits(0);
        // By DMA, and by a kernel.
        for sdma in ["1", "0"] {
            let run = |name| self.case(name, &[]).env("HSA_ENABLE_SDMA", sdma).exits(0);
            run("unmapped_page").says("fault at +4096, reason 1");
            run("read_only_page").says("fault at +4096, reason 2");
            run("freed_page").says("fault at +0");
        }
        self.case("blits", &[]).exits(0);
        self.case("kernel", &[])
            .exits(KERNEL_DISPATCH_EXIT_CODE)
            .says("with no name and the digest 0x")
            .says("--kernels skip");
        let mut skipping = self.case("kernel", &["--kernels", "skip"]);
        skipping.exits(0).says("skipped 2 kernels");
    }
}

#[test]
fn clearing_vram_costs_no_ram() {
    Cases::on_runtime(None).case("clears", &[]).exits(0);
}

#[test]
fn the_runtime_copies_locks_faults_and_counts() {
    Cases::on_runtime(None).check_memory_and_queues();
}

#[test]
fn threads_copy_more_than_the_ring_holds() {
    Cases::on_runtime(None).case("batches", &[]).exits(0);
}

#[test]
fn each_profile_copies_and_runs_out_at_its_limit() {
    let cases = Cases::on_runtime(None);
    for profile in ["small-bar", "apu", "apu-carveout", "tiny", "busy", "untidy"] {
        cases.on(profile, "round_trip").exits(0);
    }
    // VRAM, less 8 MiB of page tables and 4 MiB that is pinned.
    cases.on("tiny", "exhaust").exits(0).says("244 of 256 MiB");
    cases
        .on("radeon", "exhaust")
        .exits(0)
        .says("16372 of 16384 MiB");
    cases
        .on("apu-carveout", "exhaust")
        .exits(0)
        .says("4084 of 4096 MiB");
}

#[test]
fn the_runtime_absorbs_one_injected_failure_but_not_many() {
    let cases = Cases::on_runtime(None);
    let options = |fault| ["--inject", fault, "--driver-log", "log"];
    cases
        .case("counters", &options("alloc-memory-of-gpu:100"))
        .exits(0);
    let log = cases.sandbox.read("log");
    let allocations = log
        .lines()
        .filter(|line| line.starts_with("-\talloc-memory-of-gpu\t"));
    let failed = allocations
        .enumerate()
        .filter(|(_, line)| line.ends_with("\tENOMEM injected"));
    assert_eq!(
        failed.map(|(index, _)| index + 1).collect::<Vec<_>>(),
        [100]
    );
    // 4104 is HSA_STATUS_ERROR_OUT_OF_RESOURCES.
    cases
        .case("counters", &options("alloc-memory-of-gpu:100+"))
        .exits(1)
        .says("is 4104");
}

#[test]
fn a_dead_copy_engine_leaves_the_rest_working() {
    let cases = Cases::on_runtime(None);
    for name in ["stuck_copy", "barrier", "exhaust"] {
        cases.untidy("dead-copy-engine = true", name).exits(0);
    }
}

const UNTIDY: &str = include_str!("emulator/untidy.c");

#[test]
fn a_noisy_counter_has_quiet_ones_beside_it() {
    let cases = Cases::without_runtime(UNTIDY);
    for (key, moved) in [
        ("neighbour", "vram 1, gtt 0, available 1"),
        ("graphics-neighbour", "vram 1, gtt 0, available 0"),
        ("gtt-neighbour", "vram 0, gtt 1, available 0"),
    ] {
        let setting = format!("{key} = '256 MiB'");
        cases.untidy(&setting, "noise").exits(0).says(moved);
    }
}

#[test]
fn a_process_in_a_container_finds_its_counter_by_moving_it() {
    Cases::without_runtime(UNTIDY)
        .untidy("container = true\nneighbour = '64 MiB'", "container")
        .exits(0);
}

#[test]
fn a_large_free_takes_time_to_be_wiped() {
    Cases::without_runtime(UNTIDY)
        .untidy("wipe-rate = '2 GiB/s'", "wipe")
        .exits(0);
}

#[test]
fn page_tables_outlive_a_small_block_and_go_with_a_large_one() {
    let cases = Cases::without_runtime(UNTIDY);
    for (setting, left) in [
        ("", "12288, 8192 bytes"),
        ("page-tables = false", "0, 0 bytes"),
    ] {
        cases.untidy(setting, "page_tables").exits(0).says(left);
    }
}

#[test]
fn the_shim_survives_rough_use() {
    let cases = Cases::without_runtime(include_str!("emulator/shim.c"));
    for name in [
        "malformed",
        "last_reference",
        "other_files",
        "closed_descriptors",
        "children",
        "scoped_fault",
        "no_descriptors",
    ] {
        cases.case(name, &["--driver-log", name]).exits(0);
    }
    assert!(
        cases
            .sandbox
            .read("malformed")
            .contains("-\tunknown\trequest=0xc0084b7f\tENOTTY\n")
    );
    let log = cases.sandbox.read("scoped_fault");
    let in_scope = log
        .lines()
        .filter(|line| line.starts_with("step 7\tmmap\t"));
    let results: Vec<_> = in_scope
        .filter_map(|line| line.rsplit('\t').next())
        .collect();
    assert_eq!(results, ["ok", "EIO injected", "ok"]);
}

#[test]
fn the_driver_answers_as_each_release_of_linux_does() {
    let cases = Cases::without_runtime(include_str!("emulator/driver.c"));
    let (linux_7_2, linux_6_12) = ("radeon", "mi300x-8");
    for name in ["syncobjs", "private_mapping", "user_pointers"] {
        cases.on_driver(linux_7_2, name).exits(0);
        cases.on_driver(linux_6_12, name).exits(0);
    }
    for name in ["timeline", "profiler", "compute_queues", "no_legacy_ipc"] {
        cases.on_driver(linux_7_2, name).exits(0);
    }
    for name in [
        "ignored_timeline",
        "no_profiler",
        "metadata",
        "queues_by_engine",
    ] {
        cases.on_driver(linux_6_12, name).exits(0);
    }
    for (profile, name, expected) in [
        (linux_7_2, "versions", "KFD 1.23, DRM 3.64"),
        (linux_6_12, "versions", "KFD 1.17, DRM 3.61"),
        ("radeon", "create_info", "4/0x209 2/0x200"),
        ("strix-halo", "create_info", "2/0x200 2/0x200"),
        (
            "radeon",
            "engines",
            "1 compute, 4 SDMA, gfx10.0, core 0xa0300",
        ),
        (
            "mi300a",
            "engines",
            "6 compute, 12 SDMA, gfx9.4, core 0x90403",
        ),
    ] {
        cases.on_driver(profile, name).exits(0).says(expected);
    }
}

#[test]
fn an_unknown_packet_is_named_and_is_no_kernel_dispatch() {
    let cases = Cases::without_runtime(include_str!("emulator/driver.c"));
    for (name, packet) in [
        ("unknown_sdma", "DMA packet 0x0000007e"),
        ("unknown_aql", "AQL packet 0x0000007e"),
        ("unknown_pm4", "PM4 packet 0xc0004900"),
        ("unknown_pm4_in_aql", "PM4 packet 0xc0033700"),
    ] {
        cases
            .case(name, &[])
            .exits(CANNOT_EMULATE_EXIT_CODE)
            .says(packet);
    }
}

#[test]
#[ignore = "needs every release"]
fn every_release_runs_on_it() {
    for release in releases() {
        let cases = Cases::on_runtime(Some(release));
        cases.check_memory_and_queues();
        if release == "7.2.4" {
            cases.on("strix-halo", "blits").exits(0);
        }
        if release != "5.2.3" {
            cases.case("vmem", &[]).exits(0);
            cases.case("interop", &[]).exits(0);
            cases.on("mi300x-8", "round_trip").exits(0);
            cases.on("mi300x-8", "blits").exits(0);
            cases
                .on("mi300x-8", "exhaust")
                .exits(0)
                .says(" of 196608 MiB");
        }
    }
}

#[test]
#[ignore = "needs the recent releases"]
fn a_copy_between_mi300s_takes_the_engines_that_the_links_suggest() {
    for release in releases().into_iter().skip_while(|&it| it != "6.3.3") {
        let cases = Cases::on_runtime(Some(release));
        // One queue on the engine that is wired to the peer, or two on XGMI that share the copy.
        for (profile, queue, expected) in [
            ("mi300x-8", " sdma_engine=0xe ", 1),
            ("mi300a", " kind=0x3 percentage", 2),
        ] {
            let device = format!("emulated:{profile}");
            cases
                .case("peers", &["--device", &device, "--driver-log", "log"])
                .exits(0);
            let queues = cases.sandbox.read("log").matches(queue).count();
            assert_eq!(queues, expected, "{profile} on {release}");
        }
    }
}

#[test]
#[ignore = "needs the recent releases"]
fn legacy_ipc_fails_as_on_a_mainline_kernel() {
    // 0x1001 is HSA_STATUS_ERROR_INVALID_ARGUMENT.
    let (refused, shared) = ("status 0x1001\n", "status 0\n");
    for (release, by_default) in [("6.3.3", refused), ("7.2.4", shared)] {
        if has_left_archive(release) {
            continue;
        }
        let cases = Cases::on_runtime(Some(release));
        let (mut ipc, legacy) = (cases.case("ipc", &[]), "HSA_ENABLE_IPC_MODE_LEGACY");
        ipc.env_remove(legacy).exits(0).says(by_default);
        ipc.env(legacy, "1").exits(0).says(refused);
        ipc.env(legacy, "0").exits(0).says(shared);
    }
}

#[test]
#[ignore = "needs ROCr 7.2.4"]
fn the_large_apus_copy_and_fill_without_having_their_memory() {
    if has_left_archive("7.2.4") {
        return;
    }
    let cases = Cases::on_runtime(Some("7.2.4"));
    for profile in ["strix-halo", "mi300a"] {
        for name in ["round_trip", "rectangle", "locked", "barrier", "interop"] {
            cases.on(profile, name).exits(0);
        }
        cases.on(profile, "exhaust").exits(0).says(" of 65536 MiB");
    }
}

const ISOLATION: &str = include_str!("emulator/isolation.c");

#[test]
fn the_emulated_device_is_found_by_any_spelling() {
    Cases::compile(ISOLATION, None)
        .case("spellings", &[])
        .exits(0);
}

#[test]
#[ignore = "needs user namespaces"]
fn the_machines_own_accelerators_are_out_of_reach() {
    let cases = Cases::compile(ISOLATION, None);
    // In a mount namespace of its own, devices such as /dev/zero pose as the accelerators.
    let machine = cases.sandbox.script(
        "machine",
        "set -e
        mkdir -p dev/accel dev/dri class/accel
        for pair in null:null zero:kfd full:dxg random:udmabuf urandom:accel/accel0 urandom:dri/renderD200; do
            touch dev/${pair#*:}
            mount --bind /dev/${pair%:*} dev/${pair#*:}
        done
        mount --rbind dev /dev
        mount --bind class /sys/class
        ln -sf /dev/kfd link-to-kfd
        exec \"$@\" 9</dev/kfd",
    );
    let on_machine = |command: &mut Command| {
        let mut outer = Command::new("unshare");
        outer.args(["--map-root-user", "--mount"]).arg(&machine);
        outer.arg(command.get_program()).args(command.get_args());
        outer.envs(
            command
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        outer.current_dir(cases.sandbox.root()).exits(0).stdout
    };
    assert_eq!(
        on_machine(Command::new(&cases.program).arg("reach")),
        "7 7 7 7 7 7 7 7 1 1 1 1; other devices: 7\n"
    );
    assert_eq!(
        on_machine(&mut cases.case("reach", &[])),
        "0 0 0 0 0 0 0 0 0 0 0 0; other devices: 7\n"
    );
}
