//! Choosing a device, and saying why one cannot be used.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::{EXECUTABLE, Ran, Run, Sandbox, hsa_stress};

const NODES: &str = "sys/devices/virtual/kfd/kfd/topology/nodes";

/// The files by which a machine shows its GPUs.
struct Host(Sandbox);

impl Host {
    /// It has an AMD sound card and another vendor's GPU, neither of which counts.
    fn new() -> Self {
        let host = Self(Sandbox::new());
        host.add_card("0000:01:00.0", "0x10de", "0x030000");
        host.add_card("0000:02:00.1", "0x1002", "0x040300");
        host
    }

    fn add_card(&self, address: &str, vendor: &str, class: &str) {
        let folder = format!("sys/bus/pci/devices/{address}");
        self.0
            .write(&format!("{folder}/vendor"), format!("{vendor}\n"));
        self.0
            .write(&format!("{folder}/class"), format!("{class}\n"));
    }

    fn add_topology_node(&self, node: u32, minor: u32) {
        let properties = format!("location_id 768\ndrm_render_minor {minor}\n");
        self.0
            .write(&format!("{NODES}/{node}/properties"), properties);
    }

    fn add_device_file(&self, path: &str, mode: u32) {
        let _ = fs::remove_file(self.0.path(path));
        fs::set_permissions(self.0.write(path, ""), Permissions::from_mode(mode)).unwrap();
    }

    /// Runs a command that must find it cannot test, and must say what to do about that.
    #[track_caller]
    fn refuses(&self, args: &[&str]) -> Ran {
        let ran = (self.0.hsa_stress_as_ordinary_user(args))
            .env_clear()
            .env("HOME", self.0.root())
            .env("HSA_STRESS_SYSROOT", self.0.root())
            .exits(125);
        ran.says("remedy: ");
        ran
    }
}

#[test]
fn each_obstacle_is_named_and_none_leads_to_emulation() {
    let host = Host::new();
    host.refuses(&["--device", "hardware"])
        .says("no AMD GPU on the PCI bus");
    host.refuses(&["info", "--device", "hardware"])
        .says("no AMD GPU on the PCI bus")
        .says("no HSA runtime is installed");

    let both_say = |text| {
        host.refuses(&["info"]).says(text);
        host.refuses(&["run"]).says(text);
    };
    host.add_card("0000:03:00.0", "0x1002", "0x120000");
    both_say("at 0000:03:00.0, but no /dev/kfd, as the amdgpu driver is not loaded");
    host.0.write("sys/module/amdgpu/initstate", "live\n");
    both_say("--device /dev/kfd");
    host.add_device_file("dev/kfd", 0o000);
    both_say("no permission to open /dev/kfd");
    host.add_device_file("dev/kfd", 0o666);
    host.add_topology_node(0, 0);
    both_say("the driver offers this process no GPU");
    host.add_topology_node(1, 128);
    host.add_topology_node(2, 129);
    both_say("/dev/dri/renderD128 is missing");
    host.add_device_file("dev/dri/renderD129", 0o000);
    both_say("no permission to open /dev/dri/renderD129");

    // The other GPU stays hidden, as in a container that was given one of two.
    host.add_device_file("dev/dri/renderD129", 0o666);
    host.refuses(&["info"])
        .says("no HSA runtime is installed")
        .never_says("/dev/");
}

#[test]
fn auto_emulates_only_with_no_sign_of_a_gpu() {
    let host = Host::new();
    host.refuses(&["info", "--offline"]).says("emulated:radeon");
    host.0.write("opt/rocm/.info/version", "6.3.3-74\n");
    host.refuses(&["run"])
        .says("no AMD GPU")
        .says("seems meant to have a GPU");
}

#[test]
fn wsl_has_a_diagnosis_of_its_own() {
    let host = Host::new();
    host.0.write(
        "proc/sys/kernel/osrelease",
        "6.6.87.2-microsoft-standard-WSL2\n",
    );
    host.refuses(&["run", "--device", "hardware"])
        .says("this is WSL");
    host.refuses(&["info", "--offline"]).says("emulated:radeon");

    // The node is there for any maker's GPU, so it alone is no reason not to emulate.
    host.add_device_file("dev/dxg", 0o666);
    host.refuses(&["info", "--offline"]).says("emulated:radeon");

    host.0.write("opt/rocm/README", "");
    for device in ["auto", "hardware"] {
        host.refuses(&["run", "--device", device])
            .says("this is WSL")
            .never_says("PCI");
    }
}

#[test]
fn a_runtime_that_will_not_load_cannot_be_tested() {
    let sandbox = Sandbox::new();
    sandbox.write("broken.so", "not a library");
    for command in ["info", "run"] {
        for runtime in ["broken.so", "absent"] {
            sandbox
                .hsa_stress([command, "--runtime", runtime])
                .exits(125)
                .says(runtime);
        }
    }
}

#[test]
fn driver_options_are_refused_on_hardware() {
    hsa_stress(["run", "--device", "hardware", "--inject", "mmap"])
        .exits(2)
        .says("need an emulated device");
}

/// A sandbox with `four.toml`, a profile of four GPUs.
fn four_gpus() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write(
        "four.toml",
        "[gpu]\nchip = 'gfx1030'\nvram = '4 GiB'\ncount = 4\n",
    );
    sandbox
}

/// The command told to use hardware, on a machine that an outer `emulate` makes up.
fn on_apparent_hardware(sandbox: &Sandbox, args: &[&str]) -> Command {
    let mut command = sandbox.hsa_stress(["emulate", "--device", "emulated:four.toml", EXECUTABLE]);
    command
        .args(args)
        .args(["--device", "hardware", "--lock-dir", "locks"]);
    command
}

#[test]
fn gpus_are_counted_and_picked() {
    let sandbox = four_gpus();
    let run = |options: &[&str]| {
        let mut command =
            sandbox.hsa_stress(["smoke/allocation", "--device", "emulated:four.toml"]);
        command.args(options);
        command
    };
    run(&["--expect-gpus", "4"]).exits(0);
    run(&["--expect-gpus", "8"])
        .exits(125)
        .says("expected 8 GPUs");
    run(&["--expect-gpus", "2", "--gpu", "3,1"]).exits(0);
    run(&["--gpu", "4"]).exits(125).says("there is no GPU 4");
}

#[test]
fn on_hardware_only_the_chosen_gpu_is_locked() {
    let sandbox = four_gpus();
    let info = on_apparent_hardware(&sandbox, &["info", "--gpu", "2"]).exits(0);
    on_apparent_hardware(&sandbox, &["run", "smoke/allocation", "--gpu", "2"]).exits(0);

    let locks: Vec<_> = fs::read_dir(sandbox.path("locks"))
        .unwrap()
        .flatten()
        .collect();
    assert_eq!(locks.len(), 1);
    let name = locks[0].file_name().into_string().unwrap();
    info.says(
        name.trim_start_matches("hsa-stress-")
            .trim_end_matches(".lock"),
    );
}

#[test]
fn on_hardware_disruption_needs_leave() {
    let sandbox = four_gpus();
    let steps = "steps = [{ op = 'alloc', name = 'a', size = 1 }]";
    sandbox.write("rude.toml", format!("requires = ['disruptive']\n{steps}"));
    on_apparent_hardware(&sandbox, &["run", "rude.toml"])
        .exits(125)
        .says("--disruptive");
    on_apparent_hardware(&sandbox, &["run", "rude.toml", "--disruptive"]).exits(0);
    sandbox.hsa_stress(["run", "rude.toml"]).exits(0);
}

#[test]
fn info_shows_pools_and_the_drivers_figures() {
    hsa_stress(["info", "--device", "emulated:radeon"])
        .exits(0)
        .says("libhsa-runtime64.so")
        .says("gfx1030")
        .says("coarse, 16 GiB")
        .says("of 16 GiB VRAM");
}
