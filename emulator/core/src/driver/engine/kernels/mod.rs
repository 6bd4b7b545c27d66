//! GPU kernels. No shader is ever executed: a kernel of ROCr's or of HIP's own is recognised, and
//! what it means is carried out. Any other is refused, or skipped.

mod code_object;
mod hip;
mod rocr;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::code_object::Symbol;
use super::bus::{Bus, Outcome, Stop};
use super::queue::Queue;
use super::scratch;
use super::transfer::{self, Transfer};
use crate::Kernels;
use crate::driver::abi::Layout;

/// Where a kernel descriptor has its `kernel_code_properties`, and the bit there for 32 lanes.
const CODE_PROPERTIES: u64 = 56;
const WAVE32: u32 = 1 << 10;

/// The kernels that have been found in code objects, by GPU and by the address of their descriptor.
#[derive(Default)]
pub(in crate::driver) struct KnownKernels(BTreeMap<(usize, u64), Arc<Symbol>>);

/// An `hsa_kernel_dispatch_packet_t`.
struct Dispatch {
    workgroup: [u64; 3],
    /// In work-items.
    grid: [u64; 3],
    scratch_lane_bytes: u32,
    descriptor: u64,
    arguments: u64,
}

impl Dispatch {
    fn decode(packet: &[u8]) -> Self {
        Self {
            workgroup: [4, 6, 8].map(|at| u16::decode(&packet[at..]).into()),
            grid: [12, 16, 20].map(|at| u32::decode(&packet[at..]).into()),
            scratch_lane_bytes: u32::decode(&packet[24..]),
            descriptor: u64::decode(&packet[32..]),
            arguments: u64::decode(&packet[40..]),
        }
    }

    /// Whether it is one row of this many work-items.
    fn is_row_of(&self, work_items: u64) -> bool {
        work_items > 0 && self.grid == [work_items, 1, 1]
    }
}

/// What a dispatch comes to.
enum Effect {
    Transfers(Vec<Transfer>),
    /// It has been carried out already.
    Done,
    /// It waits for memory to change.
    Waiting,
    Skipped,
}

/// Takes a dispatch packet further, and says whether it is finished.
pub(super) fn dispatch(
    bus: &mut Bus<'_>,
    queue: &mut Queue,
    packet: &[u8],
    allowance: &mut u64,
) -> Outcome<bool> {
    let dispatch = Dispatch::decode(packet);
    let uses_scratch = dispatch.scratch_lane_bytes > 0;
    if !queue.is_returning_scratch {
        let kernel = identify(bus, dispatch.descriptor)?;
        if uses_scratch {
            let properties = bus.load_u32(dispatch.descriptor.wrapping_add(CODE_PROPERTIES))?;
            let is_wave32 = properties & WAVE32 != 0;
            if !scratch::acquire(bus, queue, dispatch.scratch_lane_bytes, is_wave32)? {
                return Ok(false);
            }
        }
        let effect = match kernel {
            Identity::Rocr(blit) => blit.effect(bus, &dispatch)?,
            Identity::Hip(built_in, symbol) => built_in.effect(bus, &dispatch, &symbol)?,
            Identity::Other => Effect::Skipped,
        };
        match effect {
            Effect::Transfers(transfers) => {
                if !transfer::advance(bus, &transfers, &mut queue.packet_progress, allowance)? {
                    return Ok(false);
                }
            }
            Effect::Done => {}
            Effect::Waiting => return Ok(false),
            Effect::Skipped => bus.kernel.observe_skipped_kernel(),
        }
    }
    Ok(!uses_scratch || scratch::release(bus, queue)?)
}

enum Identity {
    Rocr(rocr::Blit),
    Hip(hip::BuiltIn, Arc<Symbol>),
    /// One that may be skipped.
    Other,
}

fn identify(bus: &mut Bus<'_>, descriptor: u64) -> Outcome<Identity> {
    let digest = rocr::digest(bus, descriptor);
    if let Some(blit) = digest.and_then(rocr::Blit::with_digest) {
        return Ok(Identity::Rocr(blit));
    }
    let symbol = symbol_at(bus, descriptor);
    if let Some(symbol) = &symbol
        && let Some(built_in) = hip::BuiltIn::of(symbol)
    {
        return Ok(Identity::Hip(built_in, Arc::clone(symbol)));
    }
    if bus.kernel.kernels == Kernels::Skip {
        return Ok(Identity::Other);
    }
    Err(Stop::UnknownKernel(match (symbol, digest) {
        (Some(symbol), _) => format!("`{}`", symbol.name.escape_debug()),
        (None, Some(digest)) => format!("one with no name and the digest {digest:#018x}"),
        (None, None) => format!("one with no name at {descriptor:#x}"),
    }))
}

fn symbol_at(bus: &mut Bus<'_>, descriptor: u64) -> Option<Arc<Symbol>> {
    let key = (bus.gpu.0, descriptor);
    let known = bus.kernel.known_kernels.0.get(&key);
    if let Some(symbol) = known.filter(|symbol| symbol.is_still_loaded(bus)) {
        return Some(Arc::clone(symbol));
    }
    let symbol = Arc::new(Symbol::find(bus, descriptor)?);
    (bus.kernel.known_kernels.0).insert(key, Arc::clone(&symbol));
    Some(symbol)
}

/// A known kernel, with arguments under which its work-items would miss some bytes or race for others.
fn irregular(name: &str) -> Stop {
    Stop::Unsupported(format!("a dispatch of {name} with irregular arguments"))
}
