//! Programs of every kind, on a runtime that needs a newer C library than Debian 12's.

use std::env::consts::ARCH;
use std::process::Command;

use super::{STARTS, WRONG, library_of};
use crate::support::{EXECUTABLE, Ran, Run, Sandbox, has_left_archive, hsa_stress};

const RELEASE: &str = "7.2.4";

/// Runs a shell command under `emulate`, which must succeed.
#[track_caller]
fn shell(sandbox: &Sandbox, command: &str) -> Ran {
    (sandbox.hsa_stress(["emulate", "--runtime", RELEASE, "sh", "-ec", command])).exits(0)
}

fn with_app() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.compile_c("app", STARTS, Some(RELEASE));
    sandbox
}

#[test]
#[ignore = "needs Debian 12 and Python"]
fn the_runtime_loads_however_the_program_is_started() {
    if has_left_archive(RELEASE) {
        return;
    }
    let sandbox = with_app();
    sandbox.script("script", "./app");
    sandbox.write(
        "load.py",
        "import ctypes, subprocess\n\
         assert ctypes.CDLL('libhsa-runtime64.so.1').hsa_init() == 0\n\
         subprocess.run('./app', check=True)",
    );
    for command in [
        "./script",
        "env A=1 ./app",
        "bash -c './app && exec -a other ./app'",
        "/usr/bin/python3 load.py",
        "LD_LIBRARY_PATH=/usr/lib/$(uname -m)-linux-gnu:$LD_LIBRARY_PATH ./app",
    ] {
        shell(&sandbox, command).says("started");
    }
    shell(&sandbox, "ldd app").never_says("not found");
}

#[test]
#[ignore = "needs Debian 12"]
fn a_program_keeps_its_identity_and_can_run_itself_again() {
    if has_left_archive(RELEASE) {
        return;
    }
    let source = r#"
        #include <hsa/hsa.h>
        #include <stdio.h>
        #include <unistd.h>
        int main(int count, char **words) {
            char self[4096] = "";
            if (hsa_init() || readlink("/proc/self/exe", self, sizeof self - 1) < 0) return 1;
            dprintf(1, "%s is %s with %d\n", words[0], self, count);
            return count == 1 && execl("/proc/self/exe", "again", "", "--list", NULL);
        }
    "#;
    let sandbox = Sandbox::new();
    let program = sandbox.compile_c("app", source, Some(RELEASE));
    let path = program.display();
    let expected = format!("./app is {path} with 1\nagain is {path} with 3\n");
    assert_eq!(shell(&sandbox, "./app").stdout, expected);
    let own = shell(&sandbox, "cat /proc/self/cmdline /proc/self/comm").stdout;
    assert_eq!(own, "cat\0/proc/self/cmdline\0/proc/self/comm\0cat\n");
}

#[test]
#[ignore = "needs Debian 12"]
fn no_program_gets_one_c_library_and_the_others_loader() {
    if has_left_archive(RELEASE) {
        return;
    }
    let sandbox = Sandbox::new();
    let version = "getconf GNU_LIBC_VERSION";
    let hosts = Command::new("sh").args(["-c", version]).exits(0).stdout;
    let newer = shell(&sandbox, version).stdout;
    assert_ne!(newer, hosts);
    for launcher in [
        "env -u LD_AUDIT",
        "env -u HSA_STRESS_NEWER_LIBRARIES",
        "env -i",
    ] {
        assert_eq!(
            shell(&sandbox, &format!("{launcher} {version}")).stdout,
            hosts
        );
    }
    let by_loader = "/lib64/ld-linux-x86-64.so.2 /usr/bin/getconf GNU_LIBC_VERSION";
    assert_eq!(shell(&sandbox, by_loader).stdout, hosts);
    let mut older = hsa_stress(["emulate", "--runtime", "5.2.3", "sh", "-c", version]);
    assert_eq!(older.exits(0).stdout, hosts);

    // A program at a fixed address, whose RPATH leads to the host's C library and to a library of
    // its own with much thread-local storage.
    sandbox.write(
        "own.c",
        r#"__thread char big[1 << 16] __attribute__((tls_model("initial-exec")));
           int own(void) { return big[0]; }"#,
    );
    sandbox.write(
        "main.c",
        r#"#include <gnu/libc-version.h>
           #include <stdio.h>
           int own(void);
           int main(void) { printf("glibc %s\n", gnu_get_libc_version()); return own(); }"#,
    );
    let build = format!(
        "mkdir own; cc -shared -fPIC own.c -o own/libown.so
         cc -no-pie main.c -Lown -lown -Wl,--disable-new-dtags \
            -Wl,-rpath,'/usr/lib/{ARCH}-linux-gnu:$ORIGIN/own'
         cd /; \"$OLDPWD/a.out\""
    );
    assert_eq!(shell(&sandbox, &build).stdout, newer);
}

#[test]
#[ignore = "needs Debian 12"]
fn a_path_to_the_runtime_or_to_a_copy_of_it_works_as_well() {
    if has_left_archive(RELEASE) {
        return;
    }
    let sandbox = with_app();
    let library = &*library_of(RELEASE);
    let copy = sandbox.write(
        "copy/libhsa-runtime64.so.1",
        std::fs::read(library).unwrap(),
    );
    let named = "ROCm 7.2.4 (given by path)";
    for (path, name) in [
        (library, named),
        (library.ancestors().nth(4).unwrap(), named),
        (&copy, "ROCm 7.0 or later (judging by ROCr 1.18)"),
    ] {
        for command in [
            &["run", "smoke"][..],
            &["record", "-o", "app.toml", "./app"],
        ] {
            let mut command = sandbox.hsa_stress(command);
            command.env("HSA_STRESS_RUNTIME", path).exits(0).says(name);
        }
    }
    (sandbox.hsa_stress(["run", "smoke", "--offline", "--runtime", "copy"]))
        .env("HSA_STRESS_CACHE", sandbox.path("empty"))
        .exits(125)
        .says("needs a newer C library than this machine's");
}

#[test]
#[ignore = "needs Debian 12"]
fn a_reproducer_builds_and_runs_by_the_commands_in_its_header() {
    if has_left_archive(RELEASE) {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("wrong.toml", WRONG);
    // Hardware is stood in for by an outer emulator, whose own runtime needs no newer C library.
    let as_hardware = ["emulate", "--runtime", "5.2.3", "--"];
    for device in ["emulated", "hardware"] {
        let mut repro = sandbox.hsa_stress(as_hardware);
        repro.args([
            EXECUTABLE,
            "repro",
            "wrong.toml",
            "--lock-dir=.",
            "--device",
            device,
        ]);
        let source = repro.arg("--runtime").arg(RELEASE).exits(0).stdout;
        sandbox.write("repro.c", &source);
        let command = |label| {
            source
                .lines()
                .find_map(|it| it.strip_prefix(label))
                .unwrap()
        };
        let (build, run) = (command(" * Build: "), command(" * Run: "));
        let script = format!("{build} && {}", run.replace("hsa-stress ", "\"$0\" "));
        (sandbox
            .hsa_stress(as_hardware)
            .args(["sh", "-c", &script, EXECUTABLE]))
        .exits(1)
        .says("hsa_amd_memory_pool_allocate");
    }
}
