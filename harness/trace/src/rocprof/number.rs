//! Reads integers, and detects those that a spreadsheet has rounded.

use std::num::IntErrorKind;

use crate::Cause;

/// Up to here, a floating-point number holds every whole number exactly.
const EXACT_FLOATS: u64 = 1 << 53;

/// Reads a number in decimal, or in hexadecimal after `0x`.
pub(super) fn integer(what: &'static str, text: &str) -> Result<u64, Cause> {
    let parsed = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let error = match parsed {
        Ok(number) => return Ok(number),
        Err(error) => error,
    };
    let float = floating(text);
    let text = text.escape_debug().to_string();
    match (error.kind(), float) {
        _ if text.is_empty() => Err(Cause::Missing(what)),
        (IntErrorKind::PosOverflow, _) => Err(Cause::Overflow { what, text }),
        (_, Some((number, true))) if number < EXACT_FLOATS => Ok(number),
        (_, Some(_)) => Err(Cause::Rounded { what, text }),
        (_, None) => Err(Cause::NotANumber { what, text }),
    }
}

/// Reads a whole number that has been through floating point, as `1024.0` or `1.024E+03`, and
/// says whether it still shows every digit. `1.000` may be a thousand, so it is no number.
fn floating(text: &str) -> Option<(u64, bool)> {
    let text = text.replace(',', ".");
    let value: f64 = text.parse().ok()?;
    if value < 0.0 || value.fract() != 0.0 {
        return None;
    }
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((&text, "0"));
    let decimals = mantissa.split('.').nth(1).map_or(0, str::len);
    let exponent: usize = exponent.parse().ok()?;
    (exponent > 0 || decimals != 3).then_some((value as u64, decimals >= exponent))
}

/// Reads a block's address. Blocks start on a page, so an address that is round in decimal and
/// not in binary is one that was rounded and then written out in full.
pub(super) fn block_address(text: &str) -> Result<u64, Cause> {
    let what = "address";
    let address = integer(what, text)?;
    let rounded = address.is_multiple_of(1_000_000) && !address.is_multiple_of(4096);
    if rounded && !text.contains(['x', 'X']) {
        let text = text.to_owned();
        return Err(Cause::Rounded { what, text });
    }
    Ok(address)
}
