//! Whether our memory grows during a long run.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::rig::Rig;
use crate::{Row, Target};

const MINUTES: usize = 10;
const READINGS_A_MINUTE: usize = 12;

/// The heap and stacks of a supervisor and of its worker that are in RAM.
fn anonymous_kib(supervisor: u32) -> Option<u64> {
    let of_process = |process: fs::DirEntry| {
        let status = fs::read_to_string(process.path().join("status")).ok()?;
        let field = |name| {
            let rest = status.lines().find_map(|line| line.strip_prefix(name))?;
            rest.split_whitespace().next()?.parse::<u64>().ok()
        };
        let family = [field("Pid:")?, field("PPid:")?];
        field("RssAnon:").filter(|_| family.contains(&supervisor.into()))
    };
    let processes = fs::read_dir("/proc").ok()?.flatten();
    processes.filter_map(of_process).reduce(u64::saturating_add)
}

pub fn soak(rig: &Rig) -> Result<Vec<Row>> {
    // The blocks are VRAM, so that what they hold is not counted as ours.
    let mut command = rig.run(&format!(
        "steps = [{{ op = 'random', for = '{MINUTES}min', \
         size = {{ min = 1, max = '8 MiB', distribution = 'log' }}, \
         mix = {{ alloc = 4, free = 4, write = 1, verify = 1, query = 1 }} }}]"
    ))?;
    command.args(["--out", "results"]).stdout(Stdio::null());
    let mut supervisor = command.spawn()?;
    let started = Instant::now();
    let read = |number: usize| {
        let due = Duration::from_secs(60) * number as u32 / READINGS_A_MINUTE as u32;
        std::thread::sleep(due.saturating_sub(started.elapsed()));
        anonymous_kib(supervisor.id())
    };
    let readings: Option<Vec<u64>> = (1..MINUTES * READINGS_A_MINUTE).map(read).collect();
    ensure!(supervisor.wait()?.success(), "the soak has a finding");

    let readings = readings.context("cannot read the soak's memory")?;
    let minutes = readings.chunks(READINGS_A_MINUTE);
    let peaks: Vec<u64> = minutes.flat_map(|all| all.iter().max()).copied().collect();
    eprintln!("the most in each minute, in KiB: {peaks:?}");
    let (first, last, calls) = (peaks[0], peaks[MINUTES - 1], rig.outcome()?.calls);
    Ok(vec![Row {
        what: format!("Soak of {calls} calls: last minute's memory, against the first's"),
        baseline: format!("{first} KiB"),
        ours: format!("{last} KiB"),
        figure: last as f64 / first as f64,
        target: Target::AtMost(1.05),
    }])
}
