//! What the loader must be told for a process to use a runtime.
//!
//! A runtime from another Debian suite comes with all that it depends on, down to the C library.
//! The host's own libraries are used wherever they suffice. That is decided at each run, since
//! machines of different ages may share a cache.

use std::env;
use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::Runtime;
use super::debian::Unpacked;
use super::layout::{LINKER_NAME, SONAME};
use crate::cache::Cache;
use crate::embedded;

#[path = "../../handover/src/settings.rs"]
mod handover;

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
const PRELOAD: &str = "LD_PRELOAD";
const AUDIT: &str = "LD_AUDIT";

/// The libraries that a process needs, beyond the host's.
#[derive(Clone, Debug, Default)]
pub(crate) struct Loading {
    /// Searched first.
    folders: Vec<PathBuf>,
    preloaded: Vec<PathBuf>,
    /// Where the host's C library is too old, the folders of a newer one and of the libraries
    /// that were built for it. The host's loader must never search these.
    newer_folders: Vec<PathBuf>,
}

impl Loading {
    pub(crate) fn of(runtime: &Runtime) -> Result<Self> {
        let mut loading = Self::default();
        let folder = runtime.folder();
        loading.folders.push(folder.to_owned());
        // AMD's own builds keep their copies of libdrm, libelf and so on here.
        let bundled = folder.join("rocm_sysdeps/lib");
        loading.folders.extend(bundled.is_dir().then_some(bundled));
        if runtime.library.ends_with(LINKER_NAME) && !folder.join(SONAME).exists() {
            loading.folders.push(link_as_soname(&runtime.library)?);
        }

        // The fetched runtime may be a dependency of the library, as of a wrapper around it.
        let listing = loading.list(&runtime.library);
        let mut files = [&runtime.library].into_iter().chain(&listing.files);
        let Some(unpacked) = files.find_map(|file| Unpacked::holding(file)) else {
            return Ok(loading);
        };
        let own = unpacked.runtime_folders();
        (loading.folders).extend(own.into_iter().filter(|own| own != folder));
        if loading.list(&runtime.library).is_complete {
            return Ok(loading);
        }
        let mut with_dependencies = loading.clone();
        (with_dependencies.folders).extend(unpacked.dependency_folders());
        if with_dependencies.list(&runtime.library).is_complete {
            return Ok(with_dependencies);
        }
        loading.newer_folders = [unpacked.libc_folders(), unpacked.dependency_folders()].concat();
        Ok(loading)
    }

    /// The folder of the C library that is used in place of the host's, if one is.
    pub(crate) fn newer_libc(&self) -> Option<&Path> {
        self.newer_folders.first().map(PathBuf::as_path)
    }

    pub(crate) fn preload(&mut self, library: PathBuf) {
        // LD_PRELOAD has no way to quote a space, but a bare name is sought on the library path.
        match (library.parent(), library.file_name()) {
            (Some(folder), Some(name)) if contains_any(&library, b" :") => {
                self.folders.push(folder.to_owned());
                self.preloaded.push(name.into());
            }
            _ => self.preloaded.push(library),
        }
    }

    /// The variables to set, each with our own entries alone.
    pub(crate) fn variables(&self) -> Result<Vec<(&'static str, OsString)>> {
        let handover = self.newer_libc().map(|_| embedded::HANDOVER.path());
        let lists = [
            (LIBRARY_PATH, &self.folders),
            (PRELOAD, &self.preloaded),
            (AUDIT, &Vec::from_iter(handover.transpose()?)),
            (handover::FOLDERS_VARIABLE, &self.newer_folders),
        ];
        let mut variables = Vec::new();
        for (name, paths) in lists.into_iter().filter(|(_, paths)| !paths.is_empty()) {
            for path in paths {
                ensure!(
                    !contains_any(path, b":;"),
                    "the loader cannot search {}, as its path has a colon or semicolon",
                    path.display()
                );
            }
            variables.push((name, env::join_paths(paths)?));
        }
        Ok(variables)
    }

    /// The same, with whatever the loader's variables hold already after our own entries.
    pub(crate) fn env(&self) -> Result<Vec<(OsString, OsString)>> {
        let extend = |(name, mut value): (&str, OsString)| {
            // An empty entry would mean the current folder.
            let inherited = env::var_os(name).filter(|inherited| !inherited.is_empty());
            if let Some(inherited) = inherited.filter(|_| name != handover::FOLDERS_VARIABLE) {
                value.extend([OsStr::new(":"), &inherited]);
            }
            (name.into(), value)
        };
        Ok(self.variables()?.into_iter().map(extend).collect())
    }

    /// Asks the host's loader what it would load with `library`. None of their code runs.
    fn list(&self, library: &Path) -> Listing {
        let output = Command::new(handover::HOST_LOADER)
            .arg("--list")
            .arg(library)
            .envs(self.env().unwrap_or_default())
            .env_remove(AUDIT)
            .env_remove(PRELOAD)
            // Without this, the listing stops at the first library that is missing.
            .env("LD_TRACE_LOADED_OBJECTS", "1")
            .output();
        let Ok(output) = output else {
            return Listing::default();
        };
        let file = |line: &[u8]| {
            let start = line.iter().position(|&byte| byte == b'/')?;
            let end = line.iter().rposition(|&byte| byte == b' ')?;
            Some(OsStr::from_bytes(line.get(start..end)?).into())
        };
        // It exits with 0 even if a library or a version of one is missing.
        let said = [output.stdout.as_slice(), &output.stderr].concat();
        let lines = output.stdout.split(|&byte| byte == b'\n');
        Listing {
            files: lines.filter_map(file).collect(),
            is_complete: output.status.success()
                && !String::from_utf8_lossy(&said).contains("not found"),
        }
    }
}

#[derive(Default)]
struct Listing {
    files: Vec<PathBuf>,
    /// Whether each library is there, in a version that is new enough.
    is_complete: bool,
}

/// A folder in which `library` has the name that programs link against.
fn link_as_soname(library: &Path) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let entry = Cache::open()?.entry("links", &format!("{:016x}", hasher.finish()));
    entry.get_or_fill(|filling| {
        symlink(library, filling.folder().join(SONAME))?;
        Ok(String::new())
    })?;
    Ok(entry.folder().to_owned())
}

fn contains_any(path: &Path, separators: &[u8]) -> bool {
    let bytes = path.as_os_str().as_encoded_bytes();
    bytes.iter().any(|byte| separators.contains(byte))
}
