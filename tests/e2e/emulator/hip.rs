//! Real HIP programs, on the emulated driver.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::process::Command;

use hsa_stress_emulator::KERNEL_DISPATCH_EXIT_CODE;

use super::COMMON;
use super::tools::tool;
use crate::support::{Run, Sandbox, has_left_archive};

/// Where `.ci/run` unpacks the libraries of Debian's ROCm 7.2.4.
pub(super) const DEBIAN_LIBRARIES: &str = "rocm-7.2.4/usr/lib/x86_64-linux-gnu";

pub const MEMORY: &str = include_str!("hip.c");
const KERNELS: &str = include_str!("hip_kernels.c");

/// A program named `hip`, built for one release of HIP.
pub struct Hip {
    pub sandbox: Sandbox,
    release: &'static str,
    runtime: OsString,
    library_path: OsString,
}

impl Hip {
    /// For conda-forge's 6.3.3 or Debian's 7.2.4.
    pub fn compile(source: &str, release: &'static str) -> Self {
        let sandbox = Sandbox::new();
        let (runtime, folder, version) = match release {
            "7.2.4" => (release.into(), tool(DEBIAN_LIBRARIES), "7"),
            _ => (tool("hip").into(), tool("hip/lib"), "6"),
        };
        let libraries =
            ["amdhip64", "hiprtc"].map(|it| folder.join(format!("lib{it}.so.{version}")));
        // Debian's compiler library opens HIP by the name that only its development package has.
        symlink(&libraries[0], sandbox.path("libamdhip64.so")).unwrap();
        let source = sandbox.write("hip.c", [COMMON, include_str!("hip.h"), source].concat());
        let mut compile = Command::new("cc");
        compile
            .arg(source)
            .args(libraries)
            .arg("-Wl,--allow-shlib-undefined");
        compile.arg("-o").arg(sandbox.path("hip")).exits(0);
        Self {
            library_path: env::join_paths([sandbox.root(), &folder]).unwrap(),
            sandbox,
            release,
            runtime,
        }
    }

    fn on_each_release(source: &str) -> impl Iterator<Item = Self> {
        let releases = ["6.3.3", "7.2.4"].into_iter();
        (releases.filter(|it| !has_left_archive(it))).map(|it| Self::compile(source, it))
    }

    /// `hsa-stress WORDS -- ./hip CASE`, where no word holds a space.
    pub fn command(&self, words: &str, case: &str) -> Command {
        let mut command = self.sandbox.hsa_stress(words.split(' '));
        (command.arg("--runtime").arg(&self.runtime))
            .args(["--", "./hip", case])
            .env("LD_LIBRARY_PATH", &self.library_path)
            .env("HSA_ENABLE_IPC_MODE_LEGACY", "0");
        command
    }
}

const CASES: [&str; 8] = [
    "copies",
    "fills",
    "rectangles",
    "streams",
    "pools",
    "managed",
    "virtual_memory",
    "ipc",
];

#[test]
#[ignore = "needs HIP 6.3.3 and 7.2.4"]
fn ordinary_memory_calls_move_the_right_bytes() {
    for hip in Hip::on_each_release(MEMORY) {
        hip.command("emulate", "allocation").exits(0);
        for case in CASES {
            hip.command("emulate", case).exits(0);
        }
        for case in ["fills", "rectangles", "streams", "peers"] {
            hip.command("emulate --device emulated:mi300x-8", case)
                .exits(0);
        }
        if hip.release == "7.2.4" {
            hip.command("emulate --device emulated:strix-halo", "copies")
                .exits(0);
        }
    }
}

#[test]
#[ignore = "needs HIP 6.3.3 and 7.2.4"]
fn a_check_finds_nothing_in_them_but_the_known_defects() {
    for hip in Hip::on_each_release(MEMORY) {
        for case in CASES {
            let mut check = hip.command("emulate --check", case);
            match (hip.release, case) {
                // Its pools are made of vmem.
                ("7.2.4", "virtual_memory" | "pools") => {
                    check.exits(1).says("a CPU mapping that hsa_amd_vmem_map")
                }
                ("7.2.4", "ipc") => check.exits(1).says("that hsa_amd_ipc_memory_create made"),
                _ => check.exits(0).says("No finding"),
            };
        }
    }
}

#[test]
#[ignore = "needs HIP 6.3.3 and 7.2.4"]
fn a_kernel_of_the_programs_own_is_named_and_never_taken_for_hips() {
    for hip in Hip::on_each_release(KERNELS) {
        for (case, name) in [
            ("growing_cache", "`scale`"),
            ("impostor", "`__amd_rocclr_streamOpsWrite`"),
        ] {
            let ran = hip
                .command("emulate", case)
                .exits(KERNEL_DISPATCH_EXIT_CODE);
            ran.says(name).says("--kernels skip");
        }
    }
}

#[test]
#[ignore = "needs HIP 6.3.3 and 7.2.4"]
fn a_skipped_kernel_still_gets_its_scratch() {
    for hip in Hip::on_each_release(KERNELS) {
        for profile in ["radeon", "mi300x-8"] {
            let words = format!("emulate --kernels skip --device emulated:{profile}");
            let [small, large] = ["small_scratch", "large_scratch"].map(|case| {
                let ran = hip.command(&words, case).exits(0);
                ran.says("skipped 4 kernels")
                    .stdout
                    .trim()
                    .parse::<u64>()
                    .unwrap()
            });
            assert!(0 < small && 10 * small < large, "{small} and {large} MiB");
        }
    }
}

#[test]
#[ignore = "needs HIP 6.3.3 and 7.2.4"]
fn a_growing_cache_leaks_only_on_7_2_4_whether_checked_or_replayed() {
    for hip in Hip::on_each_release(KERNELS) {
        let mut check = hip.command("emulate --check --kernels skip", "growing_cache");
        let ran = check.exits(i32::from(hip.release == "7.2.4"));
        ran.says("skipped 8 kernels")
            .says("reached in hsa_amd_vmem_handle_create, from growing_cache (hip+0x");
        if hip.release == "7.2.4" {
            ran.says("leak: 256 MiB of GPU 0's VRAM stayed after hsa_amd_vmem_handle_release")
                .says("released: in hsa_amd_vmem_address_free");
        }

        let mut record = hip.command("record --kernels skip -o app.toml", "growing_cache");
        record.exits(0).says("skipped 8 kernels");
        assert_eq!(
            hip.sandbox
                .read("app.toml")
                .matches(r#"op = "create""#)
                .count(),
            8
        );
        let mut replay = hip
            .sandbox
            .hsa_stress(["run", "app.toml", "--runtime", hip.release]);
        let ran = replay.exits(0);
        ran.never_says("skipped");
        assert_eq!(
            ran.stdout.contains("unmap-keeps-memory"),
            hip.release == "7.2.4",
            "{ran}"
        );
    }
}

#[test]
#[ignore = "needs HIP 6.3.3 and 7.2.4"]
fn a_recording_keeps_managed_memory_and_ipc() {
    for hip in Hip::on_each_release(MEMORY) {
        let managed: &[&str] = match hip.release {
            "7.2.4" => &["svm-set", "prefetch", "no-register"],
            _ => &["svm-set", "prefetch"],
        };
        for (case, words) in [("managed", managed), ("ipc", &["process", "ipc-attach"])] {
            hip.command("record -o app.toml", case).exits(0);
            let scenario = hip.sandbox.read("app.toml");
            for word in words {
                assert!(
                    scenario.contains(&format!("\"{word}\"")),
                    "{word} in\n{scenario}"
                );
            }
            let mut replay = hip
                .sandbox
                .hsa_stress(["run", "app.toml", "--runtime", hip.release]);
            replay.exits(0).never_says("skipped");
        }
    }
}
