//! AMD's wheel, PyTorch and the system's packages, each laid out around a real runtime.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::{STARTS, WRONG, library_of};
use crate::support::{Run, Sandbox, hsa_stress};

/// Copies the library of `release` to `name`, and the libraries that came with it to `others`.
fn copy_runtime(sandbox: &Sandbox, release: &str, name: &str, others: &str) {
    let library = library_of(release);
    sandbox.write(name, fs::read(&library).unwrap());
    let mut list = hsa_stress(["emulate", "--runtime", release, "ldd"]);
    let listing = list.arg(&library).exits(0).stdout;
    let cache = library.ancestors().find(|it| it.ends_with("runtimes"));
    let cache = cache.and_then(Path::parent).unwrap();
    for (soname, rest) in listing
        .lines()
        .filter_map(|it| it.trim().split_once(" => "))
    {
        let file = Path::new(rest.rsplit_once(" (").unwrap().0);
        if file.starts_with(cache) {
            sandbox.write(&format!("{others}/{soname}"), fs::read(file).unwrap());
        }
    }
}

/// Puts a wheel of `version` in the index under the sandbox.
fn publish_wheel(sandbox: &Sandbox, version: &str) {
    let lib = format!("{version}/_rocm_sdk_core/lib");
    let (library, others) = (
        format!("{lib}/libhsa-runtime64.so.1"),
        format!("{lib}/rocm_sysdeps/lib"),
    );
    copy_runtime(sandbox, "6.3.3", &library, &others);
    let record = format!("rocm_sdk_core-{version}.dist-info");
    for (name, text) in [
        (
            "METADATA",
            &*format!("Metadata-Version: 2.1\nName: rocm-sdk-core\nVersion: {version}\n"),
        ),
        (
            "WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        ),
        ("RECORD", ""),
    ] {
        sandbox.write(&format!("{version}/{record}/{name}"), text);
    }
    let wheel = format!("rocm_sdk_core-{version}-py3-none-any.whl");
    let page = sandbox.write(
        "index/rocm-sdk-core/index.html",
        format!("<!DOCTYPE html><a href=\"{wheel}\">{wheel}</a>"),
    );
    Command::new("python3")
        .args(["-m", "zipfile", "--create"])
        .arg(page.with_file_name(wheel))
        .args(["_rocm_sdk_core", &record])
        .current_dir(sandbox.path(version))
        .exits(0);
}

#[test]
#[ignore = "needs pip and ROCm 6.3.3"]
fn a_nightly_wheel_comes_from_the_index_in_pips_settings() {
    const NIGHTLY: &str = "6.3.3a20250101";
    let sandbox = Sandbox::new();
    publish_wheel(&sandbox, NIGHTLY);
    let index = sandbox.path("index").display().to_string();
    let settings = format!(
        "[global]\nindex-url = file://{}\nrequire-virtualenv = true\n[install]\nuser = true\n",
        index.replace(' ', "%20")
    );
    let settings = sandbox.write("pip.conf", settings);
    sandbox.write("wrong.toml", WRONG);
    let run = |version: &str| {
        let mut run = sandbox.hsa_stress(["run", "smoke", "wrong.toml", "--runtime"]);
        run.arg(format!("pip:{version}"))
            .env("HSA_STRESS_CACHE", sandbox.path("cache"))
            .env("PIP_CONFIG_FILE", &settings)
            .env_remove("PIP_INDEX_URL")
            .env_remove("PIP_EXTRA_INDEX_URL");
        run
    };
    run("7.14.0").exits(125).says(NIGHTLY).says("remedy");
    run(NIGHTLY).arg("--offline").exits(125);
    (run(NIGHTLY).exits(1))
        .says("2 passed")
        .says(&format!("ROCm 6.3.3 (pip:{NIGHTLY})"))
        .says(&format!("--runtime pip:{NIGHTLY}"));
    fs::remove_dir_all(index).unwrap();
    run(NIGHTLY)
        .exits(1)
        .says("2 passed")
        .never_says("Fetching");
    run("latest").exits(2).says("no exact version");
}

#[test]
#[ignore = "needs ROCm 6.3.3"]
fn pytorchs_runtime_serves_workers_and_linked_programs() {
    let sandbox = Sandbox::new();
    let torch = "venv/lib/python3.12/site-packages/torch";
    let library = format!("{torch}/lib/libhsa-runtime64.so");
    copy_runtime(&sandbox, "6.3.3", &library, &format!("{torch}/lib"));
    let installed = |arguments: &[&str]| {
        (sandbox.hsa_stress(arguments).env_clear())
            .env("HOME", sandbox.root())
            .env("HSA_STRESS_SYSROOT", sandbox.root())
            .env("VIRTUAL_ENV", sandbox.path("venv"))
            .exits(0)
    };
    let inferred = "ROCm 6.2 to 6.3 (judging by ROCr 1.14)";
    installed(&["info"]).says(inferred);
    installed(&["bisect", "smoke/allocation", torch]).says(inferred);

    sandbox.write(&format!("{torch}/version.py"), "rocm = '6.3.3'");
    installed(&["run", "smoke"]).says("ROCm 6.3.3 (installed)");
    sandbox.compile_c("app", STARTS, Some("6.3.3"));
    installed(&["record", "-o", "app.toml", "--runtime", torch, "./app"])
        .says("ROCm 6.3.3 (given by path)")
        .says(&library);
}

#[test]
#[ignore = "needs Debian 12"]
fn a_runtime_is_named_by_dpkg_or_else_by_its_library() {
    let sandbox = Sandbox::new();
    let name = "usr/lib/libhsa-runtime64.so.1";
    copy_runtime(&sandbox, "5.2.3", name, "usr/lib");
    sandbox.write(
        "dpkg/status",
        "Package: libhsa-runtime64-1\nStatus: install ok installed\nArchitecture: all\n\
         Maintainer: none\nDescription: none\nVersion: 5.2.3+dfsg-3\n",
    );
    let info = |files: &Path| {
        sandbox.write(
            "dpkg/info/libhsa-runtime64-1.list",
            format!("{}\n", files.display()),
        );
        let mut info = sandbox.hsa_stress(["info", "--runtime", "."]);
        info.env("DPKG_ADMINDIR", sandbox.path("dpkg")).exits(0)
    };
    info(&sandbox.path(name)).says("Runtime   ROCm 5.2.3 (given by path)");
    info(&sandbox.path("another")).says("Runtime   ROCm 5.0 to 5.2 (judging by ROCr 1.5)");
}
