//! ROCr's three kernels, which `amd_blit_kernel.cpp` dispatches.
//!
//! They have no code object and no name. Each is known by a digest of its instructions, so one that
//! differs in a single bit is not taken for it.

use sha2::{Digest, Sha256};

use super::{Dispatch, Effect, irregular};
use crate::driver::abi::Layout;
use crate::driver::engine::bus::{Bus, Outcome};
use crate::driver::engine::transfer::Transfer;

/// ROCr puts the instructions just after an `amd_kernel_code_t`, which says so at this offset.
const ENTRY_FIELD: u64 = 16;
const HEADER_BYTES: u64 = 256;
const MOST_CODE_BYTES: u64 = 1024;
/// `s_endpgm` up to gfx10, and from gfx11. Each kernel has one, at its end.
const END_OF_PROGRAM: [u32; 2] = [0xbf81_0000, 0xbfb0_0000];
/// The kernels take this for their workgroup, which is one wave.
const LANES: u64 = 64;

#[derive(Debug, Clone, Copy)]
pub(super) enum Blit {
    CopyAligned,
    CopyMisaligned,
    Fill,
}

/// The digests of each build of the kernels, in the order of [`Blit`]. An unknown kernel's message
/// gives its digest. Before you add one, compare that release's `blit_shaders` with [`Blit::effect`].
#[rustfmt::skip]
const DIGESTS: &[[u64; 3]] = &[
    // gfx103x, ROCm 5.2
    [0x3db3_c84c_425c_71e0, 0x3074_84b6_b293_f48a, 0xf51e_5d92_b1cc_af4f],
    // gfx103x, ROCm 6.0 to 7.2
    [0x6da6_2794_f70f_5b7a, 0xc42e_0a5f_2643_1c9d, 0x1883_4a75_68bb_87c4],
    // gfx942, ROCm 6.0 to 7.2
    [0x4453_be46_5560_fed2, 0xff16_4c4e_f8e1_f05a, 0xd45d_1308_d8d5_6d12],
    // gfx1151, ROCm 7.2
    [0xf39c_805d_2f84_7c01, 0x2944_3d11_6f2e_8d4d, 0x81d9_5d39_ba0b_fcb5],
];

/// The start of the SHA-256 of a kernel's instructions, if it is laid out as ROCr's are.
pub(super) fn digest(bus: &Bus<'_>, descriptor: u64) -> Option<u64> {
    if bus.load(descriptor.wrapping_add(ENTRY_FIELD)).ok()? != HEADER_BYTES {
        return None;
    }
    let code = bus
        .read_vec(descriptor + HEADER_BYTES, MOST_CODE_BYTES)
        .ok()?;
    let mut words = code.chunks(4).map(u32::decode);
    let last = words.position(|word| END_OF_PROGRAM.contains(&word))?;
    let digest = Sha256::digest(&code[..4 * (last + 1)]);
    Some(u64::from_be_bytes(Layout::decode(&digest)))
}

impl Blit {
    pub fn with_digest(digest: u64) -> Option<Self> {
        let all = [Self::CopyAligned, Self::CopyMisaligned, Self::Fill];
        let mut known = DIGESTS.iter().flat_map(|build| build.iter().zip(all));
        known.find(|&(&it, _)| it == digest).map(|(_, blit)| blit)
    }

    /// Each kernel works in phases, from wide units to narrow ones. Its arguments say where each phase
    /// starts, and a phase ends where its source, or a fill's target, reaches the start of the next.
    pub fn effect(self, bus: &Bus<'_>, dispatch: &Dispatch) -> Outcome<Effect> {
        let (argument_bytes, stride) = match self {
            Self::CopyAligned => (84, 2),
            Self::CopyMisaligned => (52, 2),
            Self::Fill => (32, 1),
        };
        let arguments = bus.read_vec(dispatch.arguments, argument_bytes)?;
        let address = |index: usize| u64::decode(&arguments[8 * index..]);
        let work_items = u64::from(u32::decode(&arguments[arguments.len() - 4..]));
        // What the length of each phase must be a multiple of.
        let units: &[u64] = match self {
            Self::CopyAligned => &[1, 16 * LANES, 4, 1],
            Self::CopyMisaligned => &[4 * work_items, 1],
            Self::Fill => &[16 * LANES, 4],
        };
        let length = |phase| address(stride * (phase + 1)).saturating_sub(address(stride * phase));
        let is_regular = dispatch.workgroup == [LANES, 1, 1]
            && dispatch.is_row_of(work_items)
            && work_items.is_multiple_of(LANES)
            && (units.iter().enumerate()).all(|(phase, &unit)| length(phase).is_multiple_of(unit))
            // This phase has no loop.
            && (!matches!(self, Self::CopyAligned) || length(3) <= work_items);
        if !is_regular {
            return Err(irregular(&format!("ROCr's {self:?}")));
        }
        let transfer = |phase| match self {
            Self::Fill => Transfer::fill(address(phase), &arguments[24..28], length(phase)),
            _ => Transfer::copy(address(2 * phase + 1), address(2 * phase), length(phase)),
        };
        Ok(Effect::Transfers((0..units.len()).map(transfer).collect()))
    }
}
