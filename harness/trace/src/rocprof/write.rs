//! Writes a run's calls as rocprofv3 would have traced them.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hsa_stress_model::machine::Machine;
use hsa_stress_model::tally::CallRecord;
use hsa_stress_scenario::{Call, Trial};

use super::Operation;
use super::csv::agents_path;
use crate::{Cause, TraceError};

const HEADER: &str = r#""Kind","Operation","Agent_Id","Allocation_Size","Address","Correlation_Id","Start_Timestamp","End_Timestamp""#;

/// A trace in rocprofv3's current CSV form, with its list of agents beside it.
#[derive(Debug)]
pub struct CsvWriter {
    path: PathBuf,
    file: BufWriter<File>,
    /// The highest correlation id so far, and the highest of earlier workers. Each worker counts
    /// from 1, and the file must not repeat an id.
    last_id: u64,
    base_id: u64,
}

impl CsvWriter {
    /// Makes the file, with its header, unless one of `trials` came from it or its list of agents.
    pub fn create(path: &Path, trials: &[Trial]) -> Result<Self, TraceError> {
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let inputs = trials.iter().map(|trial| &trial.source);
        let inputs = inputs.flat_map(|source| {
            let file = PathBuf::from(&source.file);
            source
                .stream
                .as_ref()
                .map(|_| agents_path(&file))
                .into_iter()
                .chain([file])
        });
        let inputs = Vec::from_iter(inputs.flat_map(|file| identity(&file)));
        for output in [path, &agents_path(path)] {
            if identity(output).is_some_and(|it| inputs.contains(&it)) {
                return Err(Cause::OverwritesInput.in_file(output));
            }
        }
        let start = || {
            let mut file = BufWriter::new(File::create(path)?);
            writeln!(file, "{HEADER}")?;
            file.flush().map(|()| file)
        };
        Ok(Self {
            path: path.to_owned(),
            file: start().map_err(unwritable(path))?,
            last_id: 0,
            base_id: 0,
        })
    }

    /// Notes that the calls which follow come from another worker.
    pub fn next_worker(&mut self) {
        self.base_id = self.last_id;
    }

    /// Adds calls of the current worker.
    pub fn calls(&mut self, calls: &[CallRecord]) -> Result<(), TraceError> {
        self.write_calls(calls).map_err(unwritable(&self.path))
    }

    /// Writes the list that tells which `Agent N` is a GPU, unless the trace goes to a pipe.
    pub fn agents(&self, machine: &Machine) -> Result<(), TraceError> {
        self.write_agents(machine).map_err(unwritable(&self.path))
    }

    fn write_calls(&mut self, calls: &[CallRecord]) -> io::Result<()> {
        for record in calls {
            let operation = match record.call {
                Call::RegionAllocate | Call::PoolAllocate => Operation::Allocate,
                Call::RegionFree | Call::PoolFree => Operation::Free,
                Call::Create => Operation::VmemAllocate,
                Call::Release => Operation::VmemFree,
                _ => continue,
            };
            let agent = record.agent.map(|(_, node)| format!("Agent {node}"));
            let agent = agent.unwrap_or_default();
            let id = self.base_id + record.correlation_id;
            self.last_id = self.last_id.max(id);
            writeln!(
                self.file,
                r#""MEMORY_ALLOCATION","{operation}","{agent}",{},"{:#018x}",{id},{},{}"#,
                record.size_bytes, record.address, record.start_ns, record.end_ns
            )?;
        }
        self.file.flush()
    }

    fn write_agents(&self, machine: &Machine) -> io::Result<()> {
        if !self.path.symlink_metadata()?.is_file() {
            return Ok(());
        }
        let mut text = "\"Node_Id\",\"Logical_Node_Id\",\"Agent_Type\"\n".to_owned();
        for agent in &machine.agents {
            let kind = if agent.is_gpu() { "GPU" } else { "CPU" };
            text += &format!("{0},{0},\"{kind}\"\n", agent.node);
        }
        fs::write(agents_path(&self.path), text)
    }
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> TraceError {
    move |error| Cause::Unwritable(error).in_file(path)
}
