//! C text: indented lines, names, comments, and the helpers that a program turns out to need.

use std::collections::{BTreeSet, HashMap, HashSet};

use hsa_stress_scenario::Status;

const HELPERS: &str = concat!(
    include_str!("helpers.c"),
    "\n",
    include_str!("attributes.c"),
    "\n",
    include_str!("processes.c")
);

/// Lines of C, with the indentation that their braces call for.
pub fn indented(code: &str) -> String {
    let mut depth = 0;
    let lines = code.lines().map(|line| {
        depth -= usize::from(line.starts_with('}'));
        let indent = "    ".repeat(if line.is_empty() { 0 } else { depth });
        depth += usize::from(line.ends_with('{'));
        format!("{indent}{line}\n")
    });
    lines.collect()
}

pub fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
}

/// The `#include` lines and the helpers that `program` needs. Where a helper prepares with a function
/// of `must_work`, its failure is the bug. Also returns how many such calls there are.
/// `macros` go before the helpers.
pub fn prelude(program: &str, macros: &str, must_work: &[&str]) -> (String, usize) {
    let mut checks = 0;
    let mut wanted: HashSet<String> = words(program)
        .chain(words(macros))
        .map(str::to_owned)
        .collect();
    let poisons = wanted.contains("poison_heap");
    let mut includes =
        BTreeSet::from(["#include <stdio.h>", "#include <unistd.h>"].map(str::to_owned));
    let mut helpers = Vec::new();
    let sections: Vec<_> = HELPERS.split("\n//# ").skip(1).collect();
    for (names, body) in sections
        .iter()
        .rev()
        .filter_map(|section| section.split_once('\n'))
    {
        if words(names).any(|name| wanted.contains(name)) {
            let mut body = body.to_owned();
            if poisons {
                body = body.replace("= (call);", "= (poison_stack(), call);");
            }
            for function in must_work {
                let prepares = format!("SETUP({function}(");
                checks += body.matches(&prepares).count();
                body = body.replace(&prepares, &format!("MUST_WORK({function}("));
            }
            let (needed, own): (Vec<_>, Vec<_>) =
                body.lines().partition(|line| line.starts_with("#include"));
            let statements = own
                .iter()
                .filter(|line| !line.starts_with("/*") && !line.starts_with(" *"));
            wanted.extend(statements.flat_map(|line| words(line)).map(str::to_owned));
            includes.extend(needed.into_iter().map(str::to_owned));
            helpers.extend(Some(own.join("\n")).filter(|own| !own.is_empty()));
        }
    }
    helpers.reverse();
    let text = format!(
        "#include <hsa/hsa.h>\n#include <hsa/hsa_ext_amd.h>\n{}\n\n{macros}{}\n",
        Vec::from_iter(includes).join("\n"),
        helpers.join("\n\n")
    );
    (text, checks)
}

/// Any text as a string literal.
pub fn string(text: &str) -> String {
    let escaped = text.bytes().map(|byte| match byte {
        b'-' | b'+' | b':' | b'.' | b'_' | b' ' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    });
    format!("\"{}\"", String::from_iter(escaped))
}

/// Makes any text safe to stand in a block comment, on one line.
pub fn commented(text: &str) -> String {
    let is_plain = |c: char| (' '..='~').contains(&c) || c.is_alphanumeric();
    let printable = text.replace(|c| !is_plain(c), "_");
    let pairs = [("*/", "* /"), ("/*", "/ *"), ("??/", "?? /")];
    pairs
        .iter()
        .fold(printable, |text, (bad, good)| text.replace(bad, good))
}

/// Hands out identifiers. Each ends in `_` and a number, which nothing in C or its headers does.
#[derive(Debug, Default)]
pub struct Identifiers(HashMap<String, u32>);

impl Identifiers {
    /// A new identifier that resembles `name`.
    pub fn like(&mut self, name: &str) -> String {
        let letters = name
            .replace(|c: char| !c.is_ascii_alphabetic(), " ")
            .to_lowercase();
        let stem = letters.split_whitespace().next().unwrap_or("object");
        let uses = self.0.entry(stem.to_owned()).or_default();
        *uses += 1;
        format!("{stem}_{uses}")
    }
}

/// A byte count.
pub fn number(bytes: u64) -> String {
    match [30, 20, 10]
        .into_iter()
        .find(|&bits| bytes >= 64 << 10 && bytes.trailing_zeros() >= bits)
    {
        Some(bits) => format!("({}UL << {bits})", bytes >> bits),
        None if bytes > i32::MAX as u64 => format!("{bytes}UL"),
        None => bytes.to_string(),
    }
}

/// A status as the headers name it.
pub fn status(status: Status) -> String {
    (status.c_name()).map_or_else(|| status.0.to_string(), str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_helper_brings_what_it_uses_and_nothing_else() {
        let (prelude, _) = prelude("x = map_pages(4096);", "", &[]);
        let place = |text| prelude.find(text);
        assert!(place("<sys/mman.h>") < place("#define SETUP"));
        assert!(place("#define SETUP") < place("void *map_pages("));
        assert!(place("<sys/mman.h>").is_some() && place("CHECK").is_none());
    }

    #[test]
    fn text_cannot_leave_a_string() {
        assert_eq!(string("mmap:2+\"\\\n"), r#""mmap:2+\042\134\012""#);
    }

    #[test]
    fn text_cannot_leave_a_comment() {
        assert_eq!(commented("a */ b /*/ c\n#d ??/"), "a * / b / * / c_#d ?? /");
    }

    #[test]
    fn any_name_gives_an_identifier_of_its_own() {
        let mut identifiers = Identifiers::default();
        let made = ["int", "int", "9.Größe", "-"].map(|name| identifiers.like(name));
        assert_eq!(made, ["int_1", "int_2", "gr_1", "object_1"]);
    }
}
