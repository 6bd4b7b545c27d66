//! Sizes: byte counts, shares of a memory, and ranges to draw from.

use std::fmt;
use std::str::FromStr;

use rand::RngExt;
use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, IntoDeserializer};
use serde::{Deserialize, Serialize};

/// One size, such as `"2 MiB + 1"`, `"3 granules"` or `"90% free"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    /// The main term.
    pub amount: Amount,
    /// Bytes added to it, to step just over or under a boundary.
    pub adjust_bytes: i64,
}

/// The main term of a [`Size`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Amount {
    /// A byte count.
    Bytes(u64),
    /// A number of the memory's allocation granules.
    Granules(u64),
    /// Hundredths of a percent of something, rounded down to a granule.
    Share(u32, Whole),
    /// The largest request that the memory accepts.
    Max,
}

/// What a percentage is taken of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Whole {
    /// The memory's size.
    Pool,
    /// What is free in it when the step runs.
    Free,
    /// The host's RAM.
    Ram,
}

/// The figures that turn a [`Size`] into bytes.
#[derive(Debug, Clone, Copy)]
pub struct Scale {
    /// The memory's granule.
    pub granule_bytes: u64,
    /// The memory's size.
    pub pool_bytes: u64,
    /// What is free in it.
    pub free_bytes: u64,
    /// The largest request that it accepts.
    pub max_bytes: u64,
    /// The host's RAM.
    pub ram_bytes: u64,
}

/// Text that is not a size.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SizeError {
    /// It does not fit in 64 bits.
    #[error("the size `{0}` is too large: sizes must fit in 64 bits")]
    Overflow(String),
    /// It is below zero.
    #[error("the size `{0}` is negative")]
    Negative(String),
    /// A comma could be a decimal mark or separate thousands.
    #[error("the comma in `{0}` is ambiguous; write 1500 or 1.5")]
    Comma(String),
    /// A point with no unit after it could separate thousands.
    #[error("`{0}` is not a whole number of bytes; write 1500 or \"1.5 KiB\"")]
    Fraction(String),
    /// It has none of the known forms.
    #[error(
        "`{0}` is not a size; write a byte count, \"2 MiB\", \"3 granules\", \"60%\", \
         \"90% free\", \"200% ram\" or \"max\", optionally with \"+ 1\" or \"- 4 KiB\""
    )]
    Malformed(String),
}

impl Size {
    /// A plain byte count.
    pub const fn bytes(count: u64) -> Self {
        Self::of(Amount::Bytes(count))
    }

    /// An amount with nothing added.
    pub const fn of(amount: Amount) -> Self {
        Self {
            amount,
            adjust_bytes: 0,
        }
    }

    /// The size in bytes, or `None` if it leaves the range of 64 bits.
    pub fn resolve(self, scale: &Scale) -> Option<u64> {
        let granule = scale.granule_bytes.max(1);
        let main = match self.amount {
            Amount::Bytes(count) => count,
            Amount::Granules(count) => count.checked_mul(granule)?,
            Amount::Max => scale.max_bytes,
            Amount::Share(hundredths, whole) => {
                let whole = match whole {
                    Whole::Pool => scale.pool_bytes,
                    Whole::Free => scale.free_bytes,
                    Whole::Ram => scale.ram_bytes,
                };
                let share = u128::from(whole) * u128::from(hundredths) / 10_000;
                u64::try_from(share).ok()? / granule * granule
            }
        };
        main.checked_add_signed(self.adjust_bytes)
    }

    /// Whether the size depends on how large a memory is.
    pub fn is_relative(self) -> bool {
        matches!(self.amount, Amount::Share(..) | Amount::Max)
    }

    /// Whether the size depends on what is free when its step runs.
    pub fn follows_free_memory(self) -> bool {
        matches!(self.amount, Amount::Share(_, Whole::Free))
    }
}

impl FromStr for Size {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let overflow = || SizeError::Overflow(text.to_owned());
        let malformed = || SizeError::Malformed(text.to_owned());
        let bytes = |term: &str| {
            let binary = parse_size::Config::new().with_binary();
            let term = term.trim_end_matches("bytes").trim_end_matches("byte");
            let unit = term.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
            if term.contains('.') && ["", "b"].contains(&unit) {
                return Err(SizeError::Fraction(text.to_owned()));
            }
            binary.parse_size(term).map_err(|error| match error {
                parse_size::Error::PosOverflow => overflow(),
                _ => malformed(),
            })
        };
        if text.trim_start().starts_with('-') {
            return Err(SizeError::Negative(text.to_owned()));
        }
        if text.contains(',') {
            return Err(SizeError::Comma(text.to_owned()));
        }
        if has_two_numbers(text) {
            return Err(malformed());
        }
        let packed: String = text.to_lowercase().split_whitespace().collect();
        let (main, adjust_bytes) = match packed.find(['+', '-']) {
            Some(at) => {
                let term = i64::try_from(bytes(&packed[at + 1..])?).map_err(|_| overflow())?;
                let negative = packed[at..].starts_with('-');
                (&packed[..at], if negative { -term } else { term })
            }
            None => (packed.as_str(), 0),
        };
        let granules = main
            .strip_suffix("granules")
            .or(main.strip_suffix("granule"));
        let amount = if main == "max" {
            Amount::Max
        } else if let Some(count) = granules {
            let count: u64 = count.parse().map_err(|_| malformed())?;
            count.checked_mul(4096).ok_or_else(overflow)?;
            Amount::Granules(count)
        } else if let Some((percent, whole)) = main.split_once('%') {
            let hundredths = percent.parse::<f64>().ok().filter(|share| !share.is_nan());
            let hundredths = hundredths.ok_or_else(malformed)? * 100.0;
            if !(0.0..=f64::from(u32::MAX)).contains(&hundredths) {
                return Err(overflow());
            }
            let whole = match whole.trim_start_matches("of") {
                "" | "pool" => Whole::Pool,
                "free" => Whole::Free,
                "ram" => Whole::Ram,
                _ => return Err(malformed()),
            };
            Amount::Share(hundredths.round() as u32, whole)
        } else {
            let count = bytes(main)?;
            match count.checked_add_signed(adjust_bytes) {
                Some(_) => Amount::Bytes(count),
                None if adjust_bytes < 0 => return Err(SizeError::Negative(text.to_owned())),
                None => return Err(overflow()),
            }
        };
        Ok(Self {
            amount,
            adjust_bytes,
        })
    }
}

/// Whether a space stands between digits, other than to separate thousands.
fn has_two_numbers(text: &str) -> bool {
    let words = text.split_whitespace();
    words.clone().zip(words.skip(1)).any(|(word, next)| {
        let digits = next.bytes().take_while(u8::is_ascii_digit).count();
        word.ends_with(|c: char| c.is_ascii_digit()) && ![0, 3].contains(&digits)
    })
}

/// Writes a byte count exactly, in the largest unit that divides it.
fn write_bytes(f: &mut fmt::Formatter<'_>, count: u64) -> fmt::Result {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units
        .iter()
        .find(|(bits, _)| count > 0 && count.trailing_zeros() >= *bits)
    {
        Some((bits, unit)) => write!(f, "{} {unit}", count >> bits),
        None => write!(f, "{count}"),
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.amount {
            Amount::Bytes(count) => write_bytes(f, count)?,
            Amount::Granules(1) => f.write_str("1 granule")?,
            Amount::Granules(count) => write!(f, "{count} granules")?,
            Amount::Max => f.write_str("max")?,
            Amount::Share(hundredths, whole) => {
                let whole = match whole {
                    Whole::Pool => "",
                    Whole::Free => " free",
                    Whole::Ram => " ram",
                };
                write!(f, "{}%{whole}", f64::from(hundredths) / 100.0)?;
            }
        }
        if self.adjust_bytes != 0 {
            f.write_str(if self.adjust_bytes < 0 { " - " } else { " + " })?;
            write_bytes(f, self.adjust_bytes.unsigned_abs())?;
        }
        Ok(())
    }
}

text_form!(Size, "a size, such as 4096 or \"2 MiB\"", {
    "type": ["integer", "string"],
    "minimum": 0,
    "examples": [4096, "2 MiB", "2 MiB + 1", "3 granules", "60%", "90% free", "200% ram", "max"]
});

keywords! {
    /// How sizes are drawn from a range.
    #[derive(Default)]
    pub enum Distribution: "distribution" {
        /// Every size is as likely as any other.
        #[default]
        Uniform = "uniform",
        /// Every power of two is as likely as any other, so small sizes are common.
        Log = "log",
    }
}

/// A range to draw a size from, with the run's seed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SizeRange {
    /// The smallest size.
    pub min: Size,
    /// The largest size.
    pub max: Size,
    /// How sizes are drawn. The default is `uniform`.
    pub distribution: Option<Distribution>,
}

impl Distribution {
    /// Draws from `min..=max`, in integers only, so that a seed replays on any machine.
    pub fn draw(self, min: u64, max: u64, rng: &mut impl rand::Rng) -> u64 {
        let (min, max) = (min.min(max), max.max(min));
        match self {
            Self::Uniform => rng.random_range(min..=max),
            Self::Log => {
                let bits = rng.random_range(min.max(1).ilog2()..=max.max(1).ilog2());
                let top = u64::MAX >> (63 - bits);
                rng.random_range((1 << bits).clamp(min, max)..=top.min(max))
            }
        }
    }
}

/// The `size` of a step that makes objects.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Sizes {
    /// Every object has this size.
    One(Size),
    /// `count` objects of each size, taking the sizes in turn.
    List(Vec<Size>),
    /// Each object's size is drawn from a range.
    Range(SizeRange),
}

impl Sizes {
    /// Every size that is written out: the one, the list, or the range's ends.
    pub fn written(&self) -> Vec<Size> {
        match self {
            Self::One(size) => vec![*size],
            Self::List(sizes) => sizes.clone(),
            Self::Range(range) => vec![range.min, range.max],
        }
    }

    /// How many objects a step makes with this `count`.
    pub fn objects(&self, count: Option<u64>) -> u64 {
        match self {
            Self::List(sizes) => count.unwrap_or(1).saturating_mul(sizes.len() as u64),
            Self::One(_) | Self::Range(_) => count.unwrap_or(1),
        }
    }
}

impl Default for Sizes {
    fn default() -> Self {
        Self::One(Size::of(Amount::Granules(1)))
    }
}

impl From<u64> for Sizes {
    fn from(bytes: u64) -> Self {
        Self::One(Size::bytes(bytes))
    }
}

/// Chooses the variant by the value's shape, so that an error inside it keeps its own message.
impl<'de> Deserialize<'de> for Sizes {
    fn deserialize<D: de::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Shape;

        impl<'de> de::Visitor<'de> for Shape {
            type Value = Sizes;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a size such as \"2 MiB\", a list of them, or { min, max }")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Sizes, E> {
                Size::deserialize(text.into_deserializer()).map(Sizes::One)
            }
            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Sizes, E> {
                self.visit_str(&number.to_string())
            }
            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Sizes, E> {
                Ok(number.into())
            }
            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Sizes, A::Error> {
                let sizes = Vec::deserialize(SeqAccessDeserializer::new(list))?;
                if sizes.is_empty() {
                    return Err(de::Error::custom("the list of sizes is empty"));
                }
                Ok(Sizes::List(sizes))
            }
            fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Sizes, A::Error> {
                SizeRange::deserialize(MapAccessDeserializer::new(table)).map(Sizes::Range)
            }
        }

        from.deserialize_any(Shape)
    }
}
