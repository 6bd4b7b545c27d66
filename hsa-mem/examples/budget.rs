//! Asks every agent for more than a budget allows. Only a GPU with memory of its own grants it.

use hsa_mem::{Budget, Error, Result, Runtime, budget::HostMemory};

const MIB: usize = 1 << 20;

fn main() -> Result<()> {
    let runtime = Runtime::new()?;
    let host = HostMemory::read()?;
    println!("{host}");

    // A program would take `Budget::default()`. This reserve leaves about 1 GiB to spend.
    let budget = Budget::with_reserve(host.usable_bytes().saturating_sub(1 << 30));

    for agent in runtime
        .agents()
        .filter(|agent| agent.is_cpu() || agent.is_gpu())
    {
        let pool = agent.default_pool()?;
        budget.allocate(pool, MIB)?.free()?;

        let free_mib = budget.free_bytes(agent)? >> 20;
        let refused = match budget.allocate(pool, 3072 * MIB) {
            Ok(_block) => {
                println!("{agent:?}: granted from its own {free_mib} MiB");
                false
            }
            Err(Error::Budget(refusal)) => {
                println!("{agent:?}: refused: {refusal}");
                true
            }
            Err(error) => return Err(error),
        };
        assert_eq!(refused, agent.memory_is_host_ram()?);
    }
    Ok(())
}
