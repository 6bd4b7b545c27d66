//! What `build.rs` put inside the executable.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::cache::Cache;

/// One of our shared libraries.
pub(crate) struct Library {
    file_name: &'static str,
    /// A hash of `bytes`, taken at build time, which keeps different builds apart in the cache.
    digest: &'static str,
    bytes: &'static [u8],
}

impl Library {
    /// The library as a file that the loader can open, written on first use.
    pub(crate) fn path(&self) -> Result<PathBuf> {
        let name = format!("{}-{}", self.file_name, self.digest);
        let entry = Cache::open()?.entry("libraries", &name);
        entry.get_or_fill(|filling| {
            fs::write(filling.folder().join(self.file_name), self.bytes)?;
            Ok(String::new())
        })?;
        Ok(entry.folder().join(self.file_name))
    }
}

include!(concat!(env!("OUT_DIR"), "/embedded.rs"));
