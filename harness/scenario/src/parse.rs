//! From TOML to a [`Scenario`].
//!
//! serde reads the keys of each table. The steps are taken apart here first, because serde's
//! tagged enums lose the place of an error and cannot refuse unknown keys beside shared ones.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use crate::matrix::Matrix;
use crate::text::{UnknownWord, fold};
use crate::{FORMAT_VERSION, Location, Op, Problem, Scenario, Step, limits};

type Value<'i> = Spanned<DeValue<'i>>;

/// A file that is valid TOML.
pub(super) struct Document<'i> {
    top: DeTable<'i>,
    matrix: Matrix<'i>,
    line_starts: Vec<usize>,
}

impl<'i> Document<'i> {
    pub fn new(text: &'i str) -> Result<Self, Problem> {
        let top = DeTable::parse(text).map_err(|error| Problem::from_syntax(&error, text))?;
        let mut top = fold_keys(top.into_inner())?;
        if let Some(value) = top.get("version") {
            let version: u32 = read(value.clone(), &[])?;
            if version != FORMAT_VERSION {
                let message = format!(
                    "this is format version {version}, and this hsa-stress reads {FORMAT_VERSION}"
                );
                return Err(Problem::new(value.span(), message));
            }
        }
        let matrix = top
            .remove("matrix")
            .map(|table| Matrix::read(table, text.len()));
        let after_breaks = text.match_indices('\n').map(|(at, _)| at + 1);
        Ok(Self {
            top,
            matrix: matrix.transpose()?.unwrap_or_default(),
            line_starts: std::iter::once(0).chain(after_breaks).collect(),
        })
    }

    pub fn combinations(&self) -> usize {
        self.matrix.len()
    }

    pub fn label(&self, combination: usize) -> String {
        self.matrix.label(combination)
    }

    pub fn scenario(&self, combination: usize) -> Result<Scenario, Problem> {
        let mut top = self.top.clone();
        for (key, value) in top.iter_mut() {
            if !["description", "tags"].contains(&key.get_ref().as_ref()) {
                self.matrix.substitute(combination, value)?;
            }
            if ["expect", "limits"].contains(&key.get_ref().as_ref()) {
                fold_inner_keys(value)?;
            }
        }
        let steps = top.remove("steps");
        let misplaced = top.values().find_map(|table| table.get_ref().get("steps"));
        if let (None, Some(misplaced)) = (&steps, misplaced) {
            let message = "`steps` must come before the first [table] header, or it belongs to it";
            return Err(Problem::new(misplaced.span(), message));
        }
        let mut locations = BTreeMap::new();
        if let Some((key, totals)) = top.get_key_value("expect") {
            locations.insert("expect".to_owned(), self.locate(key.span()));
            self.locate_keys(totals, &mut locations);
        }
        let top = Spanned::new(0..0, DeValue::Table(top));
        let mut scenario: Scenario = read(top, &["steps", "matrix"])?;
        if let Some(totals) = &mut scenario.expect {
            totals.locations = locations;
        }
        scenario.steps = self.steps(steps, 0..0, 0)?;
        Ok(scenario)
    }

    fn steps(
        &self,
        list: Option<Value<'i>>,
        owner: Range<usize>,
        depth: usize,
    ) -> Result<Vec<Step>, Problem> {
        let list = list.ok_or_else(|| Problem::new(owner, "the key `steps` is missing"))?;
        let span = list.span();
        if depth > limits::NESTING {
            let message = format!("steps are nested more than {} deep", limits::NESTING);
            return Err(Problem::new(span, message));
        }
        match list.into_inner() {
            DeValue::Array(steps) if !steps.is_empty() => steps
                .into_iter()
                .map(|step| self.step(step, depth))
                .collect(),
            _ => Err(Problem::new(
                span,
                "`steps` must be a list of one step or more",
            )),
        }
    }

    fn step(&self, step: Value<'i>, depth: usize) -> Result<Step, Problem> {
        let span = step.span();
        let DeValue::Table(keys) = step.into_inner() else {
            return Err(Problem::new(
                span,
                "a step is a table, such as { op = \"settle\" }",
            ));
        };
        let mut keys = fold_keys(keys)?;
        let Some(word) = keys.remove("op") else {
            return Err(Problem::new(span, "the key `op` is missing"));
        };
        let (word_span, typed) = (word.span(), read::<String>(word, &[])?);
        let word = fold(&typed);
        let expect = take(&mut keys, "expect")?;
        let max_latency = take(&mut keys, "max-latency")?;
        let thread = take(&mut keys, "thread")?;
        let has_body = Op::WITH_BODY.contains(&word.as_ref());
        let body = has_body.then(|| keys.remove("steps")).flatten();
        keys.get_mut("size").map(fold_inner_keys).transpose()?;

        let keys = ValueDeserializer::from(Spanned::new(span.clone(), DeValue::Table(keys)));
        let shared = &["expect", "max-latency", "thread", "steps"][..3 + usize::from(has_body)];
        let mut op = Op::read(&word, keys)
            .ok_or_else(|| Problem::new(word_span, UnknownWord::new("op", &typed, Op::WORDS)))?
            .map_err(|error| Problem::from_toml(&error, span.clone(), shared))?;
        if let Some(steps) = op.body_mut() {
            *steps = self.steps(body, span.clone(), depth + 1)?;
        }
        Ok(Step {
            op,
            expect,
            max_latency,
            thread,
            at: self.locate(span),
        })
    }

    fn locate(&self, span: Range<usize>) -> Location {
        let line = self
            .line_starts
            .partition_point(|&start| start <= span.start);
        Location {
            line: line as u32,
            span,
        }
    }

    fn locate_keys(&self, table: &Value<'i>, found: &mut BTreeMap<String, Location>) {
        for (key, value) in table.get_ref().as_table().into_iter().flatten() {
            found.insert(key.get_ref().to_string(), self.locate(key.span()));
            self.locate_keys(value, found);
        }
    }
}

fn read<'i, T: Deserialize<'i>>(value: Value<'i>, also_valid: &[&str]) -> Result<T, Problem> {
    let span = value.span();
    T::deserialize(ValueDeserializer::from(value))
        .map_err(|error| Problem::from_toml(&error, span, also_valid))
}

/// Reads a key that any step may have, and removes it.
fn take<'i, T: Deserialize<'i>>(keys: &mut DeTable<'i>, key: &str) -> Result<Option<T>, Problem> {
    keys.remove(key).map(|value| read(value, &[])).transpose()
}

/// Puts a table's keys in lower case, with `-` for `_`.
fn fold_keys(table: DeTable<'_>) -> Result<DeTable<'_>, Problem> {
    if table
        .keys()
        .all(|key| fold(key.get_ref()) == *key.get_ref())
    {
        return Ok(table);
    }
    let mut folded = DeTable::new();
    for (key, value) in table {
        let name = fold(key.get_ref()).into_owned();
        if folded
            .insert(Spanned::new(key.span(), name.clone().into()), value)
            .is_some()
        {
            return Err(Problem::new(
                key.span(),
                format!("the key `{name}` is given twice"),
            ));
        }
    }
    Ok(folded)
}

/// Does the same to a value, if it is a table.
fn fold_inner_keys(value: &mut Value<'_>) -> Result<(), Problem> {
    if let DeValue::Table(table) = value.get_mut() {
        *table = fold_keys(std::mem::take(table))?;
    }
    Ok(())
}

/// Reads a whole file with the same leniency about keys as a scenario.
pub fn read_table<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, Problem> {
    let top = DeTable::parse(text).map_err(|error| Problem::from_syntax(&error, text))?;
    let mut top = fold_keys(top.into_inner())?;
    for (_, value) in top.iter_mut() {
        if let DeValue::Array(tables) = value.get_mut() {
            tables.iter_mut().try_for_each(fold_inner_keys)?;
        }
    }
    read(Spanned::new(0..0, DeValue::Table(top)), &[])
}
