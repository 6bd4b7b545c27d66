//! The rules that serde cannot see: keys that go together, and limits.

use std::collections::BTreeMap;

use crate::op::{Action, Alloc, How, Parallel, Repeat, Start};
use crate::{
    AgentRef, Amount, Made, Op, Problem, Scenario, Scope, Size, Sizes, Step, Totals, Via, limits,
};

/// Checks everything about a scenario that does not depend on the machine.
pub(super) fn validate(scenario: &Scenario) -> Result<(), Problem> {
    let top = Inside {
        room: limits::THREADS,
        ..Inside::default()
    };
    steps(&scenario.steps, top)?;
    scenario.expect.as_ref().map(Totals::by_size).transpose()?;
    Scope::new(scenario).follow(&scenario.steps)
}

/// The steps that a step stands in.
#[derive(Clone, Copy, Default)]
struct Inside {
    threads: bool,
    each: bool,
    fork: bool,
    /// Whether one of them has `expect`.
    expects: bool,
    /// Whether it is the first step of a spawned process.
    is_first: bool,
    /// The threads of the `parallel` that it is directly inside, if any step there has `thread`.
    assigned_threads: Option<u32>,
    /// How many more threads its process and that one's descendants may have at once.
    room: u32,
}

fn steps(list: &[Step], mut inside: Inside) -> Result<(), Problem> {
    for step in list {
        rules(step, inside).map_err(|message| Problem::new(step.at.span.clone(), message))?;
        let processes = step.op.processes();
        let inner = Inside {
            threads: inside.threads || (matches!(step.op, Op::Parallel(_)) && processes.is_none()),
            each: inside.each || matches!(step.op, Op::Each(_)),
            fork: inside.fork || processes.is_some_and(|it| it.start == Start::Fork),
            expects: inside.expects || step.expect.is_some(),
            is_first: processes.is_some_and(|it| it.start == Start::Spawn),
            assigned_threads: match &step.op {
                Op::Parallel(keys) if keys.assigns_threads() => keys.threads,
                _ => None,
            },
            room: processes.map_or(inside.room, |it| inside.room / it.count - 1),
        };
        steps(step.op.body(), inner)?;
        inside.is_first = false;
    }
    Ok(())
}

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds {
        Ok(())
    } else {
        Err(otherwise.to_owned())
    }
}

fn within(key: &str, value: u64, most: u64) -> Result<(), String> {
    if (1..=most).contains(&value) {
        Ok(())
    } else {
        Err(format!(
            "`{key}` must be from 1 to the limit of {most}, not {value}"
        ))
    }
}

fn rules(step: &Step, inside: Inside) -> Result<(), String> {
    require(
        step.expect.as_ref().is_none_or(|list| !list.is_empty()),
        "`expect` is empty",
    )?;
    match (step.thread, inside.assigned_threads) {
        (Some(_), None) => {
            Err("`thread` is for a step directly inside `parallel` with `threads`".into())
        }
        (None, Some(_)) => Err("give `thread` to every step of this `parallel`, or to none".into()),
        (Some(thread), Some(all)) if thread >= all => Err(format!(
            "`thread` counts from 0, so it must be below the {all} of `threads`"
        )),
        _ => Ok(()),
    }?;
    let row = step.op.row();
    require(
        !(row.has_no_status && step.must_fail()),
        "this step makes no call of its own, so it cannot return the error in `expect`",
    )?;
    require(
        inside.each || !row.agents.contains(&AgentRef::This),
        "the agent `this` has a meaning only inside `each`",
    )?;
    let word = step.op.word();
    if row.is_global && inside.threads {
        return Err(format!(
            "`{word}` acts on the whole process, so it cannot be inside `parallel` with `threads`"
        ));
    } else if inside.fork && (row.is_global || matches!(step.op, Op::Random(_))) {
        return Err(format!(
            "`{word}` cannot be inside a forked process; use start = \"spawn\""
        ));
    } else if inside.fork && !(inside.expects || step.expect.is_some()) && reaches_driver(&step.op)
    {
        return Err(format!(
            "the driver serves no forked copy of a running runtime, so `{word}` need not work \
             here; use start = \"spawn\", or give `expect`"
        ));
    }
    if let Some(processes) = step.op.processes() {
        within(
            "processes",
            processes.count.into(),
            limits::PROCESSES.min(inside.room).into(),
        )?;
    }
    if let Some((_, Made::New(_, Some(count)))) = row.result {
        within("count", count, limits::COUNT)?;
    }
    row.sizes.map_or(Ok(()), range)?;
    match &step.op {
        Op::Alloc(keys) => {
            require(
                keys.handle_type.is_none(),
                "`type` is a key of `create`, not of `alloc`",
            )?;
            let by_pool = keys.via.unwrap_or_default() == Via::Pool;
            require(keys.flags.is_none() || by_pool, "only pools take `flags`")?;
            let placed = keys.agent.is_some() || keys.memory.is_some();
            let ordinary = keys.via == Some(Via::System);
            require(
                !(ordinary && placed),
                "ordinary pages have no `agent` or `memory`",
            )?;
            allocation(keys)
        }
        Op::Create(keys) => {
            require(
                keys.via.unwrap_or_default() == Via::Pool,
                "handles come only from pools",
            )?;
            allocation(keys)
        }
        Op::SetAccess(keys) => require(!keys.access.is_empty(), "`access` names no agent"),
        Op::AllowAccess(keys) => require(!keys.agents.is_empty(), "`agents` is empty"),
        Op::Release(keys) => require(
            keys.via.is_none(),
            "`via` is a key of `free`, not of `release`",
        ),
        Op::Copy(keys) => {
            require(
                keys.chain != Some(true)
                    || (keys.how != Some(How::Sync) && keys.from_offset.is_none()),
                "a `chain` is of asynchronous copies, all at one `offset`",
            )?;
            require(
                keys.from.name != keys.to.name || keys.from.part != keys.to.part,
                "copying a block onto itself is undefined",
            )
        }
        Op::SvmSet(keys) => require(
            keys.granularity <= Some(limits::GRANULARITY),
            "`granularity` is a power of two, from 0 to 18, since ROCr migrates at most 1 GiB at once",
        ),
        Op::Inject(keys) => {
            require(
                inside.is_first || !keys.is_at_start(),
                "with `at-start`, this must be the first step of a spawned `process`",
            )?;
            within("nth", keys.nth.unwrap_or(1), u32::MAX.into())
        }
        Op::Repeat(Repeat { times, time, .. }) => {
            require(
                times.is_some() || time.is_some(),
                "`repeat` needs `times` or `for`",
            )?;
            require(*times != Some(0), "`times` must be 1 or more")
        }
        Op::Random(keys) => {
            let ends = keys.times.is_some() || keys.time.is_some();
            require(ends, "`random` needs `times` or `for`")?;
            within("live", keys.live.unwrap_or(1).into(), limits::COUNT)?;
            let makers = [Action::Alloc, Action::Lock, Action::Vmem];
            let makes = keys.mix.is_none() || makers.iter().any(|&action| keys.mixes(action));
            require(makes, "`mix` needs `alloc`, `lock` or `vmem`")?;
            range(&keys.size)
        }
        Op::Parallel(keys) => parallel(keys, inside),
        _ => Ok(()),
    }
}

/// Whether an operation may have the runtime ask the driver for something.
fn reaches_driver(op: &Op) -> bool {
    match op {
        Op::Alloc(keys) => keys.via != Some(Via::System),
        Op::Close(_) => false,
        _ => !op.row().has_no_status && op.body().is_empty(),
    }
}

fn parallel(keys: &Parallel, inside: Inside) -> Result<(), String> {
    require(
        keys.threads.is_some() != keys.processes.is_some(),
        "`parallel` needs `threads` or `processes`, and not both",
    )?;
    let Some(threads) = keys.threads else {
        return Ok(());
    };
    require(
        keys.start.is_none() && keys.end.is_none(),
        "`start` and `end` go with `processes`",
    )?;
    within("threads", threads.into(), inside.room.into())
}

fn allocation(keys: &Alloc) -> Result<(), String> {
    require(
        keys.until.is_none() || keys.count.is_none(),
        "give `count` or `until`, not both",
    )?;
    require(
        keys.at_least.is_none() || keys.until.is_some(),
        "`at-least` needs `until`",
    )
}

fn range(sizes: &Sizes) -> Result<(), String> {
    match sizes {
        Sizes::Range(range) => match (range.min.plain(), range.max.plain()) {
            (Some(min), Some(max)) => require(min <= max, "the range's `min` is above its `max`"),
            _ => Ok(()),
        },
        Sizes::One(_) | Sizes::List(_) => Ok(()),
    }
}

impl Size {
    /// The size in bytes, if it is the same on every machine.
    pub fn plain(self) -> Option<u64> {
        match self.amount {
            Amount::Bytes(count) => count.checked_add_signed(self.adjust_bytes),
            _ => None,
        }
    }
}

impl Totals {
    /// `allocations` by bytes, each with its count and its key as written.
    pub fn by_size(&self) -> Result<BTreeMap<u64, (u64, &str)>, Problem> {
        let mut table = BTreeMap::new();
        for (key, &count) in self.allocations.iter().flatten() {
            let span = self
                .locations
                .get(key)
                .map(|at| at.span.clone())
                .unwrap_or_default();
            let size = key
                .parse::<Size>()
                .map_err(|error| Problem::new(span.clone(), error))?;
            let fresh = size
                .plain()
                .map(|bytes| table.insert(bytes, (count, key.as_str())).is_none());
            match fresh {
                Some(true) => {}
                Some(false) => return Err(Problem::new(span, "this size is listed twice")),
                None => return Err(Problem::new(span, "sizes here must be byte counts")),
            }
        }
        Ok(table)
    }
}
