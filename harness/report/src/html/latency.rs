//! Latency by call and size: a chart for each call, with a line for each kind of memory.

use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_model::signature::MemoryKind;
use hsa_stress_protocol::results::Latency;
use hsa_stress_scenario::text::bytes;
use maud::{Markup, html};

use super::chart::{Axis, Chart};
use crate::Run;
use crate::words::nanos;

/// The latencies of runs on one stack.
pub(super) fn section(runs: &[&Run]) -> Markup {
    let outcomes = runs.iter().flat_map(|run| &run.outcomes);
    let combined = combine(outcomes.flat_map(|outcome| &outcome.latencies));
    if combined.is_empty() {
        return html! { p.quiet { "No call was timed." } };
    }
    let sized: Vec<_> = combined.iter().filter(|l| l.size_bytes > 0).collect();
    html! {
        p.quiet {
            "Each point is the median of the scenarios' medians, weighted by their samples, for \
             sizes up to a power of two. Both axes are logarithmic."
            @if runs[0].stack.emulated {
                strong { " These are times on the emulated driver, and say nothing of a GPU's." }
            }
        }
        div.charts { @for call in sized.chunk_by(|a, b| a.call == b.call) { (chart(call)) } }
        details.box { summary { "As a table, with the worst scenario's tail" } (table(&combined)) }
    }
}

/// One entry for each call, kind of memory and size, in that order.
fn combine<'l>(latencies: impl Iterator<Item = &'l Latency>) -> Vec<Latency> {
    let mut alike: BTreeMap<_, Vec<&Latency>> = BTreeMap::new();
    for latency in latencies {
        let key = (latency.call, latency.memory, latency.size_bytes);
        alike.entry(key).or_default().push(latency);
    }
    let combined = alike.into_values().filter_map(|mut parts| {
        parts.sort_by_key(|part| part.median_ns);
        let samples = parts.iter().map(|part| part.samples);
        let samples = samples.fold(0, u64::saturating_add);
        let mut below = 0_u64;
        let middle = parts.iter().find(|part| {
            below = below.saturating_add(part.samples);
            below >= samples.div_ceil(2)
        })?;
        Some(Latency {
            samples,
            p99_ns: parts.iter().map(|part| part.p99_ns).max()?,
            worst_ns: parts.iter().map(|part| part.worst_ns).max()?,
            ..Latency::clone(middle)
        })
    });
    combined.collect()
}

fn kind(latency: &Latency) -> &'static str {
    latency.memory.map_or("any", MemoryKind::word)
}

/// The chart of one call's latencies, of which there is at least one.
fn chart(latencies: &[&Latency]) -> Markup {
    let x = |latency: &Latency| (latency.size_bytes as f64).log2();
    let y = |latency: &Latency| (latency.median_ns.max(1) as f64).log10();
    let point = |latency: &Latency| (x(latency), y(latency));
    let range = |axis: fn(&Latency) -> f64| {
        let values = || latencies.iter().map(|latency| axis(latency));
        (
            values().fold(f64::MAX, f64::min),
            values().fold(f64::MIN, f64::max),
        )
    };
    let (smallest, largest) = range(x);
    let (fastest, slowest) = range(y);
    let fits = |step: &f64| largest - smallest <= 4.0 * step;
    let doublings = [2.0, 5.0, 10.0].into_iter().find(fits).unwrap_or(20.0);
    let size_label = |power: f64| bytes(power.exp2() as u64);
    let time_label = |power| nanos(10_f64.powf(power).round() as u64);
    let chart = Chart {
        x: Axis::new(smallest, largest, doublings, size_label),
        y: Axis::new(fastest, slowest, 1.0, time_label),
    };
    let marks = html! {
        @for series in latencies.chunk_by(|a, b| a.memory == b.memory) {
            (chart.line(kind(series[0]), series.iter().map(|latency| point(latency))))
            @for latency in series {
                @let (size, median) = (bytes(latency.size_bytes), nanos(latency.median_ns));
                @let hint = format!("{}, {size}: {median} ({} timed)", kind(latency), latency.samples);
                (chart.dot(kind(latency), point(latency), &hint))
            }
        }
    };
    let kinds: BTreeSet<_> = latencies.iter().map(|latency| kind(latency)).collect();
    let legend: Vec<_> = kinds.into_iter().map(|kind| (kind, kind)).collect();
    chart.figure(latencies[0].call.word(), &marks, &legend)
}

pub(super) fn table(latencies: &[Latency]) -> Markup {
    html! {
        table.figures {
            tr {
                @for heading in ["call", "memory", "size up to", "timed", "median", "99th percentile", "worst"] {
                    th { (heading) }
                }
            }
            @for latency in latencies {
                tr {
                    td { (latency.call) }
                    td { (kind(latency)) }
                    td { @if latency.size_bytes > 0 { (bytes(latency.size_bytes)) } }
                    td { (latency.samples) }
                    @for time in [latency.median_ns, latency.p99_ns, latency.worst_ns] { td { (nanos(time)) } }
                }
            }
        }
    }
}

#[test]
fn combining_weighs_medians_by_their_samples() {
    let latency = |samples, median_ns, worst_ns| Latency {
        call: hsa_stress_scenario::Call::PoolFree,
        memory: None,
        size_bytes: 4096,
        samples,
        median_ns,
        p99_ns: worst_ns,
        worst_ns,
    };
    let parts = [
        latency(1, 900, 900),
        latency(10, 20, 30),
        latency(2, 500, 600),
    ];
    assert_eq!(combine(parts.iter()), [latency(13, 20, 900)]);
}
