//! Makes a call from the table of mistakes.

use hsa_stress_model::machine::{AgentId, MemoryId};
use hsa_stress_scenario::{Argument, Mistake, Status};
use libloading::os::unix::Library;

use super::{Hsa, Reply, Signal};

/// The valid things that a mistaken call's other arguments refer to.
pub struct Props {
    pub cpu: AgentId,
    pub gpu: AgentId,
    pub host_pool: MemoryId,
    pub gpu_pool: MemoryId,
    pub block: u64,
    pub foreign: u64,
    pub signal: Signal,
}

/// No call in the table has more arguments.
type Widest = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64) -> u32;

extern "C" fn ignore() -> u32 {
    0
}

impl Hsa {
    pub fn misuse(&self, mistake: Mistake, props: &Props) -> Reply {
        let (call, arguments, _) = mistake.form();
        let mut out = [0_u64; 16];
        // `hsa_amd_pointer_info` reads its output's size from the first word.
        out[0] = 56;
        let (gpus, nobody) = ([self.agent(props.gpu).0], [0_u64]);
        let mut words = [0; 8];
        for (word, argument) in words.iter_mut().zip(arguments) {
            *word = match *argument {
                Argument::Null
                | Argument::NoAgent
                | Argument::NoRegion
                | Argument::NoPool
                | Argument::NoSignal => 0,
                Argument::NoHandle => 0x7777,
                Argument::Number(number) => number as u64,
                Argument::ReservedFlags => Argument::RESERVED_FLAGS.into(),
                Argument::Out => out.as_mut_ptr().expose_provenance() as u64,
                Argument::Cpu => self.agent(props.cpu).0,
                Argument::Gpu => gpus[0],
                Argument::GpuList => gpus.as_ptr().expose_provenance() as u64,
                Argument::NoAgentList => nobody.as_ptr().expose_provenance() as u64,
                Argument::Region | Argument::HostPool => self.pool(props.host_pool).0,
                Argument::GpuPool => self.pool(props.gpu_pool).0,
                Argument::Block(offset) => props.block + offset,
                Argument::Foreign => props.foreign,
                Argument::Signal => props.signal.0.0,
                Argument::Callback => ignore as extern "C" fn() -> u32 as usize as u64,
            };
        }
        let [a, b, c, d, e, f, g, h] = words;
        // SAFETY: the library is loaded already. Each of these calls takes only integers, pointers
        // and one-word handles, which the C ABI passes alike, and ignores any further argument.
        // The pointers outlive the call, and `out` is larger than any result.
        let status = unsafe {
            let library = Library::new(self.api.path()).ok();
            let function = library
                .as_ref()
                .and_then(|library| library.get::<Widest>(call.word()).ok());
            function.map_or(Status::ERROR, |function| {
                Status(function(a, b, c, d, e, f, g, h))
            })
        };
        if status == Status::SUCCESS {
            Ok(())
        } else {
            Err(status)
        }
    }
}
