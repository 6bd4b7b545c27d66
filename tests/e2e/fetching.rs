//! Finding and fetching runtimes.

mod debian;
mod layouts;
mod newer_libc;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, iter};

use crate::support::{Ran, Run, Sandbox, has_left_archive, hsa_stress, releases};

const PRINT_LIBRARY: [&str; 3] = ["emulate", "printenv", "HSA_RUNTIME_LIBRARY"];

/// A scenario that fails on every release.
const WRONG: &str = "steps = [{ op = 'alloc', name = 'a', size = 0 }]";

/// A program that starts the runtime, allocates, and prints where the runtime was loaded from.
const STARTS: &str = r#"
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <hsa/hsa.h>
    #include <stdio.h>
    #include <stdlib.h>
    static hsa_status_t allocate(hsa_region_t region, void *block) {
        return hsa_memory_allocate(region, 4096, block) ? HSA_STATUS_SUCCESS : HSA_STATUS_INFO_BREAK;
    }
    static hsa_status_t regions(hsa_agent_t agent, void *block) {
        return hsa_agent_iterate_regions(agent, allocate, block);
    }
    int main(void) {
        void *block;
        Dl_info info;
        if (hsa_init() || hsa_iterate_agents(regions, &block) != HSA_STATUS_INFO_BREAK) return 1;
        dladdr(dlsym(RTLD_NEXT, "hsa_init"), &info);
        printf("started %s\n", realpath(info.dli_fname, NULL));
        return hsa_memory_free(block);
    }
"#;

fn library_of(release: &str) -> PathBuf {
    let mut find = hsa_stress(PRINT_LIBRARY);
    let ran = find.env("HSA_STRESS_RUNTIME", release).exits(0);
    ran.stdout.trim_end().into()
}

/// A machine with no ROCm and an empty cache. Its only programs are those in `bin`.
struct FreshMachine(Sandbox);

impl FreshMachine {
    fn new() -> Self {
        let sandbox = Sandbox::new();
        sandbox.script("bin/printenv", r#"echo "$HSA_RUNTIME_LIBRARY""#);
        Self(sandbox)
    }

    /// Adds a conda client that counts its downloads, and runs `midway` halfway through each.
    fn with_client(self, midway: &str) -> Self {
        let client = format!(
            r#"PATH=/usr/bin:/bin
            while [ "$1" != --prefix ]; do shift; done
            echo "$3" >> downloads
            mkdir "$2" "$2/lib" "$2/conda-meta" || exit
            touch "$2/lib/libhsa-runtime64.so.1"
            {midway}
            touch "$2/conda-meta/rocr-runtime-${{3#*=}}-0.json""#
        );
        self.0.script("bin/micromamba", &client);
        self
    }

    fn find_runtime(&self) -> Command {
        let mut command = self.0.hsa_stress(PRINT_LIBRARY);
        command
            .env_clear()
            .env("PATH", self.0.path("bin"))
            .env("HOME", self.0.root())
            .env("HSA_STRESS_SYSROOT", self.0.root());
        command
    }
}

#[test]
fn concurrent_first_runs_share_one_download() {
    let machine = FreshMachine::new().with_client("sleep 0.2");
    let start = || {
        let mut command = machine.find_runtime();
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    };
    let runs: Vec<_> = iter::repeat_with(start).take(4).collect();
    let mut announcements = 0;
    for run in runs {
        let ran = Ran::from(run.wait_with_output().unwrap());
        ran.says("conda-6.3.3");
        assert_eq!(ran.code, Some(0), "{ran}");
        announcements += ran
            .stderr
            .matches("Fetching ROCm 6.3.3 from conda-forge")
            .count();
    }
    assert_eq!(announcements, 1);
    assert_eq!(machine.0.read("downloads"), "rocr-runtime=6.3.3\n");
}

#[test]
fn an_interrupted_download_is_never_used() {
    // The first download outlives the run that started it, and then writes to the prefix.
    let machine = FreshMachine::new().with_client(
        r#"if mkdir first; then echo > started; sleep 0.3; touch "$2/lib/stale" done; exit; fi"#,
    );
    let started = machine.0.path("started");
    Command::new("mkfifo").arg(&started).exits(0);
    let mut first = machine
        .find_runtime()
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    File::open(started).unwrap().read_exact(&mut [0]).unwrap();
    first.kill().unwrap();
    first.wait().unwrap();

    let second = machine.find_runtime().exits(0);
    assert!(machine.0.path("done").exists(), "it did not wait");
    assert!(
        !Path::new(second.stdout.trim_end())
            .with_file_name("stale")
            .exists()
    );
    assert_eq!(machine.0.read("downloads").lines().count(), 2);
}

#[test]
fn offline_uses_the_cache_and_nothing_else() {
    let machine = FreshMachine::new().with_client("");
    let offline = || {
        let mut command = machine.find_runtime();
        command.env("HSA_STRESS_OFFLINE", "1");
        command
    };
    offline().exits(125).says("--offline forbids");
    offline()
        .env("HSA_STRESS_RUNTIME", "6.1.0")
        .exits(125)
        .says("6.1.0");
    assert!(!machine.0.path("downloads").exists());

    machine.find_runtime().exits(0);
    offline()
        .exits(0)
        .says("conda-6.3.3")
        .never_says("Fetching");
}

#[test]
fn a_failed_fetch_passes_on_what_the_client_said() {
    let machine = FreshMachine::new().with_client("echo the proxy said no >&2; exit 1");
    machine.find_runtime().exits(125).says("the proxy said no");
    FreshMachine::new()
        .find_runtime()
        .env("HSA_STRESS_RUNTIME", "6.1.0")
        .exits(125)
        .says("none of micromamba, mamba and conda is on PATH")
        .says("apt-get is not on PATH");
}

#[test]
fn an_installed_runtime_is_preferred_in_the_documented_order() {
    let machine = FreshMachine::new().with_client("");
    let path = |name| machine.0.path(name);
    for folder in [
        "venv/lib/python3.12/site-packages/torch/lib",
        "venv/lib/python3.12/site-packages/_rocm_sdk_core/lib",
        "usr/lib64",
        "libs",
        "opt/rocm/core-7.9/lib",
        "opt/rocm/core-7.14/lib",
        "opt/rocm/core/lib",
        "opt/rocm/lib",
        "mine/lib",
    ] {
        let library = machine
            .0
            .write(&format!("{folder}/libhsa-runtime64.so.1"), "");
        let ran = machine
            .find_runtime()
            .env("VIRTUAL_ENV", path("venv"))
            .env("LD_LIBRARY_PATH", path("libs"))
            .env("ROCM_PATH", path("mine"))
            .exits(0);
        assert_eq!(Path::new(ran.stdout.trim_end()), library);
    }
}

#[test]
#[ignore = "needs a conda client and Debian 12"]
fn every_release_comes_with_its_headers() {
    let sandbox = Sandbox::new();
    let source = r#"
        #include <hsa/hsa_ext_amd.h>
        int main(void) { const char *text; return hsa_status_string(HSA_STATUS_SUCCESS, &text); }
    "#;
    for release in releases() {
        let program = sandbox.compile_c("status", source, Some(release));
        hsa_stress(["emulate", "--runtime", release])
            .arg(program)
            .exits(0);
    }
}

#[test]
#[ignore = "needs a conda client and Debian 12"]
fn an_ordinary_user_fetches_with_a_conda_client_and_without() {
    let sandbox = Sandbox::new();
    let fetch = |runtime, path| {
        let mut command = sandbox.hsa_stress_as_ordinary_user(&PRINT_LIBRARY);
        command
            .env("HSA_STRESS_RUNTIME", runtime)
            .env("PATH", path)
            .exits(0)
    };
    fetch("apt", "/usr/bin:/bin".into()).says(".cache/hsa-stress/runtimes/apt-");
    fetch("6.3.3", env::var_os("PATH").unwrap()).says(".cache/hsa-stress/runtimes/conda-");
    if has_left_archive("7.2.4") {
        return;
    }
    fetch("7.2.4", "/usr/bin:/bin".into()).says(".cache/hsa-stress/runtimes/debian-");
    (sandbox.hsa_stress_as_ordinary_user(&["run", "smoke", "--runtime", "7.2.4", "--offline"]))
        .exits(0)
        .says("ROCm 7.2.4 (Debian)");
}
