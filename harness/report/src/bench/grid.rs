//! What to time, as scenarios.

use std::collections::BTreeSet;

use hsa_stress_model::machine::Machine;
use hsa_stress_protocol::results::Latency;
use hsa_stress_scenario::{AgentKind, Grain, InputError, Need, Source, Trial};

use super::Benchmark;

/// A size is timed for this many cycles however slow they are, and then for [`TIME`] more.
const MIN_CYCLES: u32 = 16;
const TIME: &str = "4ms";
/// The size of the objects that stay live. It is their number that is under test.
const OTHERS_SIZE: &str = "'1 granule'";

/// The conditions to time calls under. Every combination is timed.
#[derive(Debug, Clone)]
pub struct Grid {
    /// The sizes of the timed objects, each a power of two.
    pub sizes_bytes: Vec<u64>,
    /// How many other objects are live meanwhile.
    pub live: Vec<u32>,
    /// How many threads make the calls at once.
    pub threads: Vec<u32>,
    /// How many worker processes time each combination.
    pub rounds: u32,
}

/// An object's life, from the first call to the last.
#[derive(Debug, Clone, Copy)]
enum Cycle {
    Pool(AgentKind, Grain),
    Region,
    Lock,
    Vmem,
}

/// One step of a cycle, as the keys of a TOML table.
type Keys = String;

impl Cycle {
    /// Those that a machine can run, on its first CPU and its first GPU.
    fn all(machine: &Machine) -> Vec<Self> {
        let mut cycles = Vec::new();
        for kind in [AgentKind::Gpu, AgentKind::Cpu] {
            let agent = machine.agents_of(kind).next();
            let pools = agent.iter().flat_map(|&id| &machine.agents[id].pools);
            let pools = pools.map(|&id| &machine.memories[id]);
            let usable = pools.filter(|pool| pool.allocatable);
            let grains = BTreeSet::from_iter(usable.filter_map(|pool| pool.grain));
            cycles.extend(grains.into_iter().map(|grain| Self::Pool(kind, grain)));
        }
        cycles.extend([Self::Region, Self::Lock]);
        cycles.extend(machine.features.contains(&Need::Vmem).then_some(Self::Vmem));
        cycles
    }

    fn pool(self) -> String {
        match self {
            Self::Pool(kind, grain) => format!("{kind} {grain}"),
            Self::Region | Self::Vmem => "gpu coarse".to_owned(),
            Self::Lock => "system".to_owned(),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Pool(..) => "pool",
            Self::Region => "region",
            Self::Lock => "lock",
            Self::Vmem => "vmem",
        }
    }

    /// The steps that create `count` objects.
    fn create_steps(self, name: &str, size: &str, count: u32) -> Vec<Keys> {
        let sized = format!("size = {size}, count = {count}");
        let alloc = format!("op = 'alloc', name = '{name}', {sized}");
        match self {
            Self::Pool(kind, grain) => {
                vec![format!("{alloc}, agent = '{kind}', memory = '{grain}'")]
            }
            Self::Region => vec![format!("{alloc}, via = 'region'")],
            Self::Lock => vec![
                format!("{alloc}, via = 'system'"),
                format!("op = 'lock', name = '{name}', agents = ['gpu']"),
            ],
            Self::Vmem => vec![
                format!("op = 'reserve', name = '{name}-range', {sized}"),
                format!("op = 'create', name = '{name}-handle', {sized}"),
            ],
        }
    }

    /// The steps of one object's life.
    fn life_cycle(self, size_bytes: u64) -> Vec<Keys> {
        let rest: &[&str] = match self {
            Self::Pool(..) | Self::Region => &["op = 'free', name = 'it'"],
            Self::Lock => &["op = 'unlock', name = 'it'", "op = 'free', name = 'it'"],
            Self::Vmem => &[
                "op = 'map', name = 'it', handle = 'it-handle', at = 'it-range'",
                "op = 'set-access', name = 'it', access = { gpu = 'rw' }",
                "op = 'unmap', name = 'it'",
                "op = 'release', name = 'it-handle'",
                "op = 'unreserve', name = 'it-range'",
            ],
        };
        let mut steps = self.create_steps("it", &size_bytes.to_string(), 1);
        steps.extend(rest.iter().map(|&keys| keys.to_owned()));
        steps
    }
}

/// What one worker times, at every size.
pub(super) struct Workload {
    cycle: Cycle,
    live: u32,
    threads: u32,
}

fn steps_array(steps: &[Keys]) -> String {
    format!("steps = [\n{{ {} }},\n]", steps.join(" },\n{ "))
}

impl Workload {
    pub fn benchmark(&self, latency: &Latency) -> Benchmark {
        Benchmark {
            call: latency.call,
            pool: self.cycle.pool(),
            size_bytes: latency.size_bytes,
            live: self.live,
            threads: self.threads,
        }
    }

    fn trial(&self, sizes_bytes: &[u64]) -> Result<Trial, InputError> {
        let (cycle, live, threads) = (self.cycle, self.live, self.threads);
        let mut steps = match live {
            0 => Vec::new(),
            _ => cycle.create_steps("others", OTHERS_SIZE, live),
        };
        for &size_bytes in sizes_bytes {
            let body = steps_array(&cycle.life_cycle(size_bytes));
            // What the runtime sets up at a first use is not timed.
            steps.push(format!("op = 'repeat', times = 1, {body}"));
            // `max-latency` marks the calls to time. With its check off, it limits nothing.
            let timed = [format!("times = {MIN_CYCLES}"), format!("for = '{TIME}'")]
                .map(|length| format!("op = 'repeat', {length}, max-latency = '1h', {body}"));
            if threads == 1 {
                steps.extend(timed);
            } else {
                let timed = steps_array(&timed);
                steps.push(format!("op = 'parallel', threads = {threads}, {timed}"));
            }
        }
        let (pool, kind) = (cycle.pool(), cycle.name());
        let name = format!("{pool} {kind}, live {live}, threads {threads}");
        let text = format!("checks = ['status']\n{}", steps_array(&steps));
        Ok(Source::new(name, text).trials()?.swap_remove(0))
    }
}

impl Grid {
    pub(super) fn trials(&self, machine: &Machine) -> Result<Vec<(Workload, Trial)>, InputError> {
        let mut trials = Vec::new();
        for cycle in Cycle::all(machine) {
            for &live in &self.live {
                for &threads in &self.threads {
                    let workload = Workload {
                        cycle,
                        live,
                        threads,
                    };
                    let trial = workload.trial(&self.sizes_bytes)?;
                    trials.push((workload, trial));
                }
            }
        }
        Ok(trials)
    }
}
