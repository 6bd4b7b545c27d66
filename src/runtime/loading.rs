//! What the loader must be told for a process to use a runtime.
//!
//! A runtime from another Debian suite comes with all that it depends on, down to the C library.
//! The host's own libraries are used wherever they suffice. That is decided at each run, since
//! machines of different ages may share a cache.

use std::collections::BTreeSet;
use std::env;
use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hsa_stress_protocol::sanitizer::Sanitizer;

use super::debian::Unpacked;
use super::layout::{LINKER_NAME, SONAME};
use super::{Origin, Runtime, debian, fetch, sanitized};
use crate::cache::Cache;
use crate::embedded;

#[path = "../../handover/src/settings.rs"]
mod handover;

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
const PRELOAD: &str = "LD_PRELOAD";
const AUDIT: &str = "LD_AUDIT";
const CXX_LIBRARY: &str = "libstdc++.so.6";

/// The libraries that a process needs, beyond the host's.
#[derive(Clone, Debug, Default)]
pub(crate) struct Loading {
    /// Searched first.
    folders: Vec<PathBuf>,
    preloaded: Vec<PathBuf>,
    /// Where the host's C library is too old, the folders of a newer one and of the libraries
    /// that were built for it. The host's loader must never search these.
    newer_folders: Vec<PathBuf>,
    /// The library that then starts each program on the newer loader.
    handover: Option<PathBuf>,
    /// What the runtime was built with.
    sanitizer: Option<Sanitizer>,
}

impl Loading {
    pub(crate) fn of(runtime: &Runtime, offline: bool) -> Result<Self> {
        let (library, folder) = (&runtime.library, runtime.folder());
        let mut loading = Self::default();
        loading.folders.push(folder.to_owned());
        // AMD's own builds keep their copies of libdrm, libelf and so on here.
        let bundled = folder.join("rocm_sysdeps/lib");
        loading.folders.extend(bundled.is_dir().then_some(bundled));
        if library.ends_with(LINKER_NAME) && !folder.join(SONAME).exists() {
            loading.folders.push(link(SONAME, library)?);
        }

        // conda-forge builds for old C libraries and brings all else, and a listing takes a process.
        if runtime.origin == Origin::CondaForge {
            return Ok(loading);
        }
        let listing = loading.list(library);
        let sanitized = sanitized::find(library, &listing)?;
        let mut loading = loading.completed(runtime, &listing, offline)?;
        if let Some((sanitizer, file)) = sanitized {
            loading.preload_sanitizer(sanitizer, file, library)?;
        }
        Ok(loading)
    }

    /// Adds what the host lacks of the libraries in the runtime's `listing`.
    fn completed(mut self, runtime: &Runtime, listing: &Listing, offline: bool) -> Result<Self> {
        let (library, folder) = (&runtime.library, runtime.folder());
        // The fetched runtime may be a dependency of the library, as of a wrapper around it.
        let mut files = [library].into_iter().chain(&listing.files);
        if let Some(unpacked) = files.find_map(|file| Unpacked::holding(file)) {
            let own = unpacked.runtime_folders().into_iter();
            self.folders.extend(own.filter(|own| own != folder));
            return self.supplied_from(&unpacked, library);
        }
        if listing.lacking.contains("libc.so.6") {
            let donor = fetch::suite(debian::NEWEST_SUITE, offline).with_context(|| {
                let library = library.display();
                format!("{library} needs a newer C library than this machine's")
            })?;
            let donor = Unpacked::holding(&donor.library).context("the cache is damaged")?;
            return self.supplied_from(&donor, library);
        }
        Ok(self)
    }

    /// A sanitizer works only if it is there from the start of the process.
    fn preload_sanitizer(
        &mut self,
        sanitizer: Sanitizer,
        file: PathBuf,
        library: &Path,
    ) -> Result<()> {
        // So must the C++ library be, whose `throw` it wraps. A newer loader finds its own by name.
        let cxx = match self.handover {
            Some(_) => Some(CXX_LIBRARY.into()),
            None => (self.list(library).files.into_iter()).find(|it| it.ends_with(CXX_LIBRARY)),
        };
        let files = [embedded::SANITIZER_TAP.path()?, file.clone()].into_iter();
        files.chain(cxx).for_each(|file| self.preload(file));
        self.sanitizer = Some(sanitizer);
        sanitized::try_out(&file, self.env()?)
    }

    /// The sanitizer that the runtime was built with.
    pub(crate) fn sanitizer(&self) -> Option<Sanitizer> {
        self.sanitizer
    }

    /// Adds only the libraries that the host lacks or has too old, since the others would hide the
    /// host's from its own programs. If that takes a newer C library, it adds them all.
    fn supplied_from(self, unpacked: &Unpacked, library: &Path) -> Result<Self> {
        let (libc, dependencies) = (unpacked.libc_folders(), unpacked.dependency_folders());
        let find = |folders: &[PathBuf], name: &str| {
            let mut files = folders.iter().map(|folder| folder.join(name));
            files.find(|file| file.exists())
        };
        let mut supplied = self.clone();
        // Each library that is added may need others.
        loop {
            let lacking = supplied.list(library).lacking;
            if lacking.iter().any(|name| find(&libc, name).is_some()) {
                return Ok(Self {
                    newer_folders: [libc, dependencies].concat(),
                    handover: Some(embedded::HANDOVER.path()?),
                    ..self
                });
            }
            let links =
                (lacking.iter()).filter_map(|name| Some(link(name, &find(&dependencies, name)?)));
            let mut links = links.collect::<Result<Vec<_>>>()?;
            links.retain(|folder| !supplied.folders.contains(folder));
            if links.is_empty() {
                return Ok(supplied);
            }
            supplied.folders.extend(links);
        }
    }

    /// The folder of the C library that is used in place of the host's, if one is.
    pub(crate) fn newer_libc(&self) -> Option<&Path> {
        self.newer_folders.first().map(PathBuf::as_path)
    }

    /// The ROCr that the library of `runtime` links to, if that is only a wrapper around one.
    pub(crate) fn wrapped_by(&self, runtime: &Runtime) -> Option<Runtime> {
        let files = self.list(&runtime.library).files;
        let inner = (files.iter()).find(|file| file.ends_with(SONAME) && **file != runtime.library);
        Runtime::at(inner?, Origin::Given)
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
    pub(crate) fn variables(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        let lists = self.lists().into_iter().filter(|it| !it.1.is_empty());
        let lists = lists.map(|(name, paths)| {
            let paths: Vec<_> = paths.iter().map(|path| path.as_os_str()).collect();
            (name, paths.join(OsStr::new(":")))
        });
        lists.chain((self.sanitizer).map(|it| (it.options_variable(), sanitized::options(it))))
    }

    fn lists(&self) -> [(&'static str, &[PathBuf]); 4] {
        [
            (LIBRARY_PATH, &self.folders),
            (PRELOAD, &self.preloaded),
            (AUDIT, self.handover.as_slice()),
            (handover::FOLDERS_VARIABLE, &self.newer_folders),
        ]
    }

    /// Those variables, with whatever they hold already after our own entries.
    pub(crate) fn env(&self) -> Result<Vec<(OsString, OsString)>> {
        for path in self.lists().into_iter().flat_map(|(_, paths)| paths) {
            ensure!(
                !contains_any(path, b":;"),
                "the loader cannot search {}, as its path has a colon or semicolon",
                path.display()
            );
        }
        let extend = |(name, mut value): (&str, OsString)| {
            // An empty entry would mean the current folder.
            let inherited = env::var_os(name).filter(|inherited| !inherited.is_empty());
            if let Some(inherited) = inherited.filter(|_| name != handover::FOLDERS_VARIABLE) {
                value.extend([OsStr::new(":"), &inherited]);
            }
            (name.into(), value)
        };
        Ok(self.variables().map(extend).collect())
    }

    /// Asks the host's loader what it would load with `library`. None of their code runs.
    fn list(&self, library: &Path) -> Listing {
        let output = Command::new(handover::HOST_LOADER)
            .arg(library)
            .envs(self.env().unwrap_or_default())
            .env_remove(AUDIT)
            .env_remove(PRELOAD)
            // As `ldd` does. `--list` would stop at the first library that is missing.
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
        let lacking = |line: &str| {
            let too_old = || line.split_once(": version `")?.0.rsplit('/').next();
            let name = line.trim().strip_suffix(" => not found").or_else(too_old);
            name.map(str::to_owned)
        };
        let lines = output.stdout.split(|&byte| byte == b'\n');
        let said = [output.stdout.as_slice(), &output.stderr].concat();
        let said = String::from_utf8_lossy(&said);
        Listing {
            files: lines.filter_map(file).collect(),
            lacking: said.lines().filter_map(lacking).collect(),
        }
    }
}

#[derive(Default)]
pub(super) struct Listing {
    pub(super) files: Vec<PathBuf>,
    /// The names of the libraries that are missing or too old.
    pub(super) lacking: BTreeSet<String>,
}

/// A folder that holds nothing but `library`, under `name`.
fn link(name: &str, library: &Path) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let entry = Cache::open()?.entry("links", &format!("{name}-{:016x}", hasher.finish()));
    entry.get_or_fill(|filling| {
        symlink(library, filling.folder().join(name))?;
        Ok(String::new())
    })?;
    Ok(entry.folder().to_owned())
}

fn contains_any(path: &Path, separators: &[u8]) -> bool {
    let bytes = path.as_os_str().as_encoded_bytes();
    bytes.iter().any(|byte| separators.contains(byte))
}
