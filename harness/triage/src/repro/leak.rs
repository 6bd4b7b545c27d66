//! How a program shows that too much of a resource is held.
//!
//! It reads one counter, and holds its rise to the model's allowance: after the call that the
//! finding blames, and once nothing is live.

use hsa_stress_model::action::Checkpoint;
use hsa_stress_model::allowance::{Allowance, Cost, VRAM_BLOCK_BYTES};
use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::machine::Machine;
use hsa_stress_model::plan::Demand;
use hsa_stress_model::signature::{MemoryKind, Resource};
use hsa_stress_model::world::World;
use hsa_stress_protocol::results::Finding;
use hsa_stress_scenario::{Check, Need};

use super::code::number;
use super::fold::term;
use super::printer::Printer;

/// How many of the blamed calls are checked, beside the finding's own. A reading may be slow.
const MOST_STEP_CHECKS: usize = 8;
/// The least that counts as a leak if it happens only once: of memory or addresses, and of the heap.
const LEAST_ONCE_BYTES: u64 = 4 << 20;
const LEAST_ONCE_HEAP_BYTES: u64 = 16 << 20;
/// The allocator's own caches move the heap by about this much.
const HEAP_NOISE_BYTES: u64 = 64 << 10;

/// One way to look for a leak.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LeakTest {
    resource: Resource,
    schedule: Schedule,
    /// Whether to ask the runtime for free VRAM. Page tables and graphics programs do not move that
    /// figure, as they do the one in sysfs.
    asks_runtime: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Schedule {
    /// The steps run many times, and the first is not counted.
    Rounds,
    /// They run once, and all of that counts.
    Once,
}

impl LeakTest {
    /// The tests that are sound for a finding, the likeliest to show it first.
    pub fn all(
        resource: Resource,
        finding: &Finding,
        machine: &Machine,
        demand: &Demand,
    ) -> Vec<Self> {
        // The runtime and libc rightly keep the stacks and queues that these take at a first use.
        let has_first_uses = demand.threads > 0
            || demand.prefetches
            || !demand.copies.is_empty()
            || demand.has(Need::KernelDispatch)
            || demand.has(Need::Ipc);
        let schedules: &[_] = match resource {
            _ if has_first_uses => &[Schedule::Rounds],
            _ if is_stale_mapping(finding) => &[Schedule::Once, Schedule::Rounds],
            Resource::Gtt | Resource::Mappings | Resource::Threads => &[Schedule::Rounds],
            _ => &[Schedule::Rounds, Schedule::Once],
        };
        let reports_vram = |&gpu: &usize| {
            let agent = &machine.agents[gpu];
            agent.free_bytes.is_some() && !agent.free_is_drivers && !agent.uses_host_ram
        };
        let can_ask = resource == Resource::Vram
            && !demand.gpus.is_empty()
            && demand.gpus.iter().all(reports_vram);
        let counters = can_ask.then_some(true).into_iter().chain([false]);
        let with_counter = |asks_runtime| {
            schedules.iter().map(move |&schedule| Self {
                resource,
                schedule,
                asks_runtime,
            })
        };
        counters.flat_map(with_counter).collect()
    }

    /// How far the live objects may raise the counter.
    fn allowed(self, allowance: &Allowance) -> u64 {
        let (all, on_gpus) = (
            allowance.total(|_| true),
            allowance.total(|gpu| gpu.is_some()),
        );
        let page_tables = allowance.page_table_bytes().next_multiple_of(64 << 10);
        match self.resource {
            Resource::Vram if self.asks_runtime => on_gpus.memory_bytes,
            Resource::Vram => on_gpus.memory_bytes + page_tables,
            Resource::Gtt => all.memory_bytes + page_tables,
            Resource::AddressSpace => all.address_bytes,
            Resource::Mappings => all.mappings,
            Resource::Descriptors => all.descriptors,
            Resource::Heap | Resource::Threads => 0,
        }
    }

    fn is_of_driver(self) -> bool {
        self.resource.is_gpu_memory()
    }
}

/// How long the driver may take to wipe what the steps free: a second for each GiB.
fn wipe_ms(demand: &Demand) -> u64 {
    let most_bytes = demand.peak_bytes.values().max().unwrap_or(&0);
    (most_bytes >> 20).min(60_000).next_multiple_of(100)
}

fn is_stale_mapping(finding: &Finding) -> bool {
    finding.circumstances.contains(&Circumstance::StaleMapping)
}

/// A test, and what the steps that have been printed mean for it.
pub struct LeakChecks {
    test: LeakTest,
    /// How many checks have been written after a step, and the limit of the latest.
    written: usize,
    latest_limit: Option<u64>,
    /// Whether a block was cut from a larger buffer, which the runtime then keeps.
    has_fragments: bool,
    /// Whether the rounds and the baseline have been written around some steps.
    pub is_placed: bool,
}

impl LeakChecks {
    pub fn new(test: LeakTest) -> Self {
        Self {
            test,
            written: 0,
            latest_limit: None,
            has_fragments: false,
            is_placed: false,
        }
    }

    /// How far the counter may be above its baseline.
    fn limit(&self, allowance: &Allowance, demand: &Demand) -> u64 {
        let is_cached = self.test.schedule == Schedule::Once && self.has_fragments;
        let block = Cost::buffer(Some(0), VRAM_BLOCK_BYTES);
        let cached = match self.test.resource {
            _ if !is_cached => 0,
            Resource::Vram | Resource::Gtt => block.memory_bytes,
            Resource::AddressSpace => block.address_bytes,
            _ => 0,
        };
        let cached = cached * demand.memories.len() as u64;
        self.test.allowed(allowance).saturating_add(cached)
    }

    /// The functions that read the counter and check it.
    pub fn functions(&self, printer: &mut Printer) -> String {
        let resource = self.test.resource;
        let reading = match resource {
            Resource::Vram if self.test.asks_runtime => {
                let gpus = printer.world.demand.gpus.iter();
                let free = gpus.map(|&gpu| format!("free_bytes({})", printer.agent(gpu)));
                format!("-{}", Vec::from_iter(free).join(" - "))
            }
            Resource::Vram => "gpu_memory_used(\"vram\")".into(),
            Resource::Gtt => "gpu_memory_used(\"gtt\")".into(),
            Resource::Heap => "heap_used()".into(),
            Resource::AddressSpace => "number_in(\"/proc/self/statm\") * getpagesize()".into(),
            Resource::Mappings => "lines_in(\"/proc/self/maps\")".into(),
            Resource::Descriptors => "entries_in(\"/proc/self/fd\")".into(),
            Resource::Threads => "entries_in(\"/proc/self/task\")".into(),
        };
        let (name, unit) = (
            resource.name(),
            if resource.is_bytes() { " bytes" } else { "" },
        );
        let patience_ms = match resource {
            _ if self.test.is_of_driver() => 1000 + wipe_ms(&printer.world.demand),
            // A thread that has finished takes a moment to exit, and to give up its stack.
            _ => 200,
        };
        format!(
            "/* Rises with the {name} in use. */
static long long in_use(void) {{ return {reading}; }}
static long long baseline;

/* Fails if that stays more than `most` above the baseline. A free may take effect late. */
static void check_held(const char *when, long long most) {{
for (int ms = 0; ms < {patience_ms} && in_use() - baseline > most; ms += 10) usleep(10000);
long long held = in_use() - baseline;
if (held <= most) return;
printf(\"BUG: {name} held %s\\n  expected: <= %lld{unit}\\n  actual:   %lld{unit}\\n\", when, most, held);
_exit(1);
}}
"
        )
    }

    /// The steps, with the baseline and the check once nothing is live.
    fn around(&self, world: &World, finding: &Finding, steps: &str) -> String {
        let limit = self.limit(&world.state().allowance, &world.demand);
        if self.test.schedule == Schedule::Once {
            let least = match self.test.resource {
                Resource::Heap => LEAST_ONCE_HEAP_BYTES,
                resource if resource.is_bytes() => LEAST_ONCE_BYTES,
                _ => 0,
            };
            let is_at_step = is_stale_mapping(finding) || finding.signature.check == Check::Cost;
            let at_end = match is_at_step && self.written > 0 {
                true => String::new(),
                false => format!("check_held(\"at the end\", {});\n", number(limit + least)),
            };
            return format!("baseline = in_use();\n{steps}{at_end}");
        }
        let mut most = match self.test.resource {
            Resource::Heap => format!("{} * ROUNDS / 2", number(HEAP_NOISE_BYTES)),
            resource if resource.is_bytes() => "4096 * ROUNDS / 2".to_owned(),
            _ => "ROUNDS / 2".to_owned(),
        };
        if limit > 0 {
            most += &format!(" + {}", number(limit));
        }
        let pause = match self.test.is_of_driver() {
            true => format!("usleep({} * 1000);\n", 100 + wipe_ms(&world.demand)),
            false => String::new(),
        };
        format!(
            "for (int round = 0; round <= ROUNDS; round++) {{
{steps}if (round == 0) {{
/* The first round fills the caches, so it is not counted. */
{pause}baseline = in_use();
}}
check_held(\"with no object live\", {most});
}}
"
        )
    }
}

impl Printer<'_> {
    /// The steps of the process that had a leak, with what counts it. Any others stay as they are.
    pub fn count_around(&mut self, world: &World, steps: &str) -> String {
        match self.leak.as_mut().filter(|it| !it.is_placed) {
            Some(leak) => {
                leak.is_placed = true;
                leak.around(world, &self.failure.finding, steps)
            }
            None => steps.to_owned(),
        }
    }

    /// After a step that ends in the blamed call, checks that no more is held than may be.
    pub fn check_usage(&mut self, step: Checkpoint, allowance: &Allowance) {
        let (finding, here) = (&self.failure.finding, self.position);
        let is_blamed = step.site.is_some_and(|site| self.concerns(site));
        let is_counted = self.is_in_blamed_process();
        let Some(leak) = self.leak.as_mut().filter(|it| is_counted && !it.is_placed) else {
            return;
        };
        leak.has_fragments |= step.site.and_then(|it| it.memory) == Some(MemoryKind::VramFragment);

        let limit = leak.limit(allowance, &self.world.demand);
        let is_finding = (here.line, here.iteration) == (finding.line, finding.iteration);
        // What a stale mapping holds may hide in the allowance of other objects, until they go.
        let is_unhidden = is_stale_mapping(finding) && leak.latest_limit > Some(limit);
        let is_due = match leak.test.resource {
            // The model allows nothing for these while objects are live.
            Resource::Heap | Resource::Threads => false,
            _ if leak.written < MOST_STEP_CHECKS => {
                is_blamed || is_unhidden || (is_finding && self.sought.call.is_none())
            }
            _ => is_blamed && is_finding && leak.written < 2 * MOST_STEP_CHECKS,
        };
        if !is_due {
            return;
        }
        (leak.written, leak.latest_limit) = (leak.written + 1, Some(limit));
        let condition = match leak.test.schedule {
            Schedule::Rounds => "if (round == 1) ",
            Schedule::Once => "",
        };
        let after = step
            .site
            .map_or("the threads or processes", |site| site.call.word());
        let most = term(limit.try_into().unwrap_or(i64::MAX));
        self.write(&format!(
            "{condition}check_held(\"after {after}\", {most});"
        ));
    }
}
