//! The folder that keeps fetched runtimes and our unpacked libraries.
//!
//! An entry is a folder. It is filled in place, because a conda prefix cannot be moved, and it
//! counts only once its receipt appears, by a rename. Whoever fills it holds a lock, so
//! concurrent first runs wait for one download, and whatever an interrupted run left is cleared
//! by the next. Reading a finished entry takes no lock and needs no right to write.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, io, path};

use anyhow::{Context, Result, bail, ensure};

/// The variable that moves the cache.
const VARIABLE: &str = "HSA_STRESS_CACHE";

/// The file, inside an entry, that marks it as complete.
const RECEIPT: &str = ".complete";

/// The value of a variable that names a path; empty means unset.
pub(crate) fn env_path(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

pub(crate) struct Cache {
    root: PathBuf,
}

impl Cache {
    /// `HSA_STRESS_CACHE`, else the user's cache folder, else a private temporary one.
    pub(crate) fn open() -> Result<Self> {
        let usual = || {
            let caches = env_path("XDG_CACHE_HOME").or(env_path("HOME").map(|h| h.join(".cache")));
            Some(caches?.join("hsa-stress")).filter(|root| fs::create_dir_all(root).is_ok())
        };
        let root = match env_path(VARIABLE).or_else(usual) {
            Some(root) => path::absolute(root)?,
            None => private_temporary_folder()
                .with_context(|| format!("there is nowhere to keep a cache; set {VARIABLE}"))?,
        };
        Ok(Self { root })
    }

    /// The entry `name` among those of one `kind`, whether or not it exists yet.
    pub(crate) fn entry(&self, kind: &str, name: &str) -> Entry {
        Entry {
            folder: self.root.join(kind).join(name),
        }
    }
}

/// For users with no home, as in many containers. We load code from it, so it must be ours alone.
fn private_temporary_folder() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = path::absolute(env::temp_dir().join(format!("hsa-stress-{user}")))?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)?;
    let found = fs::symlink_metadata(&folder)?;
    ensure!(
        found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0,
        "{} is not private to this user",
        folder.display()
    );
    Ok(folder)
}

/// The folder and the note of the complete entry, in any cache, that `file` is part of.
pub(crate) fn entry_holding(file: &Path) -> Option<(PathBuf, String)> {
    file.canonicalize().ok()?.ancestors().find_map(|folder| {
        let folder = folder.to_owned();
        let entry = Entry { folder };
        let note = entry.get()?;
        Some((entry.folder, note))
    })
}

pub(crate) struct Entry {
    folder: PathBuf,
}

impl Entry {
    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// The note that the entry was completed with, if it is complete.
    pub(crate) fn get(&self) -> Option<String> {
        fs::read_to_string(self.folder.join(RECEIPT)).ok()
    }

    /// As [`Entry::get`], first calling `fill` on an empty folder if nobody has completed it.
    pub(crate) fn get_or_fill(
        &self,
        fill: impl FnOnce(&Filling) -> Result<String>,
    ) -> Result<String> {
        if let Some(note) = self.get() {
            return Ok(note);
        }
        let unwritable = || self.unwritable();
        let lock = self.lock().with_context(unwritable)?;
        if let Some(note) = self.get() {
            return Ok(note);
        }
        self.clear()
            .and_then(|()| fs::create_dir(&self.folder))
            .with_context(unwritable)?;

        let note = fill(&Filling {
            entry: self,
            lock: &lock,
        })
        .inspect_err(|_| {
            // Only to give the space back: the next attempt clears it anyway.
            let _ = self.clear();
        })?;
        self.complete(note)
    }

    /// Gives `work` the folder as it was last left, for files that are kept up to date in place.
    pub(crate) fn update<T>(&self, work: impl FnOnce(&Filling) -> Result<T>) -> Result<T> {
        let lock = fs::create_dir_all(&self.folder).and_then(|()| self.lock());
        work(&Filling {
            entry: self,
            lock: &lock.with_context(|| self.unwritable())?,
        })
    }

    /// The note, first replacing it with what `ask` says if there is none as recent as `lifetime`.
    pub(crate) fn get_or_refresh(
        &self,
        lifetime: Duration,
        ask: impl FnOnce() -> Result<String>,
    ) -> Result<String> {
        let recent = || {
            let written = fs::metadata(self.folder.join(RECEIPT))
                .ok()?
                .modified()
                .ok()?;
            // A file server's clock may be ahead of ours.
            let age = written.elapsed().unwrap_or_default();
            self.get().filter(|_| age < lifetime)
        };
        let refresh = |_: &Filling| recent().map_or_else(|| self.complete(ask()?), Ok);
        recent().map_or_else(|| self.update(refresh), Ok)
    }

    fn complete(&self, note: String) -> Result<String> {
        let draft = self.folder.join(RECEIPT).with_added_extension("new");
        fs::write(&draft, &note)
            .and_then(|()| fs::rename(&draft, self.folder.join(RECEIPT)))
            .with_context(|| self.unwritable())?;
        Ok(note)
    }

    fn unwritable(&self) -> String {
        let folder = self.folder.display();
        format!("cannot write to {folder}; set {VARIABLE} to move the cache")
    }

    fn lock(&self) -> io::Result<File> {
        if let Some(parent) = self.folder.parent() {
            fs::create_dir_all(parent)?;
        }
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(self.folder.with_added_extension("lock"))?;
        file.lock()?;
        Ok(file)
    }

    fn clear(&self) -> io::Result<()> {
        match fs::remove_dir_all(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }
}

/// The sole right to write an entry.
pub(crate) struct Filling<'a> {
    entry: &'a Entry,
    lock: &'a File,
}

impl Filling<'_> {
    pub(crate) fn folder(&self) -> &Path {
        self.entry.folder()
    }

    /// Runs a program that writes to the entry, and returns what it printed.
    ///
    /// Its standard input is the (empty) lock file. If we are killed and it carries on, it keeps
    /// the lock, and the next run waits for it instead of clearing the folder under it.
    pub(crate) fn run(&self, command: &mut Command) -> Result<String> {
        let program = command.get_program().display().to_string();
        let output = command
            .stdin(self.lock.try_clone()?)
            .output()
            .with_context(|| format!("cannot run {program}"))?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            bail!("{program} failed ({}):\n{}", output.status, said.trim_end());
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::thread;

    use super::*;

    fn entry_in(root: &Path) -> Entry {
        let root = root.to_owned();
        Cache { root }.entry("runtimes", "6.3.3")
    }

    #[test]
    fn concurrent_users_fill_an_entry_once() {
        let root = tempfile::tempdir().unwrap();
        let (fills, start) = (AtomicUsize::new(0), Barrier::new(8));
        let use_entry = || {
            start.wait();
            entry_in(root.path()).get_or_fill(|filling| {
                filling.run(Command::new("sleep").arg("0.05"))?;
                Ok(fills.fetch_add(1, Ordering::SeqCst).to_string())
            })
        };
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert_eq!(use_entry().unwrap(), "0"));
            }
        });
    }

    #[test]
    fn a_failed_fill_says_why_and_leaves_nothing() {
        let root = tempfile::tempdir().unwrap();
        let entry = entry_in(root.path());
        let failure = entry.get_or_fill(|filling| {
            filling.run(Command::new("sh").args(["-c", "echo no mirror >&2; exit 1"]))
        });
        assert!(failure.unwrap_err().to_string().contains("no mirror"));
        assert_eq!(entry.get(), None);
        assert!(!entry.folder().exists());
    }
}
