//! Names of objects, and references to a group or to part of one.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

/// The name of a group of objects: letters, digits, `-`, `_` and `.`.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(String);

/// Text that is not a name or a reference.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    /// It is empty, too long, or holds punctuation.
    #[error("`{0}` is not a name; use 1 to 64 letters, digits, `-`, `_` and `.`")]
    Name(String),
    /// Its brackets hold none of the known forms.
    #[error("`{0}` picks no part of a group; write h[7], h[0..8], h[even] or h[odd]")]
    Part(String),
}

impl Name {
    /// A name that a generator makes up: `prefix`, which must be a name itself, and a number.
    pub fn numbered(prefix: &str, number: impl Into<u64>) -> Self {
        Self(format!("{prefix}{}", number.into()))
    }

    /// The name's text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A reference to the whole group.
    pub fn all(&self) -> Ref {
        self.part(Part::All)
    }

    /// A reference to part of the group.
    pub fn part(&self, part: Part) -> Ref {
        Ref {
            name: self.clone(),
            part,
        }
    }
}

impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let name = text.trim();
        let allowed = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        if (1..=64).contains(&name.chars().count()) && name.chars().all(allowed) {
            Ok(Self(name.to_owned()))
        } else {
            Err(NameError::Name(text.to_owned()))
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

text_form!(Name, "a name", { "type": "string" });

/// Which members of a group a step acts on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Part {
    /// All of them.
    #[default]
    All,
    /// One, counted from 0.
    One(u32),
    /// From the first index up to, but without, the second.
    Span(u32, u32),
    /// Members 0, 2, 4 and so on.
    Even,
    /// Members 1, 3, 5 and so on.
    Odd,
}

impl Part {
    /// The indices that this picks from a group of `len`.
    #[inline]
    pub fn indices(self, len: usize) -> std::iter::StepBy<Range<usize>> {
        let (range, stride) = self.span(len);
        range.step_by(stride)
    }

    /// The same as a range within the group, and the distance between those picked.
    #[inline]
    pub fn span(self, len: usize) -> (Range<usize>, usize) {
        let (start, end, stride) = match self {
            Self::All => (0, len, 1),
            Self::One(index) => (index as usize, index as usize + 1, 1),
            Self::Span(start, end) => (start as usize, end as usize, 1),
            Self::Even => (0, len, 2),
            Self::Odd => (1, len, 2),
        };
        (start.min(len)..end.min(len), stride)
    }

    /// How many members a group must have for this to be within it.
    pub fn least_len(self) -> u64 {
        match self {
            Self::One(index) => u64::from(index) + 1,
            Self::Span(_, end) => end.into(),
            Self::All | Self::Even | Self::Odd => 0,
        }
    }
}

/// A group, or part of one: `h`, `h[7]`, `h[0..8]`, `h[even]`, `h[odd]`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Ref {
    /// The group.
    pub name: Name,
    /// Its members that are meant.
    pub part: Part,
}

impl FromStr for Ref {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let Some((name, rest)) = text.trim().split_once('[') else {
            return Ok(text.parse::<Name>()?.all());
        };
        let part = rest.strip_suffix(']').and_then(|inner| {
            let number = |digits: &str| digits.trim().parse::<u32>().ok();
            match (inner.trim().to_lowercase().as_str(), inner.split_once("..")) {
                ("even", _) => Some(Part::Even),
                ("odd", _) => Some(Part::Odd),
                (_, Some((start, end))) => {
                    let (start, end) = (number(start)?, number(end)?);
                    (start < end).then_some(Part::Span(start, end))
                }
                (index, None) => number(index).map(Part::One),
            }
        });
        let part = part.ok_or_else(|| NameError::Part(text.to_owned()))?;
        Ok(name.parse::<Name>()?.part(part))
    }
}

impl fmt::Display for Ref {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        match self.part {
            Part::All => write!(f, "{name}"),
            Part::One(index) => write!(f, "{name}[{index}]"),
            Part::Span(start, end) => write!(f, "{name}[{start}..{end}]"),
            Part::Even => write!(f, "{name}[even]"),
            Part::Odd => write!(f, "{name}[odd]"),
        }
    }
}

text_form!(Ref, "a name, such as \"h\" or \"h[7]\"", {
    "type": "string",
    "examples": ["h", "h[7]", "h[0..8]", "h[even]", "h[odd]"]
});
