//! The places where an installed ROCm keeps its runtime, searched without running anything.

use std::path::{Path, PathBuf};
use std::{env, fs, iter};

use super::{SONAME, on_path, pip};
use crate::cache::env_path;

/// Prefixes and libraries that may exist, best first. Later ones are worked out only on demand.
pub(super) fn candidates(root: &Path) -> impl Iterator<Item = PathBuf> {
    let library_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let library_path: Vec<_> = env::split_paths(&library_path)
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(SONAME))
        .collect();
    env_path("ROCM_PATH")
        .into_iter()
        .chain([root.join("opt/rocm")])
        .chain(library_path)
        .chain(iter::once_with(|| in_loader_cache(root)).flatten())
        .chain([root.join("usr/local"), root.join("usr")])
        .chain(iter::once_with(|| python_packages(root)).flatten())
}

/// The loader's cache ends in a table of C strings, with the full path of every library.
fn in_loader_cache(root: &Path) -> Option<PathBuf> {
    let cache = fs::read(root.join("etc/ld.so.cache")).ok()?;
    let strings = cache.rsplit(|&byte| byte == 0);
    strings
        .filter(|string| string.ends_with(SONAME.as_bytes()))
        .find_map(|string| Some(root.join(str::from_utf8(string).ok()?.strip_prefix('/')?)))
}

/// Where pip would have put AMD's `rocm-sdk-core`, or PyTorch, for the Python in use.
fn python_packages(root: &Path) -> impl Iterator<Item = PathBuf> {
    let prefixes = [
        env_path("VIRTUAL_ENV"),
        env_path("CONDA_PREFIX"),
        on_path("python3").and_then(|python| Some(python.parent()?.parent()?.to_owned())),
        env_path("HOME").map(|home| home.join(".local")),
        Some(root.join("usr/local")),
    ];
    prefixes
        .into_iter()
        .filter_map(|prefix| fs::read_dir(prefix?.join("lib")).ok())
        .flat_map(Iterator::flatten)
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"))
        .flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.path().join(site)))
        .flat_map(|site| [pip::FOLDER, "torch"].map(|package| site.join(package)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loader_cache_gives_the_full_path() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("etc")).unwrap();
        let strings = format!("\0/lib/libm.so.6\0/srv/rocm/lib/{SONAME}\0{SONAME}\0");
        fs::write(root.path().join("etc/ld.so.cache"), strings).unwrap();
        let expected = root.path().join("srv/rocm/lib").join(SONAME);
        assert_eq!(in_loader_cache(root.path()), Some(expected));
    }
}
