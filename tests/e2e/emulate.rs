//! `emulate`, `profiles` and `completions`.

use std::path::Path;

use crate::support::{Run, Sandbox, hsa_stress};

#[test]
fn the_program_keeps_its_arguments_and_exit_code() {
    hsa_stress([
        "emulate",
        "--",
        "sh",
        "-c",
        "echo \"[$1]\"; exit 7",
        "sh",
        "--a b",
    ])
    .exits(7)
    .says("[--a b]");
    hsa_stress(["emulate", "no-such-program"])
        .exits(2)
        .says("cannot run no-such-program");
}

#[test]
fn the_runtime_comes_first_and_the_users_settings_stay() {
    let variables = ["HSA_RUNTIME_LIBRARY", "LD_LIBRARY_PATH", "LD_PRELOAD"];
    let ran = hsa_stress(["emulate", "printenv"])
        .args(variables)
        .env("LD_LIBRARY_PATH", "/mine")
        .env("LD_PRELOAD", "libm.so.6")
        .exits(0);
    let [library, search_path, preload] = ran.stdout.lines().collect::<Vec<_>>()[..] else {
        panic!("{ran}");
    };
    let folder = Path::new(library).parent().unwrap().display();
    assert!(Path::new(library).is_file());
    assert!(search_path.starts_with(&format!("{folder}:")) && search_path.ends_with(":/mine"));
    assert!(preload.ends_with("libhsa_stress_preload.so:libm.so.6"));
}

#[test]
fn the_driver_loads_from_a_cache_with_a_space_in_its_path() {
    let sandbox = Sandbox::new();
    let library = sandbox.write("libhsa-runtime64.so.1", "");
    hsa_stress(["emulate", "cat", "/proc/self/maps"])
        .env("HSA_STRESS_RUNTIME", library)
        .env("HSA_STRESS_CACHE", sandbox.path("my cache"))
        .exits(0)
        .says("my cache/libraries/libhsa_stress_preload.so");
}

#[test]
fn a_printed_profile_is_a_valid_file_and_a_broken_one_names_its_line() {
    let sandbox = Sandbox::new();
    hsa_stress(["profiles"]).exits(0).says("small-bar");
    let profile = hsa_stress(["profiles", "tiny"]).exits(0).stdout;
    sandbox.write("mine.toml", profile);
    sandbox.write("bad.toml", "[gpu]\nvrom = 1\n");
    let emulate = |device| sandbox.hsa_stress(["emulate", "--device", device, "true"]);

    emulate("emulated:mine.toml").exits(0);
    emulate("emulated:bad.toml")
        .exits(2)
        .says("bad.toml: line 2");
    emulate("emulated:tinny").exits(2).says("tiny");
    emulate("hardware").exits(2);
}

#[test]
fn a_gpu_newer_than_the_runtime_cannot_be_tested() {
    let old = Sandbox::new();
    let library = old.write("libhsa-runtime64.so.1.5.0", "");
    hsa_stress(["emulate", "--device", "emulated:mi300x-8", "true"])
        .env("HSA_STRESS_RUNTIME", library)
        .exits(125)
        .says("too new for this runtime");
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish"] {
        hsa_stress(["completions", shell])
            .exits(0)
            .says("driver-log");
    }
}
