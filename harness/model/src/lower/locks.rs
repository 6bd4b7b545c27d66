//! Host memory for GPUs: `lock`, `unlock`, `svm-set` and `prefetch`.

use hsa_stress_scenario::op::SvmSet;
use hsa_stress_scenario::{AgentKind, Call, Status};

use crate::action::Value::{Address, Agent, Agents, Bytes, Pool, Signal, SvmAttributes};
use crate::action::{ADDRESS_OUT, Action, Executor, NULL, Probe, Site, SvmAttribute, Value, ZERO};
use crate::allowance::Cost;
use crate::groups::Groups;
use crate::object::{Block, Extent};
use crate::plan::{Context, Planned};
use crate::run::Run;
use crate::signature::MemoryKind;
use crate::{Flow, PAGE_BYTES};

/// The header asks for ordinary pages. libhsakmt took a pool's block too until 6.2.4, and has
/// refused it on purpose since.
const LOCK_OF_POOL_MEMORY: &[Status] = &[Status::SUCCESS, Status::ERROR];

/// What a lock may cost: it splits the mapping, and gets an address range for the GPUs to use.
fn lock_cost(block: &Block) -> Cost {
    Cost::addresses(block.extent.bytes).plus(Cost::SPLIT)
}

pub fn lock_all(run: &mut Run<impl Executor>, groups: &mut Groups, step: &Planned) -> Flow {
    if groups
        .live(step.operands[0])
        .any(|object| object.memory_kind().is_on_gpu())
    {
        return Err(run.invalid("only host memory can be locked"));
    }
    super::each_block(run, groups, step, lock);
    Ok(())
}

fn lock(run: &mut Run<impl Executor>, step: &Planned, block: &mut Block) {
    let (Extent { address, bytes }, agents) = (block.extent, &step.agents);
    let context = match (block.kind, step.context.expect) {
        (MemoryKind::Host, None) => step.context.expecting(LOCK_OF_POOL_MEMORY),
        _ => step.context,
    };
    let start = [
        Address(address),
        Bytes(bytes),
        Agents(agents),
        Value::len_of(agents),
    ];
    let (call, rest): (_, &[Value]) = match step.place {
        None => (Call::Lock, &[ADDRESS_OUT]),
        Some(pool) => (Call::LockToPool, &[Pool(pool.memory), ZERO, ADDRESS_OUT]),
    };
    let site = Site::on(call, block.kind, block.extent);
    if let Ok(alias) = run.make(&context, &site, &[&start, rest].concat()) {
        let gpus = match agents.is_empty() {
            true => run.world.machine.agents_of(AgentKind::Gpu).collect(),
            false => run.world.only_gpus(agents),
        };
        run.charge(lock_cost(block));
        forget_gpus(block);
        block.extras_mut().locks.push((alias, gpus));
    }
}

/// Locking and unlocking pool memory both remap it, so only the latest lock's GPUs are certain.
/// Locks of ordinary pages nest.
fn forget_gpus(block: &mut Block) {
    if block.kind == MemoryKind::Host {
        let extras = block.extras_mut();
        extras.locks.iter_mut().for_each(|(_, gpus)| gpus.clear());
        (extras.gpus, extras.maybe_others) = (Some(Vec::new()), true);
    }
}

pub fn unlock(run: &mut Run<impl Executor>, context: &Context, block: &mut Block) {
    let mut context = *context;
    context.only_after = block.extras_mut().locks.pop().map(|(alias, _)| alias);
    let held = context.only_after.is_some();
    if held || run.world.allows_undefined() {
        let site = Site::on(Call::Unlock, block.kind, block.extent);
        if run.attempt(&context, site, &[Address(block.extent.address)]) && held {
            run.refund(lock_cost(block));
        }
        forget_gpus(block);
    }
}

/// The whole pages of a block, which is what the SVM calls act on.
fn pages(block: &Block) -> Extent {
    block
        .extent
        .resized(block.extent.bytes.next_multiple_of(PAGE_BYTES))
}

pub fn svm_set(run: &mut Run<impl Executor>, step: &Planned, keys: &SvmSet, block: &mut Block) {
    let listed = keys.agents.as_ref().map_or(0, |agents| agents.len());
    let (listed, preferred) = step.agents.split_at(listed);
    let (gpus, range) = (run.world.only_gpus(listed), pages(block));
    let mut wanted = Vec::from_iter(gpus.iter().copied().map(SvmAttribute::Accessible));
    wanted.extend(
        preferred
            .iter()
            .copied()
            .map(SvmAttribute::PreferredLocation),
    );
    wanted.extend(keys.read_mostly.map(SvmAttribute::ReadMostly));

    let site = |call| Site::on(call, MemoryKind::System, range);
    let values = [
        Address(range.address),
        Bytes(range.bytes),
        SvmAttributes(&wanted),
        Value::len_of(&wanted),
    ];
    if run.attempt(&step.context, site(Call::SvmSet), &values)
        && !wanted.is_empty()
        && run
            .executor
            .probe(site(Call::SvmGet), Probe::Svm(range, &wanted))
    {
        block.extras_mut().gpus.get_or_insert_default().extend(gpus);
    }
}

pub fn prefetch(run: &mut Run<impl Executor>, step: &Planned, block: &mut Block) {
    let (agent, range) = (step.agents[0], pages(block));
    if !run.perform(Action::ResetSignal) {
        return;
    }

    if run.world.machine.agents[agent].is_gpu() {
        // The driver frees the VRAM that pages moved to in its own time, so this is for good.
        run.charge(Cost::buffer(Some(agent), range.bytes));
    }
    let site = Site::on(Call::SvmPrefetch, block.kind, range);
    let values = [
        Address(range.address),
        Bytes(range.bytes),
        Agent(agent),
        ZERO,
        NULL,
        Signal,
    ];
    if run.attempt(&step.context, site, &values) {
        run.executor.probe(site, Probe::Completion);
    }
}
