use super::*;

/// The record that `describe` makes of a file system with these files.
fn record(describe: fn(&mut StackRecord, &Sysroot), files: &[(&str, &str)]) -> StackRecord {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder
            .path()
            .join(name.replace("CARD", "sys/bus/pci/drivers/amdgpu/0000:c1:00.0"));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    }
    let mut stack = StackRecord::new("ROCr", "hardware", false);
    describe(&mut stack, &Sysroot(folder.path().to_owned()));
    stack
}

fn lines(facts: &Facts) -> Vec<String> {
    facts
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect()
}

#[test]
fn describes_a_card_and_its_driver() {
    let stack = record(
        driver::describe,
        &[
            ("sys/module/amdgpu/version", "6.10.5"),
            ("sys/module/amdgpu/parameters/noretry", "-1"),
            ("sys/module/amdttm/parameters/pages_limit", "4096"),
            ("sys/bus/pci/drivers/amdgpu/bind", ""),
            ("CARD/current_compute_partition", "CPX"),
            ("CARD/fw_version/mec_fw_version", "0x000000a0"),
            ("CARD/mem_info_vram_total", "17179869184"),
            ("CARD/mem_info_vram_used", "2097152"),
            ("CARD/serial_number", "12345"),
        ],
    );
    let facts = [
        "amdgpu.parameter.noretry=-1",
        "amdgpu.version=6.10.5 (DKMS)",
        "amdttm.parameter.pages_limit=4096",
        "card.0.compute-partition=CPX",
        "card.0.firmware.mec=0x000000a0",
        "card.0.vram=16 GiB",
    ];
    assert_eq!(lines(&stack.facts), facts);
    let readings = ["card.0.address=0000:c1:00.0", "card.0.vram-used=2 MiB"];
    assert_eq!(lines(&stack.readings), readings);
    assert_eq!(
        lines(&record(driver::describe, &[]).facts),
        ["amdgpu.version=in-tree"]
    );
}

#[test]
fn describes_the_host_with_its_tightest_cgroup_limit() {
    let stack = record(
        host::describe,
        &[
            ("etc/os-release", "NAME=x\nPRETTY_NAME=\"Rocky Linux 8.10\""),
            (
                "proc/meminfo",
                "MemTotal:  8388608 kB\nMemAvailable:  1024 kB",
            ),
            ("proc/self/limits", "Max open files   1024   524288   files"),
            ("proc/self/cgroup", "3:pids:/job\n0::/ada/job"),
            ("sys/fs/cgroup/ada/memory.max", "4096"),
            ("sys/fs/cgroup/ada/job/memory.max", "max"),
            ("sys/fs/cgroup/pids/job/pids.max", "64"),
        ],
    );
    let facts = [
        "cgroup.memory=4096",
        "cgroup.processes=64",
        "limit.nofile=1024",
        "memory.total=8 GiB",
        "os=Rocky Linux 8.10",
    ];
    assert_eq!(lines(&stack.facts), facts);
    assert_eq!(lines(&stack.readings), ["memory.available=1 MiB"]);
}

#[test]
fn keeps_only_the_runtimes_variables() {
    let mut stack = StackRecord::new("ROCr", "hardware", false);
    let names = ["HSA_XNACK", "HSA_STRESS_CACHE", "API_TOKEN", "NOT_HSA_X"];
    host::variables(
        &mut stack,
        names.iter().map(|name| (name.into(), "1".into())),
    );
    assert_eq!(lines(&stack.facts), ["env.HSA_XNACK=1"]);
}

#[test]
fn hides_names_but_not_words_that_contain_them() {
    let redactor = Redactor::new(
        "/home/ada/",
        &["ada".into(), "root".into()],
        "gpu-7.lab.example",
    );
    for (text, public) in [
        ("/home/ada/rocm /home/adam", "~/rocm /home/adam"),
        ("/scratch/ada/adapter", "/scratch/USER/adapter"),
        (
            "root=/dev/mapper/gpu--7--vg-root",
            "root=/dev/mapper/HOST--vg-root",
        ),
        ("gpu-7.lab.example gpu-7 gpu-70", "HOST HOST gpu-70"),
    ] {
        assert_eq!(redactor.redact(text), public);
    }
}

#[test]
fn keeps_only_the_drivers_log_lines() {
    let fault = "3,901,12000345,-;amdgpu 0000:c1:00.0: page fault\n SUBSYSTEM=pci\n";
    assert_eq!(
        kernel_log::driver_line(fault).as_deref(),
        Some("[   12.000345] amdgpu 0000:c1:00.0: page fault")
    );
    assert_eq!(
        kernel_log::driver_line("6,902,12000400,-;eth0: link up\n"),
        None
    );
}
