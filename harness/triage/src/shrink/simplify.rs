//! Simpler forms of one step, and of a scenario's settings. Each list has the boldest first.

use hsa_stress_scenario::op::{Alloc, Each, Of, Parallel, Process, Repeat};
use hsa_stress_scenario::{
    AgentKind, Amount, Op, Order, Part, Permission, Ref, Scenario, Size, Sizes, Status, Step,
};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const PAGE: u64 = 4 * KIB;

/// Sizes that are easy to read, from the plainest on.
const PLAIN_BYTES: [u64; 9] = [
    PAGE,
    100,
    2 * PAGE,
    64 * KIB,
    MIB,
    2 * MIB,
    4 * MIB,
    16 * MIB,
    256 * MIB,
];

/// The number in a step that says how much it does: threads, rounds or objects.
pub fn quantity(op: &Op) -> Option<u64> {
    match op {
        Op::Parallel(keys) => Some(keys.width().into()),
        Op::Repeat(keys) => keys.times,
        Op::Random(keys) => keys.times,
        Op::Alloc(keys) | Op::Create(keys) => keys.count,
        Op::Reserve(keys) => keys.count,
        Op::Inject(keys) => keys.nth,
        _ => None,
    }
}

/// The step with its [`quantity`] at `value`.
pub fn with_quantity(step: &Step, value: u64) -> Step {
    let unless_default = Some(value).filter(|&value| value != 1);
    let mut step = step.clone();
    match &mut step.op {
        Op::Parallel(keys) => {
            let width = keys.threads.as_mut().or(keys.processes.as_mut());
            width.into_iter().for_each(|it| *it = value as u32);
            let assigned = keys.steps.iter_mut().flat_map(|it| &mut it.thread);
            assigned.for_each(|thread| *thread %= (value as u32).max(1));
        }
        Op::Repeat(keys) => keys.times = Some(value),
        Op::Random(keys) => keys.times = Some(value),
        Op::Alloc(keys) | Op::Create(keys) => keys.count = unless_default,
        Op::Reserve(keys) => keys.count = unless_default,
        Op::Inject(keys) => keys.nth = unless_default,
        _ => {}
    }
    step
}

/// A step that makes one object as large as all that `step` makes, if that makes several of a plain size.
pub fn as_one(step: &Step) -> Option<Step> {
    let mut step = step.clone();
    let (Op::Alloc(keys) | Op::Create(keys)) = &mut step.op else {
        return None;
    };
    let (Sizes::One(size), count) = (&keys.size, keys.count.take()?) else {
        return None;
    };
    keys.size = Sizes::One(Size::bytes(size.plain()?.checked_mul(count)?));
    Some(step)
}

/// The steps that could stand in place of a step that has a body.
pub fn unwrapped(step: &Step) -> Vec<Vec<Step>> {
    let mut body = step.op.body().to_vec();
    body.iter_mut().for_each(|inner| inner.thread = None);
    let looped = |times| {
        let (times, steps) = (Some(times), body.clone());
        let time = None;
        vec![Op::Repeat(Repeat { times, time, steps }).into()]
    };
    let rounds = match &step.op {
        Op::Parallel(Parallel {
            threads: Some(threads),
            ..
        }) => Some(looped((*threads).into())),
        &Op::Parallel(Parallel { start, end, .. }) => {
            let steps = body.clone();
            Some(vec![Op::Process(Process { start, end, steps }).into()])
        }
        // A loop that only makes objects is a count.
        Op::Repeat(Repeat {
            times: Some(times), ..
        }) if let [only] = &body[..]
            && matches!(only.op, Op::Alloc(_) | Op::Create(_) | Op::Reserve(_)) =>
        {
            let count = quantity(&only.op).unwrap_or(1).saturating_mul(*times);
            Some(vec![with_quantity(only, count)])
        }
        _ => None,
    };
    let once = Some(body).filter(|body| !body.is_empty());
    let mut options = Vec::from_iter(once.into_iter().chain(rounds));
    (options.iter_mut().flatten()).for_each(|it| it.thread = step.thread);
    options
}

/// Copies of a value, each with one change.
struct Variants<'v, T>(&'v T, Vec<T>);

impl<T: Clone> Variants<'_, T> {
    /// Adds a copy, if `change` says that it changed it.
    fn add(&mut self, change: impl FnOnce(&mut T) -> bool) {
        let mut copy = self.0.clone();
        if change(&mut copy) {
            self.1.push(copy);
        }
    }
}

fn clear<T>(key: &mut Option<T>) -> bool {
    key.take().is_some()
}

fn whole(used: &mut Ref) -> bool {
    std::mem::take(&mut used.part) != Part::All
}

fn reverse(order: &mut Option<Order>) -> bool {
    order.replace(Order::Reverse) == Some(Order::Random)
}

/// The variants of an operation's keys that these changes give.
macro_rules! vary {
    ($variant:path, $keys:ident: $($change:expr),*) => {{
        let mut variants = Variants($keys, Vec::new());
        $(variants.add(|$keys| $change);)*
        variants.1.into_iter().map($variant).collect()
    }};
}

/// The step with one key taken away or made plainer. `iteration` is the round that failed.
pub fn plainer(step: &Step, iteration: u64) -> Vec<Step> {
    // The keys of a step that must fail are the mistake.
    if step.must_fail() {
        return Vec::new();
    }
    let rounds = iteration + 1;
    let ops: Vec<Op> = match &step.op {
        Op::Alloc(keys) => allocations(keys, false).map(Op::Alloc).collect(),
        Op::Create(keys) => allocations(keys, true).map(Op::Create).collect(),
        Op::Reserve(keys) => {
            let mut variants = Variants(keys, Vec::new());
            variants.add(|keys| clear(&mut keys.align));
            for size in plainer_sizes(&keys.size, true) {
                variants.add(|keys| std::mem::replace(&mut keys.size, size) != keys.size);
            }
            variants.1.into_iter().map(Op::Reserve).collect()
        }
        Op::Free(k) => {
            vary!(Op::Free, k: clear(&mut k.order), reverse(&mut k.order), whole(&mut k.name), clear(&mut k.via))
        }
        Op::Release(k) => {
            vary!(Op::Release, k: clear(&mut k.order), reverse(&mut k.order), whole(&mut k.name))
        }
        Op::Unmap(k) => {
            vary!(Op::Unmap, k: clear(&mut k.order), reverse(&mut k.order), whole(&mut k.name))
        }
        Op::Unreserve(k) => vary!(Op::Unreserve, k: clear(&mut k.order), reverse(&mut k.order)),
        Op::Write(k) => {
            vary!(Op::Write, k: clear(&mut k.by), clear(&mut k.whole), whole(&mut k.name))
        }
        Op::Verify(k) => {
            vary!(Op::Verify, k: clear(&mut k.by), clear(&mut k.whole), whole(&mut k.name))
        }
        Op::Lock(k) => vary!(Op::Lock, k:
            clear(&mut k.agents), clear(&mut k.memory), clear(&mut k.offset), clear(&mut k.size)
        ),
        Op::Fill(k) => {
            vary!(Op::Fill, k: clear(&mut k.offset), clear(&mut k.size), whole(&mut k.name))
        }
        Op::Copy(k) => vary!(Op::Copy, k:
            clear(&mut k.chain),
            clear(&mut k.from_offset),
            clear(&mut k.offset),
            clear(&mut k.size),
            clear(&mut k.how)
        ),
        Op::Retain(k) => vary!(Op::Retain, k: clear(&mut k.offset), whole(&mut k.from)),
        Op::Export(k) => vary!(Op::Export, k:
            clear(&mut k.flags), clear(&mut k.offset), clear(&mut k.size), whole(&mut k.from)
        ),
        Op::IpcAttach(k) => vary!(Op::IpcAttach, k: clear(&mut k.agents), clear(&mut k.size)),
        Op::Prefetch(k) => vary!(Op::Prefetch, k: clear(&mut k.offset), clear(&mut k.size)),
        Op::SvmSet(k) => vary!(Op::SvmSet, k:
            clear(&mut k.agents), clear(&mut k.in_place), clear(&mut k.no_access),
            clear(&mut k.preferred), clear(&mut k.read_mostly), clear(&mut k.coarse),
            clear(&mut k.read_only), clear(&mut k.hive_local), clear(&mut k.gpu_exec),
            clear(&mut k.granularity), clear(&mut k.offset), clear(&mut k.size)
        ),
        Op::Reinit(k) => vary!(Op::Reinit, k: clear(&mut k.keep), clear(&mut k.unload)),
        Op::Process(k) => vary!(Op::Process, k: clear(&mut k.end), clear(&mut k.start)),
        Op::Parallel(k) => vary!(Op::Parallel, k: clear(&mut k.end), clear(&mut k.start)),
        Op::Map(k) => {
            vary!(Op::Map, k: clear(&mut k.offset), clear(&mut k.size), whole(&mut k.handle))
        }
        Op::Inject(k) => vary!(Op::Inject, k: clear(&mut k.persistent), clear(&mut k.errno)),
        Op::SetAccess(k) => vary!(Op::SetAccess, k:
            k.access.len() > 1 && k.access.pop_first().is_some(),
            k.access.len() > 1 && k.access.pop_last().is_some(),
            k.access.values_mut().any(|p| std::mem::replace(p, Permission::ReadWrite) != *p),
            clear(&mut k.separately),
            clear(&mut k.offset) | clear(&mut k.size),
            whole(&mut k.name)
        ),
        Op::Repeat(k) => vary!(Op::Repeat, k: clear(&mut k.time) && *k.times.insert(rounds) > 0),
        Op::Random(k) => vary!(Op::Random, k: clear(&mut k.time) && *k.times.insert(rounds) > 0),
        Op::Each(keys) => narrower(keys).map(Op::Each).collect(),
        _ => Vec::new(),
    };
    let with = |op| Step { op, ..step.clone() };
    let mut variants = Variants(step, ops.into_iter().map(with).collect());
    variants.add(|step| clear(&mut step.max_latency));
    variants.add(|step| step.expect.take() == Some(Status::SUCCESS.into()));
    variants.1
}

fn narrower(keys: &Each) -> impl Iterator<Item = Each> {
    let mut variants = Variants(keys, Vec::new());
    for &kind in AgentKind::ALL {
        variants.add(|keys| keys.on.replace(kind).is_none());
    }
    variants.add(|keys| std::mem::take(&mut keys.of) != Of::Agent);
    variants.1.into_iter()
}

fn allocations(keys: &Alloc, vmem: bool) -> impl Iterator<Item = Alloc> {
    let mut variants = Variants(keys, Vec::new());
    variants.add(|keys| clear(&mut keys.flags));
    variants.add(|keys| clear(&mut keys.handle_type));
    variants.add(|keys| clear(&mut keys.memory));
    variants.add(|keys| clear(&mut keys.via));
    variants.add(|keys| clear(&mut keys.agent));
    variants.add(|keys| keys.at_least.is_none() && clear(&mut keys.until));
    for size in plainer_sizes(&keys.size, vmem) {
        // As many objects as before, if there was a list.
        let count = keys.objects().filter(|&objects| objects > 1);
        variants.add(|keys| {
            (keys.size, keys.count) = (size, count);
            true
        });
    }
    variants.1.into_iter()
}

/// Sizes that are plainer than `sizes`, and no larger unless they are a page.
fn plainer_sizes(sizes: &Sizes, whole_pages: bool) -> Vec<Sizes> {
    let bytes = |size: &Size| match size.amount {
        Amount::Granules(count) => (count * PAGE).saturating_add_signed(size.adjust_bytes),
        _ => size.plain().unwrap_or(u64::MAX),
    };
    let written = sizes.written();
    let largest = written.iter().map(bytes).max().unwrap_or(0);
    let single = matches!(sizes, Sizes::One(_));
    let plain = PLAIN_BYTES
        .into_iter()
        .take_while(|&plain| !single || plain != largest)
        .filter(|&plain| plain <= largest.max(PAGE) && (!whole_pages || plain % PAGE == 0))
        .map(Size::bytes);
    let members = written.iter().copied().filter(|_| !single).take(16);
    plain.chain(members).map(Sizes::One).collect()
}

/// The scenario with one of its settings taken away.
pub fn plainer_settings(scenario: &Scenario) -> Vec<Scenario> {
    let mut variants = Variants(scenario, Vec::new());
    for name in scenario.env.keys() {
        variants.add(|scenario| scenario.env.remove(name).is_some());
    }
    variants.add(|scenario| clear(&mut scenario.limits));
    variants.add(|scenario| clear(&mut scenario.allow_undefined));
    variants.1
}
