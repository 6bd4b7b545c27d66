//! From a [`Scenario`] back to TOML, laid out as a person would write it: a step a line.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;
use toml::{Table, Value};

use crate::{Scenario, Step};

fn table(value: &impl Serialize) -> Result<Table, fmt::Error> {
    Table::try_from(value).map_err(|_| fmt::Error)
}

fn write_steps(f: &mut Formatter<'_>, steps: &[Step], depth: usize) -> fmt::Result {
    f.write_str("steps = [\n")?;
    for step in steps {
        write!(f, "{:1$}", "", 2 * (depth + 1))?;
        write_step(f, step, depth + 1)?;
        f.write_str(",\n")?;
    }
    write!(f, "{:1$}]", "", 2 * depth)
}

fn write_step(f: &mut Formatter<'_>, step: &Step, depth: usize) -> fmt::Result {
    let keys = Value::Table(table(step)?).to_string();
    match step.op.body() {
        [] => f.write_str(&keys),
        body => {
            write!(f, "{}, ", keys.strip_suffix(" }").ok_or(fmt::Error)?)?;
            write_steps(f, body, depth)?;
            f.write_str(" }")
        }
    }
}

/// The step as an inline table.
impl Display for Step {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_step(f, self, 0)
    }
}

/// The scenario as a file that reads back to the same scenario.
impl Display for Scenario {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut top = table(self)?;
        let totals = top.remove("expect");
        for (key, value) in &top {
            writeln!(f, "{key} = {value}")?;
        }
        if !top.is_empty() {
            writeln!(f)?;
        }
        write_steps(f, &self.steps, 0)?;
        writeln!(f)?;
        if let Some(Value::Table(totals)) = totals {
            f.write_str("\n[expect]\n")?;
            for (key, value) in &totals {
                writeln!(f, "{key} = {value}")?;
            }
        }
        Ok(())
    }
}
