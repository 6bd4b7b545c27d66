//! The measures that take seconds.

use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hsa_stress_report::words::duration;

use crate::Row;
use crate::Target::{self, AtLeast, AtMost};
use crate::rig::{Cost, Rig, figures, output};

/// The argument that makes this program run [`library_loop`].
pub const LIBRARY_LOOP: &str = "--library-loop";
const LIGHT_CHECKS: &str = r#"checks = ["status", "alignment", "overlap"]"#;

/// Blocks allocated and freed in turn, beside others that stay live.
#[derive(Clone, Copy)]
struct Churn {
    agent: &'static str,
    size_bytes: usize,
    others: u32,
    threads: u32,
    /// On each thread.
    pairs: u32,
    checks: &'static str,
}

const SMALL: Churn = Churn {
    agent: "gpu",
    size_bytes: 2 << 10,
    others: 0,
    threads: 1,
    pairs: 300_000,
    checks: LIGHT_CHECKS,
};

impl Churn {
    fn in_c(self, rig: &Rig) -> Result<Cost> {
        rig.baseline(&format!(
            "churn {} {} {} {} {}",
            self.agent, self.size_bytes, self.others, self.threads, self.pairs
        ))
    }

    fn as_scenario(self, rig: &Rig) -> Result<Cost> {
        let alloc = format!(
            "op = 'alloc', agent = '{}', size = {}",
            self.agent, self.size_bytes
        );
        let mut churn = format!(
            "{{ op = 'repeat', times = {}, steps = [{{ {alloc}, name = 'block' }}, \
             {{ op = 'free', name = 'block' }}] }}",
            self.pairs
        );
        if self.threads > 1 {
            let threads = self.threads;
            churn = format!("{{ op = 'parallel', threads = {threads}, steps = [{churn}] }}");
        }
        let others = match self.others {
            0 => String::new(),
            count => format!("{{ {alloc}, name = 'others', count = {count} }}, "),
        };
        rig.scenario(&format!("{}\nsteps = [{others}{churn}]", self.checks))
    }

    /// The time of one allocation and its free.
    fn each_ns(self, cost: Cost) -> f64 {
        cost.ns / f64::from(self.pairs + self.others)
    }

    fn row(self, rig: &Rig, what: &str, target: Target) -> Result<Row> {
        let both = || Ok([self.in_c(rig)?, self.as_scenario(rig)?].map(|cost| self.each_ns(cost)));
        Ok(times(what, typical(21, both)?, target))
    }
}

/// Measures a baseline and ours in turn, so that a change in the machine's load reaches both, and
/// returns the round with the median ratio.
fn typical(rounds: usize, mut both: impl FnMut() -> Result<[f64; 2]>) -> Result<[f64; 2]> {
    let mut all = (0..rounds).map(|_| both()).collect::<Result<Vec<_>>>()?;
    all.sort_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
    Ok(all[rounds / 2])
}

/// A row whose figure is the ratio of two times.
fn times(what: &str, [baseline_ns, ours_ns]: [f64; 2], target: Target) -> Row {
    let time = |ns: f64| duration(Duration::from_nanos(ns as u64));
    Row {
        what: what.to_owned(),
        baseline: time(baseline_ns),
        ours: time(ours_ns),
        figure: ours_ns / baseline_ns,
        target,
    }
}

/// Does what [`SMALL`] describes through the safe API, and prints the nanoseconds that it took.
pub fn library_loop() -> Result<()> {
    let runtime = hsa_mem::Runtime::new()?;
    let pool = runtime.gpu()?.default_pool()?;
    let started = Instant::now();
    for _ in 0..SMALL.pairs {
        black_box(&pool.allocate(SMALL.size_bytes)?);
    }
    println!("{}", started.elapsed().as_nanos());
    Ok(())
}

pub fn library(rig: &Rig) -> Result<Vec<Row>> {
    let mut ours = rig.emulated(std::env::current_exe()?);
    ours.arg(LIBRARY_LOOP);
    let both = || {
        let (baseline, [ours_ns]) = (SMALL.in_c(rig)?, figures(&mut ours)?);
        Ok([baseline.ns, ours_ns].map(|ns| ns / f64::from(SMALL.pairs)))
    };
    let what = "`hsa-mem`: allocate and free 2 KiB of VRAM";
    Ok(vec![times(what, typical(41, both)?, AtMost(1.05))])
}

pub fn scenario(rig: &Rig) -> Result<Vec<Row>> {
    let crowded = Churn {
        others: 49_999,
        ..SMALL
    };
    Ok(vec![
        SMALL.row(rig, "A scenario of the same, light checks", AtMost(1.5))?,
        crowded.row(rig, "That, with 50,000 live blocks", AtMost(2.0))?,
    ])
}

pub fn threads(rig: &Rig) -> Result<Vec<Row>> {
    let churn = Churn {
        threads: 2,
        pairs: 100_000,
        ..SMALL
    };
    Ok(vec![churn.row(rig, "That, on two threads", AtMost(2.0))?])
}

pub fn large(rig: &Rig) -> Result<Vec<Row>> {
    let churn = Churn {
        size_bytes: 4 << 20,
        pairs: 5_000,
        ..SMALL
    };
    let what = "That, with 4 MiB blocks";
    Ok(vec![churn.row(rig, what, AtMost(1.1))?])
}

pub fn host(rig: &Rig) -> Result<Vec<Row>> {
    let churn = Churn {
        agent: "cpu",
        pairs: 5_000,
        checks: "",
        ..SMALL
    };
    let what = "2 KiB of host memory, every check";
    Ok(vec![churn.row(rig, what, AtMost(2.5))?])
}

pub fn vram(rig: &Rig) -> Result<Vec<Row>> {
    let small = Churn {
        pairs: 5_000,
        checks: "",
        ..SMALL
    };
    let large = Churn {
        size_bytes: 4 << 20,
        pairs: 2_000,
        ..small
    };
    Ok(vec![
        small.row(rig, "2 KiB of VRAM, every check", AtMost(46.0))?,
        large.row(rig, "4 MiB of VRAM, every check", AtMost(3.0))?,
    ])
}

pub fn content(rig: &Rig) -> Result<Vec<Row>> {
    const SIZE_BYTES: u64 = 256 << 20;
    const TIMES: u32 = 24;
    let in_c = |times| rig.baseline(&format!("fill {SIZE_BYTES} {times}"));
    let as_scenario = |times| {
        rig.scenario(&format!(
            "steps = [{{ op = 'alloc', name = 'block', agent = 'cpu', size = {SIZE_BYTES} }}, \
             {{ op = 'repeat', times = {times}, steps = [\
             {{ op = 'write', name = 'block', whole = true }}, \
             {{ op = 'verify', name = 'block', whole = true }}] }}]"
        ))
    };
    // The first time is mostly page faults, which would flatter us.
    let later_ns = |run: &dyn Fn(u32) -> Result<Cost>| -> Result<f64> {
        Ok((run(TIMES + 1)?.ns - run(1)?.ns) / f64::from(TIMES))
    };
    let both = typical(5, || Ok([later_ns(&in_c)?, later_ns(&as_scenario)?]))?;
    let what = "Write and verify 256 MiB: share of C's speed";
    Ok(vec![Row {
        figure: both[0] / both[1],
        ..times(what, both, AtLeast(0.7))
    }])
}

pub fn million(rig: &Rig) -> Result<Vec<Row>> {
    const MANY: u32 = 1_000_000;
    let holding = |count: u32| Churn {
        others: count - 1,
        pairs: 1,
        ..SMALL
    };
    let (few, many) = (holding(MANY / 10), holding(MANY));
    let [baseline, ours] =
        [many.in_c(rig)?, many.as_scenario(rig)?].map(|cost| cost.peak_bytes / f64::from(MANY));
    let both = || Ok([few.as_scenario(rig)?.ns, many.as_scenario(rig)?.ns]);
    let what = "1,000,000 live blocks: time, against 100,000";
    Ok(vec![
        Row {
            what: "1,000,000 live blocks: our bytes for each".to_owned(),
            baseline: format!("{baseline:.0} B"),
            ours: format!("{ours:.0} B"),
            // The baseline's list of addresses is not the runtime's either.
            figure: ours - (baseline - size_of::<usize>() as f64),
            target: AtMost(128.0),
        },
        times(what, typical(5, both)?, AtMost(15.0)),
    ])
}

pub fn emulator(rig: &Rig) -> Result<Vec<Row>> {
    let among = |live: &str| {
        let mut command = rig.hsa_stress("emulate");
        command.args(["--device", "emulated:mi300x-8"]);
        figures(command.arg(rig.path("emulator")).arg(live)).map(|[ns]| ns)
    };
    let both = typical(5, || Ok([among("100")?, among("50000")?]))?;
    let what = "Emulator: 50,000 live buffers, against 100";
    Ok(vec![times(what, both, AtMost(2.0))])
}

pub fn start(rig: &Rig) -> Result<Vec<Row>> {
    let life_ns = |command: &mut Command| {
        let started = Instant::now();
        output(command).map(|_| started.elapsed().as_nanos() as f64)
    };
    let mut baseline = rig.emulated(rig.path("baseline"));
    let mut ours = rig.run(
        "steps = [{ op = 'alloc', name = 'block', size = 2048 }, { op = 'free', name = 'block' }]",
    )?;
    let both = typical(101, || Ok([life_ns(&mut baseline)?, life_ns(&mut ours)?]))?;
    let what = "One VRAM block, every check: start to verdict";
    Ok(vec![times(what, both, AtMost(2.0))])
}

pub fn fuzz(rig: &Rig) -> Result<Vec<Row>> {
    let cores = std::thread::available_parallelism()?.get().min(8);
    let mut command = rig.hsa_stress("fuzz");
    command.args(["--time=60s", "--seed=1"]);
    let started = Instant::now();
    // A finding is no reason to stop measuring, nor is shrinking it part of the search.
    let ran = command.arg("--shrink-time=0s").output()?;
    let seconds = started.elapsed().as_secs_f64();
    let text = String::from_utf8_lossy(&ran.stdout);
    let before = text.rsplit_once(" calls (").map(|(before, _)| before);
    let calls = before.and_then(|before| before.rsplit(' ').next()?.parse::<f64>().ok());
    let calls = calls.with_context(|| format!("no count of calls in {text:?}"))?;
    Ok(vec![Row {
        what: "`fuzz`: calls a second on each core".to_owned(),
        baseline: String::new(),
        ours: format!("{calls} in {seconds:.1} s on {cores}"),
        figure: calls / seconds / cores as f64,
        target: AtLeast(15_000.0),
    }])
}
