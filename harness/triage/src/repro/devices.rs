//! The agents and pools of a program, and the checks of their attributes.

use hsa_stress_model::machine::Memory;
use hsa_stress_model::signature::{Flaw, MemoryKind, Mismatch};
use hsa_stress_scenario::{AgentKind, AgentRef, Call};

use super::printer::Printer;

/// The check that shows the finding, if that is about attributes.
fn attribute_check(printer: &mut Printer) -> Option<String> {
    let (world, sought) = (printer.world, printer.sought);
    Some(match sought.mismatch {
        Mismatch::Flaw(Flaw::MaxSizeChanged) => {
            let place = match sought.memory {
                Some(MemoryKind::Host) => world.host,
                _ => world.machine.usual_pool(AgentKind::Gpu).ok()?,
            };
            let pool = printer.pool(place.memory);
            format!("UNCHANGED(pool_info({pool}, HSA_AMD_MEMORY_POOL_INFO_ALLOC_MAX_SIZE));\n")
        }
        Mismatch::Flaw(Flaw::AttributeChanged) => "check_unchanged();\n".into(),
        Mismatch::Flaw(Flaw::Inconsistent) => {
            let mut checks = "each_pool(check_consistent);\n".to_owned();
            let machine = world.machine;
            let overstates = |memory: &Memory| {
                let owner = &machine.agents[memory.owner];
                let is_vram = memory.allocatable && owner.is_gpu() && !owner.uses_host_ram;
                is_vram && owner.free_bytes > Some(memory.size_bytes)
            };
            if let Some(memory) = machine.memories.iter().position(overstates) {
                let (gpu, pool) = (
                    printer.agent(machine.memories[memory].owner),
                    printer.pool(memory),
                );
                let size = format!("pool_info({pool}, HSA_AMD_MEMORY_POOL_INFO_SIZE)");
                checks += &format!("CHECK(free_bytes({gpu}), <=, {size});\n");
            }
            checks
        }
        _ if sought.call == Some(Call::PoolInfo) && printer.seeks_failure() => {
            "each_pool(read_attributes);\n".into()
        }
        _ => return None,
    })
}

/// The variables for agents and pools, and the function that sets them after each start and checks
/// their attributes. None if it would have nothing to do.
pub fn find_devices(printer: &mut Printer) -> Option<String> {
    let (machine, check) = (printer.world.machine, attribute_check(printer));
    printer.checks += usize::from(check.is_some());
    let (mut variables, mut agents, mut pools) = <(String, String, String)>::default();
    for memory in printer.pools.clone() {
        let about = &machine.memories[memory];
        let grain = about.grain.map_or("group", |grain| grain.word());
        let grain = grain.to_uppercase().replace('-', "_");
        let (pool, owner) = (printer.pool(memory), printer.agent(about.owner));
        variables += &format!("static hsa_amd_memory_pool_t {pool};\n");
        pools += &format!("{pool} = find_pool({owner}, {grain});\n");
    }
    for agent in printer.agents.clone() {
        if let AgentRef::Nth(kind, index) = machine.agents[agent].label {
            let (name, kind) = (printer.agent(agent), kind.word().to_uppercase());
            variables += &format!("static hsa_agent_t {name};\n");
            agents += &format!("{name} = find_agent(HSA_DEVICE_TYPE_{kind}, {index});\n");
        }
    }
    let body = agents + &pools + &check.unwrap_or_default();
    (!body.is_empty())
        .then(|| format!("{variables}static void find_devices(void) {{\n{body}}}\n\n"))
}
