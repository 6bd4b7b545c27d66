//! A step's `expect`: the statuses that its calls may return.

use std::fmt;
use std::ops::Deref;
use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, IntoDeserializer};
use serde::{Deserialize, Serialize};

use crate::text::fold;
use crate::{OneOrMore, Status};

const ANY: &str = "any";

/// The statuses that a step's calls may return.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Expect {
    /// Success, or any error that the headers name.
    Any,
    /// These.
    OneOf(OneOrMore<Status>),
}

impl From<Status> for Expect {
    fn from(only: Status) -> Self {
        Self::OneOf(only.into())
    }
}

impl From<Vec<Status>> for Expect {
    fn from(all: Vec<Status>) -> Self {
        Self::OneOf(OneOrMore(all))
    }
}

impl Deref for Expect {
    type Target = [Status];

    fn deref(&self) -> &[Status] {
        static NAMED: LazyLock<Vec<Status>> =
            LazyLock::new(|| Status::NAMED.iter().map(|row| row.0).collect());
        match self {
            Self::Any => &NAMED,
            Self::OneOf(list) => list,
        }
    }
}

impl Serialize for Expect {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Any => to.serialize_str(ANY),
            Self::OneOf(list) => list.serialize(to),
        }
    }
}

impl<'de> Deserialize<'de> for Expect {
    fn deserialize<D: de::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Shape;

        impl<'de> de::Visitor<'de> for Shape {
            type Value = Expect;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "a status, a list of statuses, or \"{ANY}\"")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Expect, E> {
                match fold(text).as_ref() {
                    ANY => Ok(Expect::Any),
                    _ => Status::deserialize(text.into_deserializer()).map(Expect::from),
                }
            }
            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Expect, E> {
                self.visit_str(&number.to_string())
            }
            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Expect, A::Error> {
                let items = Vec::<Expect>::deserialize(SeqAccessDeserializer::new(list))?;
                Ok(match items.contains(&Expect::Any) {
                    true => Expect::Any,
                    false => Vec::from_iter(items.iter().flat_map(|it| it.iter().copied())).into(),
                })
            }
        }

        from.deserialize_any(Shape)
    }
}

impl JsonSchema for Expect {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Expect".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let statuses = generator.subschema_for::<OneOrMore<Status>>();
        schemars::json_schema!({ "anyOf": [{ "const": ANY }, statuses] })
    }
}
