//! AMD's own tools, on the emulated driver.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use hsa_stress_emulator::Profile;

use crate::support::{Run, has_left_archive, hsa_stress, repository};

/// Where `.ci/run` puts what these tests need.
pub(super) fn tool(path: &str) -> PathBuf {
    repository("target/ci").join(path)
}

fn emulate(runtime: impl AsRef<OsStr>, profile: &str) -> Command {
    let mut command = hsa_stress([
        "emulate",
        "--device",
        &format!("emulated:{profile}"),
        "--runtime",
    ]);
    command.arg(runtime).arg("--");
    command
}

/// hwloc, which rocrtst asks for a GPU's place, finds devices so.
#[test]
fn the_list_of_pci_devices_has_the_emulated_gpu() {
    let script = "for it in /sys/bus/pci/devices/*; do echo $it; cat $it/class; done";
    let mut list = hsa_stress(["emulate", "--", "sh", "-c", script]);
    let listed = list.exits(0).stdout;
    assert_eq!(listed, "/sys/bus/pci/devices/00ae:03:00.0\n0x030000\n");
}

#[test]
#[ignore = "needs Debian's rocminfo"]
fn rocminfo_lists_each_profiles_agents_and_pools() {
    for profile in Profile::BUILT_IN {
        let (runtime, chip, cpus, gpus, vram_mib) = match *profile {
            "mi300x-8" => ("6.3.3", "gfx942", 2, 8, Some(192 << 10)),
            "mi300a" => ("6.3.3", "gfx942", 4, 4, Some(64 << 10)),
            "strix-halo" => ("7.2.4", "gfx1151", 1, 1, Some(64 << 10)),
            "apu" => ("5.2.3", "gfx1035", 1, 1, None),
            "apu-carveout" => ("5.2.3", "gfx1035", 1, 1, Some(4 << 10)),
            "tiny" => ("5.2.3", "gfx1030", 1, 1, Some(256)),
            _ => ("5.2.3", "gfx1030", 1, 1, Some(16 << 10)),
        };
        if has_left_archive(runtime) {
            continue;
        }
        let ran = emulate(runtime, profile)
            .arg(tool("debian/usr/bin/rocminfo"))
            .exits(0);
        let text = ran.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
        let count = |what: &str| text.matches(what).count();
        assert_eq!(count("Device Type: CPU"), cpus, "{ran}");
        assert_eq!(count(&format!("Name: {chip} ")), gpus, "{ran}");
        assert_eq!(count("FLAGS: COARSE GRAINED"), cpus + gpus, "{ran}");
        if let Some(mib) = vram_mib {
            assert_eq!(
                count(&format!("COARSE GRAINED Size: {}(", mib << 10)),
                gpus,
                "{ran}"
            );
        }
    }
}

#[test]
#[ignore = "needs Debian's rocm-smi"]
fn rocm_smi_shows_the_total() {
    for (profile, gpu, bytes) in [("radeon", 0, 16u64 << 30), ("mi300x-8", 7, 192 << 30)] {
        let mut command = emulate("6.3.3", profile);
        command
            .arg(tool("debian/usr/bin/rocm-smi"))
            .args(["--showmeminfo", "vram"]);
        command
            .exits(0)
            .says(&format!("GPU[{gpu}]\t\t: VRAM Total Memory (B): {bytes}\n"));
    }
}
