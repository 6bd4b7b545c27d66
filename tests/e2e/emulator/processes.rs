//! Several processes on one emulated device.

use super::Cases;
use super::tools::tool;
use crate::support::{Run, releases};

const PEER: &str = include_str!("peer.h");
const LEGACY: &str = "HSA_ENABLE_IPC_MODE_LEGACY";

fn on_driver() -> Cases {
    Cases::without_runtime(&[PEER, include_str!("processes.c")].concat())
}

fn on_runtime(release: Option<&'static str>) -> Cases {
    Cases::with_runtime(&[PEER, include_str!("ipc.c")].concat(), release)
}

/// Runs `script` in a shell whose sibling holds 64 MiB. `$1` is the program of the cases.
fn beside_server(cases: &Cases, script: &str) -> std::process::Command {
    let script = format!(
        "mkfifo input output; \"$1\" server <input >output &
        exec 5>input; read -r server <output; rm input output
        {script}"
    );
    let mut command = cases.sandbox.hsa_stress(["emulate", "--", "bash", "-ec"]);
    command.args([&script, "bash"]).arg(&cases.program);
    command
}

#[test]
fn a_buffer_lives_until_its_last_reference_in_any_process() {
    let cases = on_driver();
    for name in ["sockets", "inheritance", "forked_mappings"] {
        cases.case(name, &[]).exits(0);
    }
}

#[test]
fn a_forked_child_may_use_the_render_node_but_not_kfd() {
    on_driver().case("forked_devices", &[]).exits(0);
}

#[test]
fn another_devices_dmabuf_is_refused() {
    on_driver().case("other_device", &[]).exits(0);
}

#[test]
fn processes_share_one_budget() {
    on_driver().on("tiny", "budget").exits(0);
}

#[test]
fn killed_processes_give_back_what_they_held_and_no_more() {
    on_driver().case("kills", &[]).exits(0);
}

#[test]
fn descendants_share_a_device_and_a_nested_command_has_its_own() {
    let cases = on_driver();
    let (shared, idle) = ("68 MiB, 1 processes\n", "4 MiB, 0 processes\n");
    for (script, expected) in [
        ("$1 print_usage", shared),
        ("$1 print_usage_after_closing; exit", shared),
        // The first process has gone by then.
        (
            "mkfifo gone; (cat gone; $1 print_usage) & exec 6>gone",
            shared,
        ),
        ("$2 emulate -- $1 print_usage; exit", idle),
        ("exec 5>&-; wait; $1 print_usage", idle),
    ] {
        let script = script.replace("$1", "\"$1\"").replace("$2", "\"$2\"");
        let mut shell = beside_server(&cases, &script);
        let ran = shell.arg(env!("CARGO_BIN_EXE_hsa-stress")).exits(0);
        assert_eq!(ran.stdout, expected, "{script}");
    }
}

#[test]
#[ignore = "needs Debian's rocm-smi"]
fn rocm_smi_sees_a_siblings_memory() {
    let script = "\"$2\" --showmeminfo vram --showpids | sed \"s/^$server\\b/SERVER/\"";
    let ran = beside_server(&on_driver(), script)
        .arg(tool("debian/usr/bin/rocm-smi"))
        .exits(0);
    ran.says("VRAM Total Used Memory (B): 71307264\n");
    let listed = ran.stdout.lines().find(|line| line.starts_with("SERVER"));
    assert!(
        listed.is_some_and(|line| line.contains("67108864")),
        "{ran}"
    );
}

fn check_sharing(release: Option<&'static str>) {
    let cases = on_runtime(release);
    cases.case("restart_in_child", &[]).exits(0);
    let profile = "driver.legacy-ipc = true\n[gpu]\nchip = 'gfx1030'\nvram = '1 GiB'";
    cases.sandbox.write("legacy.toml", profile);
    let mut legacy = cases.on("./legacy.toml", "ipc");
    legacy.env(LEGACY, "1").exits(0).says("blocks: 1 0 0");
    if release == Some("5.2.3") {
        return;
    }
    cases.case("dmabuf", &[]).exits(0);
    if release.is_none_or(|release| release >= "6.3") {
        // 7.2.4's exporter never lets go of its memory.
        let left = if release == Some("7.2.4") {
            "1 1"
        } else {
            "0 0"
        };
        let mut dmabuf = cases.case("ipc", &[]);
        dmabuf
            .env(LEGACY, "0")
            .exits(0)
            .says(&format!("blocks: 1 {left}"));
    }
}

#[test]
fn the_runtime_shares_memory_between_processes() {
    check_sharing(None);
}

#[test]
#[ignore = "needs every release"]
fn every_release_shares_memory_between_processes() {
    releases().into_iter().map(Some).for_each(check_sharing);
}
