//! The `[untidy]` table: the ways in which a real machine is less tidy than an emulator need be.

use std::fmt;
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Untidy {
    /// How long a freed buffer stays charged.
    pub late_free: Duration,
    /// The most VRAM that another compute program holds.
    pub neighbour_bytes: u64,
    /// Whether KFD lists its processes in sysfs.
    pub per_process_counter: bool,
    /// Whether the SDMA engines have hung.
    pub dead_copy_engine: bool,
    /// The most VRAM that a graphics client holds.
    pub graphics_neighbour_bytes: u64,
    /// The most GTT that a graphics client holds.
    pub gtt_neighbour_bytes: u64,
    /// Whether the process has a PID namespace of its own, on a machine that others share.
    pub container: bool,
    /// How fast released VRAM is wiped. Zero stands for no time at all.
    pub wipe_bytes_per_second: u64,
    /// Whether the device-wide figures count the GPUs' page tables.
    pub page_tables: bool,
    pub partitions: u32,
}

impl fmt::Display for Untidy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let late_free = humantime::format_duration(self.late_free);
        writeln!(f, "late-free = \"{late_free}\"")?;
        writeln!(f, "neighbour = {}", self.neighbour_bytes)?;
        writeln!(f, "per-process-counter = {}", self.per_process_counter)?;
        writeln!(f, "dead-copy-engine = {}", self.dead_copy_engine)?;
        writeln!(f, "graphics-neighbour = {}", self.graphics_neighbour_bytes)?;
        writeln!(f, "gtt-neighbour = {}", self.gtt_neighbour_bytes)?;
        writeln!(f, "container = {}", self.container)?;
        writeln!(f, "wipe-rate = {}", self.wipe_bytes_per_second)?;
        writeln!(f, "page-tables = {}", self.page_tables)?;
        writeln!(f, "partitions = {}", self.partitions)
    }
}
