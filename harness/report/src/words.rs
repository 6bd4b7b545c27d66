//! Wording that every report shares, so that they all say the same thing the same way.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use hsa_stress_model::signature::Resource;
use hsa_stress_protocol::results::{Ceiling, Excuse, Finding, Verdict};
use hsa_stress_scenario::Check;
use hsa_stress_scenario::text::bytes;
use hsa_stress_supervisor::Conclusion;

use crate::bug::cause;

/// How many items [`some_of`] names.
const NAMED: usize = 4;

/// `1 shard`, `2 shards`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few of `total` items, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl Display>, total: usize) -> String {
    let named = items.into_iter().take(NAMED).map(|item| item.to_string());
    let named = named.collect::<Vec<_>>().join(", ");
    match total.saturating_sub(NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// A time to three figures or so: `850 ns`, `12.3 ms`, `2m 5s`.
pub fn duration(time: Duration) -> String {
    let nanos = time.as_nanos() as f64;
    let (value, unit) = match time.as_nanos() {
        ..1_000 => return format!("{nanos} ns"),
        1_000..1_000_000 => (nanos / 1e3, "µs"),
        1_000_000..1_000_000_000 => (nanos / 1e6, "ms"),
        1_000_000_000..60_000_000_000 => (nanos / 1e9, "s"),
        _ => return humantime::format_duration(Duration::from_secs(time.as_secs())).to_string(),
    };
    let digits = format!("{value:.0$}", usize::from(value < 100.0));
    format!("{} {unit}", digits.trim_end_matches(".0"))
}

/// [`duration`], of a stored time in nanoseconds.
pub(crate) fn nanos(time_ns: u64) -> String {
    duration(Duration::from_nanos(time_ns))
}

/// [`duration`], of a stored time in microseconds.
pub(crate) fn micros(time_us: u64) -> String {
    duration(Duration::from_micros(time_us))
}

/// Text on one line, with its control characters spelt out so that no terminal acts on them.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\t' => shown.push(' '),
            '\u{fffe}' | '\u{ffff}' => shown.extend(c.escape_default()),
            _ if c.is_control() => shown.extend(c.escape_default()),
            _ => shown.push(c),
        }
    }
    shown
}

/// Text with a single space for each run of white space.
pub(crate) fn one_line(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// [`printable`], for text that has lines.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(|line| printable(line) + "\n").collect()
}

/// A line for each reason that checks could not be made.
pub fn unchecked(reasons: &BTreeMap<Check, String>) -> Vec<String> {
    let mut checks = BTreeMap::<_, Vec<_>>::new();
    for (check, why) in reasons {
        checks.entry(why).or_default().push(check.word());
    }
    let describe = |(why, checks): (_, Vec<_>)| format!("{}: {why}", checks.join(", "));
    checks.into_iter().map(describe).collect()
}

/// A verdict as words.
pub(crate) fn verdict(verdict: Verdict) -> String {
    verdict.word().replace('-', " ")
}

/// What a run adds up to, as a headline.
pub(super) fn headline(conclusion: Conclusion) -> &'static str {
    match conclusion {
        Conclusion::Clean => "Nothing new found",
        Conclusion::CouldNotTest => "Could not test in full",
        Conclusion::BadInput => "A scenario is invalid",
        Conclusion::Findings => "New findings",
        Conclusion::Unhealthy => "The device became unhealthy",
    }
}

/// A finding's file and line.
pub(crate) fn location(finding: &Finding) -> String {
    match finding.line {
        0 => finding.file.clone(),
        line => format!("{}:{line}", finding.file),
    }
}

/// The short form of [`excuse`].
pub(crate) fn excuse_name(excuse: &Excuse) -> &str {
    match excuse {
        Excuse::Baseline => "in the baseline",
        Excuse::Known { id, .. } => id,
    }
}

/// Why a finding does not fail the run.
pub(crate) fn excuse(excuse: &Excuse) -> String {
    match excuse {
        Excuse::Baseline => "the baseline has it too".to_owned(),
        Excuse::Known { id, reason, link } => {
            let link = link.as_ref().map(|link| format!(" ({link})"));
            format!("{id}: {}{}", one_line(reason), link.unwrap_or_default())
        }
    }
}

/// What there is to say of a finding below its source line, each part with its label. The further
/// lines of a part have an empty one.
pub(crate) fn details(finding: &Finding) -> Vec<(&'static str, String)> {
    let mut when = Vec::new();
    if finding.iteration > 0 {
        when.push(format!("iteration {}", finding.iteration));
    }
    when.extend(finding.process.map(|process| process.to_string()));
    when.extend(finding.thread.map(|thread| format!("thread {thread}")));
    if finding.occurrences > 1 {
        when.push(format!("{} times in all", finding.occurrences));
    }
    let known = finding.excuse.as_ref().map(excuse);
    let mut details = vec![
        ("call", finding.call.clone()),
        ("expected", finding.expected.clone()),
        ("actual", finding.actual.clone()),
        ("when", when.join(", ")),
    ];
    let labels = std::iter::once("cause").chain(std::iter::repeat(""));
    details.extend(labels.zip(finding.cause.iter().flat_map(cause::lines)));
    details.extend([
        ("known", known.unwrap_or_default()),
        ("replay", finding.replay.clone()),
    ]);
    details.retain(|(_, text)| !text.is_empty());
    details
}

/// How far an `until = "refused"` got.
pub(crate) fn ceiling(ceiling: &Ceiling) -> String {
    let size = bytes(ceiling.bytes);
    let objects = count(ceiling.objects as usize, "object");
    format!(
        "line {} got {size} in {objects}; then the {} refused: {}",
        ceiling.line, ceiling.refused_by, ceiling.reason
    )
}

/// A finding in one sentence.
pub(crate) fn mismatch(finding: &Finding) -> String {
    let mut mismatch = format!("expected {}; got {}", finding.expected, finding.actual);
    mismatch.extend(finding.process.map(|process| format!(", in {process}")));
    match finding.call.as_str() {
        "" => mismatch,
        call => format!("{call}: {mismatch}"),
    }
}

/// A line of a scenario, cut short if it is long. A generated scenario may be all on one.
pub(crate) fn source_line(line: &str) -> String {
    const MAX_CHARS: usize = 240;
    let line = line.trim();
    match line.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => printable(&line[..end]) + "...",
        None => printable(line),
    }
}

/// An amount of a resource that may be negative, without the resource's name.
pub(crate) fn amount(resource: Resource, value: i64) -> String {
    match value {
        0 => "0".to_owned(),
        _ if !resource.is_bytes() => value.to_string(),
        ..0 => format!("-{}", bytes(value.unsigned_abs())),
        _ => bytes(value.unsigned_abs()),
    }
}
