//! HIP's built-in kernels for buffers, from ROCclr's `blitcl.cpp` and the device library's `amdblit.cl`.
//!
//! HIP compiles them as it starts, so their instructions vary. One is known by its reserved name, by
//! the sizes of its arguments, and by lying in a code object that holds the whole set and nothing else.

use super::code_object::Symbol;
use super::{Dispatch, Effect, irregular};
use crate::driver::abi::Layout;
use crate::driver::engine::bus::{Bus, Outcome};
use crate::driver::engine::transfer::{Rows, Source, Transfer};

pub(super) const PREFIX: &str = "__amd_rocclr_";
/// The longest pattern that ROCclr fills with.
const MOST_PATTERN_BYTES: u64 = 128;

#[derive(Debug, Clone, Copy)]
pub(super) enum BuiltIn {
    Copy,
    CopyBox,
    CopyBoxAligned,
    Fill,
    FillRows,
    WriteValue,
    WaitForValue,
    InitHeap,
}

/// Each kernel's name after [`PREFIX`], and the sizes of its arguments. Where there are two rows, the
/// later release also passes the size of the workgroup.
#[rustfmt::skip]
const SIGNATURES: &[(BuiltIn, &str, &[u32])] = &[
    (BuiltIn::Copy, "copyBuffer", &[8, 8, 8, 4, 4, 8, 4]),
    (BuiltIn::Copy, "copyBuffer", &[8, 8, 8, 4, 4, 8, 4, 4]),
    (BuiltIn::CopyBox, "copyBufferRect", &[8, 8, 32, 32, 32]),
    (BuiltIn::CopyBoxAligned, "copyBufferRectAligned", &[8, 8, 32, 32, 32]),
    (BuiltIn::Fill, "fillBufferAligned", &[8, 8, 4, 4, 8, 4]),
    (BuiltIn::Fill, "fillBufferAligned", &[8, 8, 4, 4, 8, 4, 4]),
    (BuiltIn::FillRows, "fillBufferAligned2D", &[8, 8, 8, 8, 8, 4, 8, 8, 8, 8]),
    (BuiltIn::WriteValue, "streamOpsWrite", &[8, 8, 8]),
    (BuiltIn::WaitForValue, "streamOpsWait", &[8, 8, 8, 8, 8]),
    (BuiltIn::InitHeap, "initHeap", &[8, 8, 4, 4]),
];

/// Whether these are the names of the kernels in HIP's own code object.
pub(super) fn is_whole_set(names: &[&str]) -> bool {
    let short: Option<Vec<_>> = names.iter().map(|it| it.strip_prefix(PREFIX)).collect();
    short.is_some_and(|short| SIGNATURES.iter().all(|(_, name, _)| short.contains(name)))
}

impl BuiltIn {
    pub fn of(symbol: &Symbol) -> Option<Self> {
        let (name, arguments) = (
            symbol.name.strip_prefix(PREFIX)?,
            symbol.arguments.as_ref()?,
        );
        let sizes = arguments.iter().map(|it| &it.bytes);
        let mut rows = SIGNATURES.iter();
        rows.find_map(|&(kernel, own_name, own_sizes)| {
            (own_name == name && sizes.clone().eq(own_sizes)).then_some(kernel)
        })
    }

    pub fn effect(self, bus: &Bus<'_>, dispatch: &Dispatch, symbol: &Symbol) -> Outcome<Effect> {
        // A vector gives a value for each of its elements.
        let mut values = Vec::new();
        for argument in symbol.arguments.iter().flatten() {
            let address = dispatch.arguments.wrapping_add(argument.offset.into());
            let bytes = bus.read_vec(address, argument.bytes.into())?;
            values.extend(bytes.chunks(8).map(|value| match value.len() {
                4 => u32::decode(value).into(),
                _ => u64::decode(value),
            }));
        }
        (self.meaning(bus, dispatch, &values)?).ok_or_else(|| irregular(&symbol.name))
    }

    /// None if the arguments are irregular.
    fn meaning(
        self,
        bus: &Bus<'_>,
        dispatch: &Dispatch,
        values: &[u64],
    ) -> Outcome<Option<Effect>> {
        let one = |transfer| Effect::Transfers(vec![transfer]);
        let [columns, rows, slices] = dispatch.grid;
        let is_workgroup = |size: &[u64]| size.iter().all(|&it| it == dispatch.workgroup[0]);
        Ok(Some(match (self, values) {
            (Self::Copy, &[from, to, bytes, tail, unit, end, stride, ref workgroup @ ..])
                if dispatch.is_row_of(stride) && is_workgroup(workgroup) =>
            {
                let unit = if unit == 16 { 16 } else { 4 };
                let tail_start = bytes.checked_sub(tail).unwrap_or(bytes);
                let [tail_to, tail_from] = [to, from].map(|it| it.wrapping_add(tail_start));
                Effect::Transfers(vec![
                    Transfer::copy(to, from, whole_units(to, end, unit)),
                    Transfer::copy(tail_to, tail_from, bytes - tail_start),
                ])
            }
            (Self::Fill, &[to, pattern, units, unit, end, stride, ref workgroup @ ..])
                if dispatch.is_row_of(columns)
                    && stride == columns * units
                    && is_workgroup(workgroup)
                    && [1, 2, 4, 8, 16].contains(&unit)
                    && (1..=MOST_PATTERN_BYTES).contains(&(units * unit)) =>
            {
                let pattern = bus.read_vec(pattern, units * unit)?;
                let bytes = whole_units(to, end, units * unit);
                one(Transfer::fill(to, &pattern, bytes))
            }
            (
                Self::CopyBox | Self::CopyBoxAligned,
                &[
                    from,
                    to,
                    _,
                    _,
                    _,
                    _,
                    _,
                    _,
                    _,
                    _,
                    width,
                    height,
                    depth,
                    alignment,
                ],
            ) => {
                let unit = match (self, alignment) {
                    (Self::CopyBox, _) => 1,
                    (_, 16) => 16,
                    _ => 4,
                };
                one(Transfer {
                    to: rows_at(to, [values[6], values[7], values[8]], unit),
                    source: Source::Memory(rows_at(from, [values[2], values[3], values[4]], unit)),
                    row_bytes: width.min(columns) * unit,
                    height: height.min(rows),
                    depth: depth.min(slices),
                })
            }
            // Of four pointers, the one that is set gives the size of an element.
            (Self::FillRows, &[_, _, _, _, pattern, 1, origin, width, height, pitch]) => {
                let Some(widest) = values[..4].iter().rposition(|&pointer| pointer != 0) else {
                    return Ok(None);
                };
                one(Transfer {
                    to: rows_at(values[widest], [pitch, 0, origin], 1 << widest),
                    source: Source::Pattern(bus.read_vec(pattern, 1 << widest)?),
                    row_bytes: width.min(columns) << widest,
                    height: height.min(rows),
                    depth: 1,
                })
            }
            (Self::WriteValue, &[narrow, wide, value]) => {
                match narrow {
                    0 => bus.store(wide, value)?,
                    _ => bus.store_u32(narrow, value as u32)?,
                }
                Effect::Done
            }
            (Self::WaitForValue, &[narrow, wide, value, condition, mask]) => {
                let (now, bits) = match narrow {
                    0 => (bus.load(wide)?, u64::MAX),
                    _ => (bus.load_u32(narrow)?.into(), u32::MAX.into()),
                };
                let (value, mask) = (value & bits, mask & bits);
                // The conditions of `hipStreamWaitValue32`, in the order of their flags.
                let is_met = match condition {
                    0 => now & mask >= value,
                    1 => now & mask == value,
                    2 => now & mask & value != 0,
                    3 => (now | value) & mask != mask,
                    _ => true,
                };
                if is_met {
                    Effect::Done
                } else {
                    Effect::Waiting
                }
            }
            // It goes on to list the first slabs there, which only a kernel's `malloc` would read.
            (Self::InitHeap, &[heap, _, bytes, _]) => one(Transfer::fill(heap, &[0], bytes)),
            _ => return Ok(None),
        }))
    }
}

/// The bytes of the units that start from `start` and before `end`.
fn whole_units(start: u64, end: u64, unit: u64) -> u64 {
    end.saturating_sub(start)
        .div_ceil(unit)
        .saturating_mul(unit)
}

/// A box whose pitches and origin are counted in elements of `unit` bytes.
fn rows_at(base: u64, counts: [u64; 3], unit: u64) -> Rows {
    let [row_pitch, slice_pitch, origin] = counts.map(|it| it.wrapping_mul(unit));
    Rows {
        start: base.wrapping_add(origin),
        row_pitch,
        slice_pitch,
    }
}
