//! Moves what threads and processes do out of `main`, into functions of its own.

use std::collections::BTreeSet;

use super::code::words;

/// These stand around a body, until that moves into a function.
pub const BODY_START: char = '\u{2}';
const BODY_END: char = '\u{3}';

/// Who runs a body.
#[derive(Clone, Copy)]
pub enum Body {
    Threads,
    Processes,
}

impl Body {
    fn runner(self) -> &'static str {
        match self {
            Self::Threads => "run_threads(",
            Self::Processes => "run_processes(",
        }
    }

    /// The text before and after a body in the statement that runs it, with these further arguments.
    pub fn around(self, arguments: &str) -> (String, String) {
        (
            format!("{}{BODY_START}", self.runner()),
            format!("{BODY_END}, {arguments});"),
        )
    }
}

/// `main`, after the functions for its bodies. `variables` are the names of the program's results.
pub fn with_functions<'v>(mut main: String, variables: impl Iterator<Item = &'v str>) -> String {
    let is_lap = |word: &&str| word.starts_with("lap") && !word.contains('_');
    let laps = BTreeSet::from_iter(words(&main).filter(is_lap).map(str::to_owned));
    let mut functions = String::from_iter(laps.iter().map(|lap| format!("static size_t {lap};\n")));
    let (mut shared, mut number) = (BTreeSet::new(), 0);
    let variables = BTreeSet::from_iter(variables.map(str::to_owned).chain(laps));
    // The first end is that of a body which holds no other.
    while let Some(end) = main.find(BODY_END)
        && let Some(start) = main[..end].rfind(BODY_START)
    {
        number += 1;
        let (name, body) = (format!("work{number}"), main[start + 1..end].to_owned());
        main.replace_range(start..=end, &name);
        let outside = BTreeSet::from_iter(words(&main).chain(words(&functions)));
        let used = words(&body).filter(|word| variables.contains(*word) && outside.contains(word));
        shared.extend(used.map(str::to_owned));
        functions += &if main[..start].ends_with(Body::Threads.runner()) {
            format!(
                "static void *{name}(void *argument) {{\nsize_t thread = (size_t)argument;\n{body}\nreturn NULL;\n}}\n\n"
            )
        } else {
            format!("static void {name}(void) {{\n{body}\n}}\n\n")
        };
    }
    if words(&main).any(|word| word == "run_processes") {
        let moves = shared
            .iter()
            .map(|name| format!("move(&{name}, sizeof {name});\n"));
        functions += &format!(
            "static void pass_variables(void (*move)(void *, size_t)) {{\n{}}}\n\n",
            String::from_iter(moves)
        );
    }
    functions + &main
}
