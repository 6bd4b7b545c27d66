//! Lists that are too long for memory: kept in temporary files.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::marker::PhantomData;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use hsa_stress_scenario::Stream;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A list in a file with no name, which is gone once dropped, however the process ends.
#[derive(Debug)]
pub struct Spool<T>(File, PhantomData<T>);

pub struct SpoolWriter<T>(BufWriter<File>, PhantomData<T>);

impl<T: Serialize + DeserializeOwned> Spool<T> {
    pub fn writer() -> io::Result<SpoolWriter<T>> {
        let file = tempfile::tempfile()?;
        Ok(SpoolWriter(BufWriter::new(file), PhantomData))
    }

    /// Where this process and its workers can open the list, each with a position of its own.
    fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into()
    }

    /// The handle by which a trial's source carries the list to a worker.
    pub fn into_stream(self, notes: Vec<String>) -> Stream {
        Stream {
            path: self.path(),
            file: Some(self.0.into()),
            notes,
        }
    }

    pub fn read(&self) -> io::Result<impl Iterator<Item = io::Result<T>> + use<T>> {
        File::open(self.path()).map(items)
    }
}

/// Reads the list from a spool's file.
pub(crate) fn items<T: DeserializeOwned, R: Read>(file: R) -> impl Iterator<Item = io::Result<T>> {
    BufReader::new(file)
        .lines()
        .map(|line| Ok(serde_json::from_str(&line?)?))
}

impl<T: Serialize> SpoolWriter<T> {
    pub fn push(&mut self, item: &T) -> io::Result<()> {
        serde_json::to_writer(&mut self.0, item)?;
        self.0.write_all(b"\n")
    }

    pub fn finish(self) -> io::Result<Spool<T>> {
        let file = self
            .0
            .into_inner()
            .map_err(io::IntoInnerError::into_error)?;
        Ok(Spool(file, PhantomData))
    }
}
