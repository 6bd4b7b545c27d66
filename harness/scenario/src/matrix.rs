//! `[matrix]`: lists or tables of values, one trial for each combination. A step takes one as `"$name"`.

use toml::Spanned;
use toml::de::DeValue;

use crate::text::{UnknownWord, fold};
use crate::{Problem, limits};

type Value<'i> = Spanned<DeValue<'i>>;

/// A file's matrix. Without one there is a single, empty combination.
#[derive(Default)]
pub(super) struct Matrix<'i> {
    axes: Vec<(String, Vec<Choice<'i>>)>,
}

/// One value of an axis.
struct Choice<'i> {
    /// What a trial's name calls it.
    label: String,
    value: Value<'i>,
}

impl<'i> Choice<'i> {
    /// A value of a list goes by itself or, if it is too long for that, by its number.
    fn listed((index, value): (usize, Value<'i>)) -> Self {
        let label = match value.get_ref() {
            DeValue::String(text) => text.to_string(),
            DeValue::Integer(number) => number.to_string(),
            DeValue::Boolean(truth) => truth.to_string(),
            _ => format!("#{}", index + 1),
        };
        Self::new(&label, value)
    }

    fn new(label: &str, value: Value<'i>) -> Self {
        let label = label.replace(char::is_whitespace, "");
        Self { label, value }
    }
}

impl<'i> Matrix<'i> {
    /// Reads the `[matrix]` table of a file of `file_bytes`.
    pub fn read(table: Value<'i>, file_bytes: usize) -> Result<Self, Problem> {
        let span = table.span();
        let DeValue::Table(table) = table.into_inner() else {
            return Err(Problem::new(span, "`matrix` must be a table of lists"));
        };
        let mut axes = Vec::new();
        for (key, values) in table {
            let span = values.span();
            let choices = match values.into_inner() {
                DeValue::Array(list) => list.into_iter().enumerate().map(Choice::listed).collect(),
                DeValue::Table(named) => (named.into_iter())
                    .map(|(name, value)| Choice::new(name.get_ref(), value))
                    .collect(),
                _ => Vec::new(),
            };
            if choices.is_empty() {
                let message = "expected a list of one value or more, or a table that names them";
                return Err(Problem::new(span, message));
            }
            axes.push((key.into_inner().into_owned(), choices));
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

    /// Each axis with its value in a combination. The last axis changes fastest.
    fn choices(&self, combination: usize) -> impl Iterator<Item = (&str, &Choice<'i>)> {
        let mut stride = self.len();
        self.axes.iter().map(move |(name, values)| {
            stride /= values.len();
            let index = combination / stride % values.len();
            (name.as_str(), &values[index])
        })
    }

    /// What tells a combination's trial from the others: `[size=4KiB,order=reverse]`.
    pub fn label(&self, combination: usize) -> String {
        let parts: Vec<String> = self
            .choices(combination)
            .map(|(name, choice)| format!("{name}={}", choice.label))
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
                let Some((_, chosen)) = chosen else {
                    let names: Vec<&String> = self.axes.iter().map(|(name, _)| name).collect();
                    return Err(Problem::new(
                        span,
                        UnknownWord::new("matrix key", wanted, &names),
                    ));
                };
                *value = chosen.value.clone();
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
