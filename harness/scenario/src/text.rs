//! Values that people type as words: fixed vocabularies, and types with a text form.

use std::borrow::Cow;

/// A word that is not in its vocabulary.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("unknown {what} `{word}`; {}", self.advice())]
pub struct UnknownWord {
    what: &'static str,
    word: String,
    valid: Vec<String>,
}

impl UnknownWord {
    /// Reports `word`, with the nearest of `valid`, or all of them when none is near.
    pub fn new<S: AsRef<str>>(what: &'static str, word: &str, valid: &[S]) -> Self {
        let word = word.to_owned();
        let valid = valid.iter().map(|it| it.as_ref().to_owned()).collect();
        Self { what, word, valid }
    }

    fn advice(&self) -> String {
        match nearest(&self.word, &self.valid) {
            Some(near) => format!("did you mean `{near}`?"),
            None if self.valid.is_empty() => "there is none to choose from".to_owned(),
            None => format!("expected one of `{}`", self.valid.join("`, `")),
        }
    }
}

/// The entry of `valid` that `word` is most likely a misspelling of.
pub fn nearest<'a, S: AsRef<str>>(word: &str, valid: &'a [S]) -> Option<&'a str> {
    let word = fold(word);
    valid
        .iter()
        .map(|name| (strsim::jaro_winkler(&word, &fold(name.as_ref())), name))
        .filter(|(likeness, _)| *likeness > 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name.as_ref())
}

/// Removes the differences that never matter in a keyword: case, padding, and `_` for `-`.
pub fn fold(word: &str) -> Cow<'_, str> {
    let word = word.trim();
    if word.bytes().any(|b| b.is_ascii_uppercase() || b == b'_') {
        word.to_ascii_lowercase().replace('_', "-").into()
    } else {
        word.into()
    }
}

/// Reads a string, or an integer as its digits, through the type's `FromStr`.
pub fn deserialize_text<'de, T, D>(from: D, what: &'static str) -> Result<T, D::Error>
where
    T: std::str::FromStr<Err: std::fmt::Display>,
    D: serde::Deserializer<'de>,
{
    struct Text<T>(&'static str, std::marker::PhantomData<T>);

    impl<T: std::str::FromStr<Err: std::fmt::Display>> serde::de::Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str(self.0)
        }
        fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
        fn visit_i64<E: serde::de::Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
        fn visit_u64<E: serde::de::Error>(self, number: u64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }

    from.deserialize_any(Text(what, std::marker::PhantomData))
}

/// Writes a value's text, as an integer where that is all it is.
pub fn serialize_text<S: serde::Serializer>(text: &str, to: S) -> Result<S::Ok, S::Error> {
    match text.parse::<i64>() {
        Ok(number) if number.to_string() == text => to.serialize_i64(number),
        _ => to.serialize_str(text),
    }
}

/// Gives a type with `Display` and `FromStr` the same form in serde and in the JSON Schema.
#[macro_export]
macro_rules! text_form {
    ($type:ident, $what:expr, $schema:tt) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                $crate::text::serialize_text(&self.to_string(), to)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                $crate::text::deserialize_text(from, $what)
            }
        }

        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }
            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

/// Declares an enum whose variants are written as fixed words, in any letter case.
#[macro_export]
macro_rules! keywords {
    (
        $(#[$meta:meta])*
        $vis:vis enum $type:ident: $what:literal {
            $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $vis enum $type {
            $($(#[$variant_meta])* #[doc = ""] #[doc = concat!("Written `", $word, "`.")] $variant,)*
        }

        impl $type {
            /// Every value, in order.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
            /// The word for each of [`Self::ALL`].
            pub const WORDS: &[&str] = &[$($word),*];

            /// How the value is written.
            pub const fn word(self) -> &'static str {
                Self::WORDS[self as usize]
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.word())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::text::UnknownWord;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let folded = $crate::text::fold(text);
                let found = Self::ALL.iter().find(|v| $crate::text::fold(v.word()) == folded);
                found.copied().ok_or_else(|| Self::Err::new($what, text, Self::WORDS))
            }
        }

        $crate::text_form!($type, concat!("the name of a ", $what), {
            "type": "string",
            "enum": [$($word),*]
        });
    };
}

/// A byte count for people: exact where it is a whole number of a unit, else to one decimal.
pub fn bytes(count: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = count.checked_ilog2().unwrap_or(0) / 10;
    let (unit, name) = (1_u64 << (power * 10), UNITS[power as usize]);
    if count.is_multiple_of(unit) {
        format!("{} {name}", count / unit)
    } else {
        format!("{:.1} {name}", count as f64 / unit as f64)
    }
}
