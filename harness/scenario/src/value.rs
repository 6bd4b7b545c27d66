//! The small values of a step: agents, memories, flags, durations and lists.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, IntoDeserializer};
use serde::{Deserialize, Serialize};

use crate::text::{UnknownWord, fold};
use crate::{Size, SizeError};

keywords! {
    /// The kinds of agent that scenarios use.
    pub enum AgentKind: "kind of agent" {
        Cpu = "cpu",
        Gpu = "gpu",
    }
}

/// An agent: `"cpu"`, `"gpu"`, `"gpu:1"`, or `"this"` inside `each`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum AgentRef {
    /// The agent of a kind with this index, from 0.
    Nth(AgentKind, u16),
    /// The agent that the enclosing `each` has reached.
    This,
}

impl AgentRef {
    /// The first CPU.
    pub const CPU: Self = Self::Nth(AgentKind::Cpu, 0);
    /// The first GPU.
    pub const GPU: Self = Self::Nth(AgentKind::Gpu, 0);
}

impl FromStr for AgentRef {
    type Err = UnknownWord;

    fn from_str(text: &str) -> Result<Self, UnknownWord> {
        let word = fold(text);
        let (kind, index) = word.split_once(':').unwrap_or((&word, "0"));
        match (kind.parse(), index.trim().parse()) {
            (Ok(kind), Ok(index)) => Ok(Self::Nth(kind, index)),
            _ if word == "this" => Ok(Self::This),
            _ => Err(UnknownWord::new(
                "agent",
                text,
                &["cpu", "gpu", "gpu:1", "this"],
            )),
        }
    }
}

impl fmt::Display for AgentRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nth(kind, 0) => write!(f, "{kind}"),
            Self::Nth(kind, index) => write!(f, "{kind}:{index}"),
            Self::This => f.write_str("this"),
        }
    }
}

text_form!(AgentRef, "an agent, such as \"cpu\" or \"gpu:1\"", {
    "type": "string",
    "examples": ["cpu", "gpu", "gpu:1", "this"]
});

keywords! {
    /// The call that allocates a block.
    #[derive(Default)]
    pub enum Via: "way to allocate" {
        /// `hsa_amd_memory_pool_allocate`.
        #[default]
        Pool = "pool",
        /// `hsa_memory_allocate`.
        Region = "region",
        /// Ordinary pages from the operating system, to lock or to manage.
        System = "system",
    }
}

keywords! {
    /// A kind of region or pool.
    pub enum Grain: "memory" {
        Coarse = "coarse",
        Fine = "fine",
        Kernarg = "kernarg",
        ExtendedFine = "extended-fine",
        /// A GPU's local data share, which cannot be allocated from.
        Group = "group",
    }
}

/// One of an agent's memories.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MemoryRef {
    /// The first of this kind.
    Grain(Grain),
    /// The one at this place in the runtime's list, from 0.
    Index(u16),
}

impl FromStr for MemoryRef {
    type Err = UnknownWord;

    fn from_str(text: &str) -> Result<Self, UnknownWord> {
        text.trim()
            .parse()
            .map(Self::Index)
            .or_else(|_| text.parse().map(Self::Grain))
    }
}

impl fmt::Display for MemoryRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Grain(grain) => grain.fmt(f),
            Self::Index(index) => index.fmt(f),
        }
    }
}

text_form!(MemoryRef, "a memory, such as \"coarse\" or an index", {
    "anyOf": [{ "enum": Grain::WORDS }, { "type": "integer", "minimum": 0 }]
});

/// Declares a type for one call's flags, given the name of each from the lowest bit up.
macro_rules! flag {
    ($(#[doc = $doc:literal])* $type:ident = [$first:literal $(, $name:literal)*]) => {
        $(#[doc = $doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub struct $type(pub u32);

        impl $type {
            const NAMES: &[&str] = &[$first $(, $name)*];

            /// The bits of a step's `flags`, as its call takes them.
            pub fn bits(flags: &Option<OneOrMore<Self>>) -> u32 {
                let flags = flags.as_deref().unwrap_or_default();
                flags.iter().fold(0, |bits, flag| bits | flag.0)
            }
        }

        impl FromStr for $type {
            type Err = UnknownWord;

            fn from_str(text: &str) -> Result<Self, UnknownWord> {
                let word = fold(text);
                let named = Self::NAMES.iter().position(|name| *name == word);
                let bits = named.map(|bit| 1 << bit).or(word.parse().ok());
                bits.map(Self).ok_or_else(|| UnknownWord::new("flag", text, Self::NAMES))
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match Self::NAMES.get(self.0.trailing_zeros() as usize) {
                    Some(name) if self.0.is_power_of_two() => f.write_str(name),
                    _ => self.0.fmt(f),
                }
            }
        }

        text_form!($type, concat!("a flag, such as \"", $first, "\" or a number"), {
            "anyOf": [{ "enum": $type::NAMES }, { "type": "integer", "minimum": 0 }]
        });
    };
}

flag! {
    /// Bits of an allocation's flags: a name, or a number.
    Flag = ["pcie", "contiguous", "executable", "uncached"]
}

flag! {
    /// Bits of a reservation's flags.
    ReserveFlag = ["no-register"]
}

impl ReserveFlag {
    /// The driver is not told of the range, which is ordinary host memory.
    pub const NO_REGISTER: Self = Self(1);
}

flag! {
    /// Bits of the flags with which a block is exported.
    ExportFlag = ["pcie"]
}

impl ExportFlag {
    /// Another device will reach the memory over PCIe, which takes a large BAR.
    pub const PCIE: Self = Self(1);
}

keywords! {
    /// The order in which a group is given back.
    #[derive(Default)]
    pub enum Order: "order" {
        #[default]
        Forward = "forward",
        Reverse = "reverse",
        Random = "random",
    }
}

keywords! {
    /// What an agent may do with a mapping.
    pub enum Permission: "permission" {
        None = "none",
        ReadOnly = "ro",
        WriteOnly = "wo",
        ReadWrite = "rw",
    }
}

impl Permission {
    /// Whether it allows reading.
    pub fn reads(self) -> bool {
        matches!(self, Self::ReadOnly | Self::ReadWrite)
    }

    /// Whether it allows writing.
    pub fn writes(self) -> bool {
        matches!(self, Self::WriteOnly | Self::ReadWrite)
    }
}

/// A length of time with its unit, such as `"250ms"` or `"10 min"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub Duration);

/// Text that is not a length of time.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "`{0}` is not a length of time of up to a year; write it as in \"250ms\", \"30s\" or \"10min\""
)]
pub struct TimeError(String);

impl FromStr for Time {
    type Err = TimeError;

    fn from_str(text: &str) -> Result<Self, TimeError> {
        const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);
        match humantime::parse_duration(&text.trim().to_lowercase()) {
            Ok(time) if time <= YEAR => Ok(Self(time)),
            _ => Err(TimeError(text.to_owned())),
        }
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

text_form!(Time, "a length of time, such as \"30s\"", {
    "type": "string",
    "examples": ["250ms", "30s", "10min"]
});

/// Where in a reservation a mapping starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Offset {
    /// This far from its start.
    At(Size),
    /// At the end of its highest live mapping, which is how a buffer grows.
    Next,
}

impl FromStr for Offset {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match fold(text).as_ref() {
            "next" => Ok(Self::Next),
            _ => text.parse().map(Self::At),
        }
    }
}

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::At(size) => size.fmt(f),
            Self::Next => f.write_str("next"),
        }
    }
}

text_form!(Offset, "a size, or \"next\"", {
    "type": ["integer", "string"],
    "examples": [0, "2 MiB", "next"]
});

/// A list, which may be written as its only item.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OneOrMore<T>(pub Vec<T>);

impl<T> Default for OneOrMore<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> From<T> for OneOrMore<T> {
    fn from(only: T) -> Self {
        Self(vec![only])
    }
}

impl<T> std::ops::Deref for OneOrMore<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Serialize> Serialize for OneOrMore<T> {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self.0.as_slice() {
            [only] => only.serialize(to),
            all => all.serialize(to),
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMore<T> {
    fn deserialize<D: de::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Shape<T>(std::marker::PhantomData<T>);

        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Shape<T> {
            type Value = OneOrMore<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a name or a list of names")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                T::deserialize(text.into_deserializer()).map(OneOrMore::from)
            }
            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
                T::deserialize(number.into_deserializer()).map(OneOrMore::from)
            }
            fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self::Value, E> {
                T::deserialize(number.into_deserializer()).map(OneOrMore::from)
            }
            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(OneOrMore)
            }
        }

        from.deserialize_any(Shape(std::marker::PhantomData))
    }
}

impl<T: JsonSchema> JsonSchema for OneOrMore<T> {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        format!("OneOrMore{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let item = generator.subschema_for::<T>();
        schemars::json_schema!({ "anyOf": [item, { "type": "array", "items": item }] })
    }
}
