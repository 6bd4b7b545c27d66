//! The text of a trace's steps.

use std::collections::HashMap;
use std::fmt::Write as _;

use hsa_stress_replay::entry::Ending;
use hsa_stress_replay::processes::{Call, Line};
use hsa_stress_scenario::op::End;

use crate::ordinal;

/// Writes a step a line, with what else is known of its call in a comment.
#[derive(Default)]
pub(super) struct Printer {
    pub text: String,
    names_threads: bool,
    threads: HashMap<u64, u32>,
    /// How many `process` and `parallel` steps are open.
    depth: usize,
}

impl Printer {
    pub fn new(names_threads: bool) -> Self {
        Self {
            names_threads,
            ..Self::default()
        }
    }

    pub fn line(&mut self, line: &Line) {
        match *line {
            Line::Call(ref call) => self.call(call),
            Line::Open {
                process,
                end,
                is_part,
            } => {
                let end = if end == End::Kill {
                    r#"end = "kill", "#
                } else {
                    ""
                };
                let part = if is_part { "imports of " } else { "" };
                let number = process + 1;
                self.write(format_args!(
                    r#"{{ op = "process", {end}steps = [ # {part}process {number}"#
                ));
                self.depth += 1;
            }
            Line::OpenThreads(threads) => {
                self.write(format_args!(
                    r#"{{ op = "parallel", threads = {threads}, steps = ["#
                ));
                self.depth += 1;
            }
            Line::Close => {
                self.depth -= 1;
                self.write(format_args!("] }},"));
            }
        }
    }

    pub fn call(&mut self, call: &Call) {
        let (step, thread) = (&call.step, ordinal(&mut self.threads, call.thread) + 1);
        match (self.names_threads, call.ending == Ending::Never) {
            (true, true) => self.write(format_args!("{step}, # thread {thread}, never returned")),
            (true, false) => self.write(format_args!("{step}, # thread {thread}")),
            (false, true) => self.write(format_args!("{step}, # never returned")),
            (false, false) => self.write(format_args!("{step},")),
        }
    }

    fn write(&mut self, line: std::fmt::Arguments) {
        _ = writeln!(self.text, "{:1$}{line}", "", 2 * (self.depth + 1));
    }
}
