//! `misuse`: a call from the table of mistakes.

use hsa_stress_scenario::{AgentKind, Argument, Call, Mistake};

use crate::action::Value::{Address, Agent, Agents, Bytes, Literal, Number, Pool, Region, Scratch};
use crate::action::{ADDRESS_OUT, Action, Executor, NULL, Site, Value, ZERO};
use crate::circumstance::Circumstance;
use crate::object::Extent;
use crate::plan::Planned;
use crate::run::Run;
use crate::signature::MemoryKind;
use crate::{Flow, PAGE_BYTES, Stop};

/// A page that the runtime does not know, after one that keeps it apart from the runtime's own.
const FOREIGN_BYTES: u64 = 2 * PAGE_BYTES;

pub fn misuse(run: &mut Run<impl Executor>, step: &Planned, mistake: Mistake) -> Flow {
    let (call, arguments, documented) = mistake.form();
    let (host, gpu) = (
        run.world.host,
        run.world.machine.usual_pool(AgentKind::Gpu)?,
    );
    let has_signal = run.perform(Action::ResetSignal);
    let Some(pages) = run.executor.map_pages(FOREIGN_BYTES).filter(|_| has_signal) else {
        let why = "needs a signal and a page to make a mistaken call with";
        return Err(Stop::Skipped(why.into()));
    };
    let foreign = pages + PAGE_BYTES;
    let site = |call, first| Site::new(call, MemoryKind::Host, [first, 0], PAGE_BYTES);
    let values = [Pool(host.memory), Bytes(PAGE_BYTES), ZERO, ADDRESS_OUT];
    if let Ok([block, _]) = run
        .executor
        .call(None, &site(Call::PoolAllocate, PAGE_BYTES), &values)
    {
        let gpus = [gpu.agent];
        let values = arguments.iter().map(|argument| match *argument {
            Argument::Null => NULL,
            Argument::Number(number) => Number(number),
            Argument::ReservedFlags => Number(1 << 30),
            Argument::Out => Value::POINTER_INFO,
            Argument::Cpu => Agent(host.agent),
            Argument::Gpu => Agent(gpu.agent),
            Argument::NoAgent => Literal("(hsa_agent_t){0}", 0),
            Argument::GpuList => Agents(&gpus),
            Argument::NoAgentList => Scratch(0),
            Argument::Region => Region(host.memory),
            Argument::NoRegion => Literal("(hsa_region_t){0}", 0),
            Argument::HostPool => Pool(host.memory),
            Argument::GpuPool => Pool(gpu.memory),
            Argument::NoPool => Literal("(hsa_amd_memory_pool_t){0}", 0),
            Argument::Block(offset) => Address(block + offset),
            Argument::Foreign => Address(foreign),
            Argument::Signal => Value::Signal,
            Argument::NoSignal => Literal("(hsa_signal_t){0}", 0),
            Argument::NoHandle => Literal("(hsa_amd_vmem_alloc_handle_t){0x7777}", 0x7777),
            Argument::Callback => Value::EmptyCallback,
        });
        let context = step
            .context
            .expecting(step.context.expect.unwrap_or(documented));
        let flagged = arguments.contains(&Argument::ReservedFlags);
        let mut mistaken = Site::bare(call).under(Circumstance::ReservedFlags, flagged);
        mistaken.arguments = Call::UNUSUAL_ARGUMENTS;
        let values = Vec::from_iter(values);
        if run.attempt(&context, mistaken, &values)
            && matches!(call, Call::Lock | Call::LockToPool)
            && let Address(locked) = values[0]
        {
            let _ = (run.executor).call(None, &site(Call::Unlock, locked), &values[..1]);
        }
        let _ = run
            .executor
            .call(None, &site(Call::PoolFree, block), &[Address(block)]);
    }
    run.perform(Action::UnmapPages(Extent::new(pages, FOREIGN_BYTES)));
    Ok(())
}
