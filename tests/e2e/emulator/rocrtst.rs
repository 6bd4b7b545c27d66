//! AMD's own tests of the runtime, as Debian builds them for ROCm 7.2.4, on the emulated driver.

use std::env;
use std::process::Command;

use hsa_stress_emulator::KERNEL_DISPATCH_EXIT_CODE;

use super::hip::DEBIAN_LIBRARIES;
use super::tools::tool;
use crate::support::{Ran, Run, Sandbox, has_left_archive, hsa_stress, repository};

const FOLDER: &str = "rocm-7.2.4/usr/libexec/rocm/libhsa-runtime64-tests";
/// How often a case is run that ROCr's race in its first start can fail.
const MOST_TRIES: usize = 20;

/// rocrtst links AMD SMI only to print clocks and temperatures, and Debian no longer has that version.
/// This gives it a library whose every function fails.
fn without_smi() -> Sandbox {
    let sandbox = Sandbox::new();
    let mut symbols = Command::new("nm");
    let symbols = symbols
        .arg("-Du")
        .arg(tool(FOLDER).join("rocrtst64"))
        .exits(0)
        .stdout;
    let names = symbols
        .split_whitespace()
        .filter(|it| it.starts_with("amdsmi_"));
    let source = String::from_iter(names.map(|name| format!("int {name}(void) {{ return 1; }}\n")));
    let mut compile = Command::new("cc");
    compile
        .args(["-shared", "-fPIC"])
        .arg(sandbox.write("smi.c", source));
    compile
        .arg("-o")
        .arg(sandbox.path("libamd_smi.so.26"))
        .exits(0);
    sandbox
}

fn run(smi: &Sandbox, case: &str) -> Ran {
    let libraries = env::join_paths([smi.root(), &tool(DEBIAN_LIBRARIES)]).unwrap();
    hsa_stress([
        "emulate",
        "--runtime",
        "7.2.4",
        "--",
        "timeout",
        "120",
        "./rocrtst64",
    ])
    .arg(format!("--gtest_filter=*.{case}"))
    .current_dir(tool(FOLDER))
    .env("LD_LIBRARY_PATH", libraries)
    .run()
}

#[test]
#[ignore = "needs Debian's rocrtst 7.2.4"]
fn each_case_has_the_result_that_the_manual_gives() {
    if has_left_archive("7.2.4") {
        return;
    }
    let (smi, mut count) = (without_smi(), 0);
    let page = std::fs::read_to_string(repository("docs/suite.md")).unwrap();
    let (_, section) = page.split_once("### Under `emulate`").unwrap();
    let section = section.split("\n#").next().unwrap();
    for row in section.lines().filter_map(|it| it.strip_prefix("| ")) {
        let (cases, result) = row.split_once(" | ").unwrap();
        for case in cases.split(", ") {
            let passes = |ran: &Ran| ran.code == Some(0) && ran.stdout.contains("PASSED  ] 1 test");
            if result.starts_with("Passes, unless") {
                assert!((0..MOST_TRIES).any(|_| passes(&run(&smi, case))), "{case}");
            } else if result.starts_with("Passes |") {
                let ran = run(&smi, case);
                assert!(passes(&ran), "{case}: {ran}");
            } else if let Some(kernel) = result.strip_prefix("Needs its kernel ") {
                let ran = run(&smi, &case.replace('\\', ""));
                assert_eq!(ran.code, Some(KERNEL_DISPATCH_EXIT_CODE), "{case}: {ran}");
                ran.says(kernel.trim_end_matches(['*', '`', ' ', '|']));
            } else {
                continue;
            }
            count += 1;
        }
    }
    assert_eq!(count, 23);
}
