//! Timings and their comparison, for people.

use hsa_stress_scenario::text::bytes;
use hsa_stress_supervisor::Summary;
use maud::{Markup, html};

use super::compare::ratio;
use super::{Benchmark, TimingComparison, TimingRow, Timings};
use crate::ReportError;
use crate::compare::ComparisonReport;
use crate::terminal::{self, BOLD};
use crate::words::{count, nanos, printable};

const EMULATED: &str =
    "Times on an emulated device measure ROCr's own code and our model of the driver, not a GPU.";
const BENCHMARK_HEADINGS: [&str; 5] = ["call", "pool", "size", "live", "threads"];
/// How many of the first columns are words, and not numbers.
const WORD_COLUMNS: usize = 2;

/// Lines of fields, of which the first is the headings.
struct TimingTable(Vec<Vec<String>>);

impl TimingTable {
    fn new<'c, const N: usize>(
        headings: [&str; N],
        rows: impl Iterator<Item = (&'c Benchmark, [String; N])>,
    ) -> Self {
        let headings = BENCHMARK_HEADINGS.into_iter().chain(headings);
        let mut lines = vec![headings.map(str::to_owned).collect()];
        for (benchmark, figures) in rows {
            let mut fields = vec![benchmark.call.to_string(), printable(&benchmark.pool)];
            fields.push(bytes(benchmark.size_bytes));
            fields.extend([benchmark.live, benchmark.threads].map(|number| number.to_string()));
            fields.extend(figures);
            lines.push(fields);
        }
        Self(lines)
    }

    fn text(&self) -> String {
        let widths = (0..self.0[0].len())
            .map(|column| self.0.iter().map(move |line| line[column].chars().count()));
        let widths: Vec<usize> = widths.filter_map(Iterator::max).collect();
        let padded = |(column, (field, &width))| match column {
            ..WORD_COLUMNS => format!("{field:<width$}"),
            _ => format!("{field:>width$}"),
        };
        let lines = self.0.iter().map(|line| {
            let fields = line.iter().zip(&widths).enumerate().map(padded);
            fields.collect::<Vec<_>>().join("  ") + "\n"
        });
        lines.collect()
    }
}

impl Timings {
    /// Prints them to standard output.
    pub fn print(&self, summary: &Summary) -> Result<(), ReportError> {
        let rows = self.rows.iter().map(|row| {
            let all = row.overall();
            let [median, p99, worst] = [all.median_ns, all.p99_ns, all.worst_ns].map(nanos);
            let calls = all.samples.to_string();
            (&row.benchmark, [median, p99, worst, calls])
        });
        let mut text = TimingTable::new(["median", "p99", "worst", "calls"], rows).text() + "\n";
        for (what, why) in &self.unmeasured {
            text += &format!("Not measured in full: {what}: {}\n", printable(why));
        }
        let (rows, stack) = (count(self.rows.len(), "row"), self.stack.to_string());
        text += &format!("{rows}, with {}\n", printable(&stack));
        if self.stack.emulated {
            text += &format!("{EMULATED}\n");
        }
        text.extend(summary.problems.iter().map(|it| terminal::problem_line(it)));
        terminal::print(&text)
    }
}

impl TimingComparison<'_> {
    /// It is incomplete if no row is on both sides, or if B failed to measure what A did.
    pub fn report(&self) -> ComparisonReport {
        let (slower, faster) = (self.slower.len(), self.faster.len());
        let (same, uncompared) = (self.same, self.uncompared);
        ComparisonReport {
            regressions: (slower, "slowdown"),
            is_complete: slower + faster + same > 0 && !self.missing_from_b,
            totals: format!(
                "{slower} slower, {faster} faster, {same} within the noise, {uncompared} not compared"
            ),
            problems: Vec::new(),
            title_suffix: String::new(),
            text: self.text(),
            html: self.html(),
        }
    }

    fn text(&self) -> String {
        let mut text = self.notes().join("\n") + "\n";
        for (heading, table) in self.tables() {
            text += &format!("\n{BOLD}{heading}{BOLD:#}\n{}", table.text());
        }
        text
    }

    fn html(&self) -> Markup {
        html! {
            div.box { @for note in self.notes() { p { (note) } } }
            @for (heading, TimingTable(lines)) in self.tables() {
                h2 { (heading) }
                div.box { table {
                    tr { @for field in &lines[0] { th { (field) } } }
                    @for line in &lines[1..] { tr { @for field in line { td { (field) } } } }
                } }
            }
        }
    }

    fn notes(&self) -> Vec<String> {
        let sides = ["A", "B"].into_iter().zip(&self.sides);
        let sides =
            sides.map(|(letter, (name, side))| format!("{letter}: {}, from {name}", side.stack));
        let emulated = self.sides.iter().any(|(_, side)| side.stack.emulated);
        let notes = sides.chain(emulated.then(|| EMULATED.to_owned()));
        (notes.chain(self.caveats()).map(|note| printable(&note))).collect()
    }

    fn tables(&self) -> impl Iterator<Item = (&'static str, TimingTable)> {
        let with_spread = |row: &TimingRow| {
            let [low, high] = row.spread_ns().map(nanos);
            format!("{} ({low} to {high})", nanos(row.overall().median_ns))
        };
        let sections = [("Slower", &self.slower), ("Faster", &self.faster)].into_iter();
        let sections = sections.filter(|(_, pairs)| !pairs.is_empty());
        sections.map(move |(heading, pairs)| {
            let rows = pairs.iter().map(|&[a, b]| {
                let change = format!("{:.2}", ratio([a, b]));
                (&a.benchmark, [with_spread(a), with_spread(b), change])
            });
            let headings = ["median in A (rounds)", "median in B (rounds)", "B/A"];
            (heading, TimingTable::new(headings, rows))
        })
    }
}
