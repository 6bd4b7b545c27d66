//! `[matrix]`: lists of values, one trial for each combination. A step takes one as `"$name"`.

use toml::Spanned;
use toml::de::DeValue;

use crate::text::{UnknownWord, fold};
use crate::{Problem, limits};

type Value<'i> = Spanned<DeValue<'i>>;

/// A file's matrix. Without one there is a single, empty combination.
#[derive(Default)]
pub(super) struct Matrix<'i> {
    axes: Vec<(String, Vec<Value<'i>>)>,
}

impl<'i> Matrix<'i> {
    /// Reads the `[matrix]` table of a file of `file_bytes`.
    pub fn read(table: Value<'i>, file_bytes: usize) -> Result<Self, Problem> {
        let span = table.span();
        let DeValue::Table(table) = table.into_inner() else {
            return Err(Problem::new(span, "`matrix` must be a table of lists"));
        };
        let mut axes = Vec::new();
        for (key, list) in table {
            match list.get_ref() {
                DeValue::Array(values) if !values.is_empty() => {
                    axes.push((key.into_inner().into_owned(), values.to_vec()));
                }
                _ => {
                    return Err(Problem::new(
                        list.span(),
                        "expected a list of one value or more",
                    ));
                }
            }
        }
        let matrix = Self { axes };
        let most = limits::TRIALS.min((limits::EXPANDED_BYTES / file_bytes as u64) as usize);
        if matrix.len() > most {
            let message = format!("the matrix makes more than the limit of {most} trials");
            return Err(Problem::new(span, message));
        }
        Ok(matrix)
    }

    /// How many combinations there are.
    pub fn len(&self) -> usize {
        self.axes
            .iter()
            .fold(1, |count, (_, values)| count.saturating_mul(values.len()))
    }

    /// Each axis with its value's index in a combination. The last axis changes fastest.
    fn choices(&self, combination: usize) -> impl Iterator<Item = (&str, usize, &Value<'i>)> {
        let mut stride = self.len();
        self.axes.iter().map(move |(name, values)| {
            stride /= values.len();
            let index = combination / stride % values.len();
            (name.as_str(), index, &values[index])
        })
    }

    /// What tells a combination's trial from the others: `[size=4KiB,order=reverse]`.
    pub fn label(&self, combination: usize) -> String {
        let parts: Vec<String> = self
            .choices(combination)
            .map(|(name, index, value)| match value.get_ref() {
                DeValue::String(text) => {
                    format!("{name}={}", text.replace(char::is_whitespace, ""))
                }
                DeValue::Integer(number) => format!("{name}={number}"),
                DeValue::Boolean(truth) => format!("{name}={truth}"),
                _ => format!("{name}=#{}", index + 1),
            })
            .collect();
        if parts.is_empty() {
            String::new()
        } else {
            format!("[{}]", parts.join(","))
        }
    }

    /// Replaces every `"$name"` in `value` with that axis's value in a combination.
    pub fn substitute(&self, combination: usize, value: &mut Value<'i>) -> Result<(), Problem> {
        let span = value.span();
        match value.get_mut() {
            DeValue::Array(items) => items
                .iter_mut()
                .try_for_each(|item| self.substitute(combination, item)),
            DeValue::Table(table) => table
                .iter_mut()
                .try_for_each(|(_, item)| self.substitute(combination, item)),
            DeValue::String(text) if text.starts_with('$') => {
                let wanted = text[1..].trim_matches(['{', '}']);
                let chosen = self
                    .choices(combination)
                    .find(|(name, ..)| fold(name) == fold(wanted));
                let Some((_, _, chosen)) = chosen else {
                    let names: Vec<&String> = self.axes.iter().map(|(name, _)| name).collect();
                    return Err(Problem::new(
                        span,
                        UnknownWord::new("matrix key", wanted, &names),
                    ));
                };
                *value = chosen.clone();
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
