//! Where each kind of ROCm installation keeps the runtime, and where it notes its release.

use std::path::{Path, PathBuf};
use std::{env, fs};

use hsa_stress_model::release::RocmVersion;

use super::{apt, conda, pip};
use crate::cache;

/// The name that programs link against.
pub(super) const SONAME: &str = "libhsa-runtime64.so.1";

/// The name that a linker looks for, and the only one under which PyTorch ships the library.
pub(super) const LINKER_NAME: &str = "libhsa-runtime64.so";

/// Debian's folder of libraries, under `/` or `/usr`.
pub(super) fn multiarch() -> String {
    format!("lib/{}-linux-gnu", env::consts::ARCH)
}

/// The library at `path`, or under it if it is a folder.
pub(super) fn library_at(path: &Path) -> Option<PathBuf> {
    if path.is_file() {
        return Some(path.to_owned());
    }
    let named = |names: &'static [&str]| names.iter().map(|name| path.join(name));
    let prefixes = named(&["", "usr", "core"])
        .chain(versioned_cores(path))
        .chain(named(&[pip::FOLDER, "torch"]));
    prefixes
        .flat_map(|prefix| ["lib", "lib64", &multiarch(), ""].map(|folder| prefix.join(folder)))
        .flat_map(|folder| [SONAME, LINKER_NAME].map(|name| folder.join(name)))
        .find(|library| library.is_file())
}

/// The folders `core-VERSION` in which ROCm 7 keeps releases side by side, newest first.
fn versioned_cores(path: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let mut cores: Vec<_> = entries
        .filter_map(|entry| Some((release_in_name(&entry.path())?, entry.path())))
        .collect();
    cores.sort();
    cores.into_iter().rev().map(|(_, core)| core)
}

fn release_in_name(core: &Path) -> Option<RocmVersion> {
    let name = core.file_name()?.to_str()?;
    name.strip_prefix("core-")?.parse().ok()
}

/// 1 and 14 for a library whose real name is `libhsa-runtime64.so.1.14.0`. Wheels drop that name,
/// but most builds also hold the version in a string.
pub(super) fn library_version(library: &Path) -> Option<(u64, u64)> {
    let after = |text: &str, marker| {
        let mut numbers = text
            .split_once(marker)?
            .1
            .split('.')
            .map(|it| it.parse().ok());
        numbers.next()?.zip(numbers.next()?)
    };
    let real = library.canonicalize().ok()?;
    after(real.file_name()?.to_str()?, ".so.").or_else(|| {
        after(
            &String::from_utf8_lossy(&fs::read(&real).ok()?),
            "ROCR BUILD ID: \"",
        )
    })
}

/// The ROCm release that the package of `library` names. The library itself does not know it.
pub(super) fn release_of(library: &Path) -> Option<RocmVersion> {
    let library = library.canonicalize().ok()?;
    let prefix = library.parent()?.parent()?;
    let sources: [&dyn Fn() -> Option<String>; 6] = [
        &|| Some(cache::entry_holding(&library)?.1),
        &|| pip::version_of(prefix),
        &|| fs::read_to_string(prefix.join(".info/version")).ok(),
        &|| conda::release_in(prefix),
        &|| release_of_pytorch(prefix),
        &|| apt::version_owning(&library),
    ];
    let mut releases = sources.iter().filter_map(|source| source()?.parse().ok());
    releases.next().or_else(|| release_in_name(prefix))
}

/// PyTorch's `version.py` has `rocm = '7.1.1'`, or in older builds only `'2.8.0+rocm6.4'`.
fn release_of_pytorch(package: &Path) -> Option<String> {
    let text = fs::read_to_string(package.join("version.py")).ok()?;
    let assigned = text.lines().filter(|line| line.starts_with("rocm"));
    let mut exact = assigned.filter_map(|line| line.split(['\'', '"']).nth(1));
    let release = exact.next().or_else(|| text.split("+rocm").nth(1))?;
    Some(release.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, name: &str, text: &str) -> PathBuf {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    #[test]
    fn the_library_is_found_in_every_usual_layout() {
        let debian = format!("usr/{}/", multiarch());
        let folders = ["", "lib/", "lib64/", &debian, "core/lib/", "core-7.14/lib/"];
        let layouts = folders.map(|folder| format!("{folder}{SONAME}"));
        let python = [
            format!("_rocm_sdk_core/lib/{SONAME}"),
            format!("torch/lib/{LINKER_NAME}"),
        ];
        for layout in layouts.iter().chain(&python) {
            let prefix = tempfile::tempdir().unwrap();
            assert_eq!(library_at(prefix.path()), None);
            let library = write(prefix.path(), layout, "");
            for given in [prefix.path(), library.parent().unwrap(), &library] {
                assert_eq!(library_at(given).as_ref(), Some(&library));
            }
        }
    }

    #[test]
    fn the_newest_of_several_releases_is_chosen() {
        let rocm = tempfile::tempdir().unwrap();
        for core in ["core-7.9", "core-10.0", "core-7.14"] {
            write(rocm.path(), &format!("{core}/lib/{SONAME}"), "");
        }
        let library = library_at(rocm.path()).unwrap();
        assert_eq!(release_of(&library), Some(RocmVersion::new(10, 0, 0)));
    }

    #[test]
    fn each_packager_names_the_release() {
        let wheel = "rocm_sdk_core-7.14.0a20260101.dist-info/METADATA";
        let old_torch = "__version__ = '2.8.0+rocm6.4'\nhip: Optional[str] = '6.4.43482-0f'\n";
        let new_torch = "__version__ = '2.10.0+rocm7.1'\nrocm: Optional[str] = '7.1.1'\n";
        for (prefix, record, text, release) in [
            ("a", "a/.info/version", "6.3.3-74\n", Some("6.3.3")),
            (
                "core-7.14",
                "core-7.14/.info/version",
                "7.14.1",
                Some("7.14.1"),
            ),
            (
                "a",
                "a/conda-meta/rocr-runtime-6.1.0-h0.json",
                "",
                Some("6.1.0"),
            ),
            ("_rocm_sdk_core", wheel, "", Some("7.14.0")),
            ("torch", "torch/version.py", old_torch, Some("6.4.0")),
            ("torch", "torch/version.py", new_torch, Some("7.1.1")),
            ("another_package", wheel, "", None),
            ("a", "a/.info/version", "unknown", None),
        ] {
            let root = tempfile::tempdir().unwrap();
            write(root.path(), record, text);
            let library = write(root.path(), &format!("{prefix}/lib/{SONAME}"), "");
            let found = release_of(&library).map(|found| found.to_string());
            assert_eq!(found.as_deref(), release, "{record}");
        }
    }
}
