//! The rules that serde cannot see: keys that go together, and limits.

use std::collections::BTreeMap;

use crate::op::{Action, Alloc, Repeat};
use crate::{
    AgentRef, Amount, Made, Op, Problem, Scenario, Scope, Size, Sizes, Step, Totals, Via, limits,
};

/// Checks everything about a scenario that does not depend on the machine.
pub(super) fn validate(scenario: &Scenario) -> Result<(), Problem> {
    steps(&scenario.steps, Inside::default())?;
    scenario.expect.as_ref().map(Totals::by_size).transpose()?;
    Scope::new(scenario).follow(&scenario.steps)
}

/// The steps that a step stands in.
#[derive(Clone, Copy, Default)]
struct Inside {
    parallel: bool,
    each: bool,
}

fn steps(list: &[Step], inside: Inside) -> Result<(), Problem> {
    for step in list {
        rules(step, inside).map_err(|message| Problem::new(step.at.span.clone(), message))?;
        let inner = Inside {
            parallel: inside.parallel || matches!(step.op, Op::Parallel(_)),
            each: inside.each || matches!(step.op, Op::Each(_)),
        };
        steps(step.op.body(), inner)?;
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
    let row = step.op.row();
    require(
        !(row.has_no_status && step.must_fail()),
        "this step makes no call of its own, so it cannot return the error in `expect`",
    )?;
    require(
        inside.each || !row.agents.contains(&AgentRef::This),
        "the agent `this` has a meaning only inside `each`",
    )?;
    if row.is_global && inside.parallel {
        let word = step.op.word();
        return Err(format!(
            "`{word}` acts on the whole process, so it cannot be inside `parallel`"
        ));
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
        Op::Copy(keys) => require(
            keys.from.name != keys.to.name || keys.from.part != keys.to.part,
            "copying a block onto itself is undefined",
        ),
        Op::Inject(keys) => within("nth", keys.nth.unwrap_or(1), u32::MAX.into()),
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
        Op::Parallel(keys) => within("threads", keys.threads.into(), limits::THREADS.into()),
        _ => Ok(()),
    }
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
