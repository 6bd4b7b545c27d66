//! Folds a long run of C statements back into loops.
//!
//! The model goes through every round of a `repeat` and every object of a group. Statements that
//! differ only in numbers which change by the same amount each time become one loop.

use std::collections::HashSet;
use std::rc::Rc;

use super::bodies::BODY_START;
use super::code::number;

/// Stands on both sides of a number that a loop may vary, and later in its place.
const MARK: char = '\u{1}';
/// A loop needs this many rounds to be shorter than what it replaces.
const LEAST_ROUNDS: usize = 3;
/// The most statements in the body of a loop.
const LONGEST_BODY: usize = 1024;
/// How many comparisons a search for loops may take.
const EFFORT: usize = 1 << 26;

/// A number that a loop may vary. It must stand where a sum could.
pub fn term(value: i64) -> String {
    format!("{MARK}{value}{MARK}")
}

/// One statement, which may be a block of many lines.
#[derive(Clone)]
pub struct Statement {
    /// Its text, with a mark for each of `terms`. Equal shapes are the same allocation.
    shape: Rc<str>,
    terms: Vec<i64>,
    /// How deeply loops are nested in it.
    depth: usize,
}

impl Statement {
    pub fn text(&self) -> String {
        let mut pieces = self.shape.split(MARK);
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for (&value, after) in self.terms.iter().zip(pieces) {
            match (value, after.strip_prefix(" + "), text.strip_suffix(" + ")) {
                (0, Some(rest), _) => text += rest,
                (0, _, Some(before)) => text = format!("{before}{after}"),
                (..0, _, Some(before)) => {
                    text = format!("{before} - {}{after}", number(value.unsigned_abs()))
                }
                _ => text += &(number(value as u64) + after),
            }
        }
        text
    }
}

/// Makes statements, and keeps one copy of each shape.
#[derive(Default)]
pub struct Folder(HashSet<Rc<str>>);

impl Folder {
    fn shape(&mut self, text: &str) -> Rc<str> {
        if !self.0.contains(text) {
            self.0.insert(text.into());
        }
        self.0.get(text).cloned().unwrap_or_default()
    }

    /// The statement with this text, which may hold [`term`]s.
    pub fn statement(&mut self, text: &str) -> Statement {
        let pieces = text.split(MARK);
        let shape = Vec::from_iter(pieces.clone().step_by(2)).join(&MARK.to_string());
        let terms = pieces.skip(1).step_by(2).flat_map(str::parse).collect();
        Statement {
            shape: self.shape(&shape),
            terms,
            depth: 0,
        }
    }

    /// Statements as one, between two pieces of text.
    pub fn join(&mut self, before: &str, body: &[Statement], after: &str) -> Statement {
        let lines = Vec::from_iter(body.iter().map(|statement| &*statement.shape)).join("\n");
        Statement {
            shape: self.shape(&format!("{before}{lines}{after}")),
            terms: body.iter().flat_map(|it| &it.terms).copied().collect(),
            depth: body.iter().map(|it| it.depth).max().unwrap_or(0),
        }
    }

    /// The first of several rounds as a block under `head`, with each term following `counter`.
    fn roll(
        &mut self,
        head: &str,
        counter: &str,
        rounds: &[Statement],
        period: usize,
    ) -> Statement {
        let mut block = self.join(&format!("{head} {{\n"), &rounds[..period], "\n}");
        let next = rounds[period..].iter().flat_map(|it| &it.terms);
        let mut strides = block
            .terms
            .iter()
            .zip(next)
            .map(|(first, next)| next - first);
        let pieces = block.shape.split_inclusive(MARK).map(|piece| {
            let stride = strides.next().unwrap_or(0);
            let sign = if stride < 0 { '-' } else { '+' };
            match stride.unsigned_abs() {
                0 => piece.to_owned(),
                1 => format!("{piece} {sign} {counter}"),
                stride => format!("{piece} {sign} {} * {counter}", number(stride)),
            }
        });
        block.shape = self.shape(&pieces.collect::<String>());
        block
    }

    /// Folds statements into loops, from the shortest bodies to the longest.
    pub fn fold(&mut self, mut list: Vec<Statement>) -> Vec<Statement> {
        let mut longest = 1;
        while !list.is_empty() && longest <= LONGEST_BODY && list.len() * longest <= EFFORT {
            let before = list.len();
            list = self.fold_once(&list, longest);
            // A much shorter list may have loops of loops.
            longest *= if list.len() * 8 <= before * 7 { 1 } else { 4 };
        }
        list
    }

    fn fold_once(&mut self, mut rest: &[Statement], longest: usize) -> Vec<Statement> {
        let mut folded = Vec::new();
        while let Some(first) = rest.first() {
            let periods = 1..=longest.min(rest.len() / LEAST_ROUNDS);
            // Calls in a random order all have one shape, so only a third round tells them from a loop.
            let periods = periods.filter(|&period| follows(rest, period, 2 * period));
            let mut loops = periods.map(|period| (period, rounds(rest, period)));
            let found = loops.find(|&(_, rounds)| rounds >= LEAST_ROUNDS);
            folded.push(found.map_or_else(
                || first.clone(),
                |(period, rounds)| self.make_loop(rest, period, rounds),
            ));
            rest = &rest[found.map_or(1, |(period, rounds)| period * rounds)..];
        }
        folded
    }

    fn make_loop(&mut self, list: &[Statement], period: usize, rounds: usize) -> Statement {
        let body = &list[..period];
        let depth = body.iter().map(|it| it.depth).max().unwrap_or(0);
        // The counter of a loop around threads or processes is global, so that they can see it.
        let (declared, counter) = match body.iter().any(|it| it.shape.contains(BODY_START)) {
            true => ("", format!("lap{depth}")),
            false => (
                "size_t ",
                "ijklmn"
                    .get(depth..=depth)
                    .map_or(format!("i{depth}"), Into::into),
            ),
        };
        let head = format!("for ({declared}{counter} = 0; {counter} < {rounds}; {counter}++)");
        Statement {
            depth: depth + 1,
            ..self.roll(&head, &counter, list, period)
        }
    }

    /// One body for all threads or processes, given that of each. It picks its part by the variable `who`.
    pub fn merge(&mut self, bodies: &[Statement], who: &str) -> Vec<Statement> {
        let (mut merged, mut first) = (Vec::new(), 0);
        while first < bodies.len() {
            let end = first + rounds(&bodies[first..], 1);
            let (head, counter) = match first {
                0 => (format!("if ({who} < {end})"), who.to_owned()),
                _ => (
                    format!("if ({first} <= {who} && {who} < {end})"),
                    format!("({who} - {first})"),
                ),
            };
            merged.push(self.roll(&head, &counter, &bodies[first..end], 1));
            first = end;
        }
        merged
    }
}

/// Whether the statement `at` repeats the one `period` before it, with each term changing steadily.
fn follows(list: &[Statement], period: usize, at: usize) -> bool {
    let (now, before) = (&list[at], &list[at - period]);
    let is_steady = |earlier: &Statement| {
        let mut all = now.terms.iter().zip(&before.terms).zip(&earlier.terms);
        all.all(|((now, before), earlier)| now - before == before - earlier)
    };
    Rc::ptr_eq(&now.shape, &before.shape)
        && at
            .checked_sub(2 * period)
            .is_none_or(|at| is_steady(&list[at]))
}

/// How many times the first `period` statements come in a row.
fn rounds(list: &[Statement], period: usize) -> usize {
    let repeats = (period..list.len()).take_while(|&at| follows(list, period, at));
    1 + repeats.count() / period
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded(calls: impl IntoIterator<Item = (&'static str, i64)>) -> String {
        let mut folder = Folder::default();
        let call = |(name, at)| folder.statement(&format!("{name}(a[{}]);", term(at)));
        let list = calls.into_iter().map(call).collect();
        String::from_iter(folder.fold(list).iter().map(Statement::text)).replace('\n', " ")
    }

    #[test]
    fn loops_nest_and_may_count_down() {
        let round = |n: i64| {
            let made = (0..4).map(move |i| ("make", 4 * n + i));
            made.chain((0..4).map(move |i| ("end", 4 * n + 3 - i)))
        };
        assert_eq!(
            folded((0..100).flat_map(round)),
            "for (size_t j = 0; j < 100; j++) { \
             for (size_t i = 0; i < 4; i++) { make(a[4 * j + i]); } \
             for (size_t i = 0; i < 4; i++) { end(a[3 + 4 * j - i]); } }"
        );
    }

    #[test]
    fn a_loop_ends_where_its_step_changes() {
        assert_eq!(
            folded([0, 2, 4, 5, 9].map(|at| ("f", at))),
            "for (size_t i = 0; i < 3; i++) { f(a[2 * i]); }f(a[5]);f(a[9]);"
        );
    }
}
