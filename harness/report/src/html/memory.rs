//! Memory over time, against what the model allowed.

use std::collections::BTreeSet;

use hsa_stress_model::signature::{Mismatch, Resource};
use hsa_stress_protocol::results::{Finding, MemorySample, Outcome};
use maud::{Markup, html};

use super::chart::{Axis, Chart, round_step};
use crate::words::{amount, micros};

/// How many buckets a long series is cut into. Each keeps its extremes.
const BUCKETS: usize = 100;
/// How many of the samples above the model's line are marked.
const MARKED: usize = 20;

/// A chart for each resource that a trial moved.
pub(super) fn charts(outcome: &Outcome) -> Markup {
    let chart = |&resource| chart(outcome, resource);
    let charts: Vec<_> = Resource::ALL.iter().filter_map(chart).collect();
    html! {
        @if !charts.is_empty() {
            h4 { "Use over time, above what it was at the first step" }
            div.charts { @for chart in charts { (chart) } }
        }
    }
}

/// The chart of the resource that a finding is about, if it is about one.
pub(super) fn finding_chart(outcome: &Outcome, finding: &Finding) -> Markup {
    let chart = match finding.signature.mismatch {
        Mismatch::Holds(resource) => chart(outcome, resource),
        _ => None,
    };
    html! { @if let Some(chart) = chart { div.charts { (chart) } } }
}

fn chart(outcome: &Outcome, resource: Resource) -> Option<Markup> {
    let samples = outcome.memory.iter().filter(|s| s.resource == resource);
    let samples = downsample(&samples.collect::<Vec<_>>());
    let values = || samples.iter().flat_map(|s| [s.observed, s.allowed]);
    if samples.iter().all(|sample| sample.observed == 0) {
        return None;
    }
    let low = values().min()?.min(0) as f64;
    let high = values().max()?.max(0) as f64;
    let step = if resource.is_bytes() {
        ((high - low) / 4.0).max(1.0).log2().ceil().exp2()
    } else {
        round_step(high - low)
    };
    let end = samples.iter().map(|sample| sample.at_us).max()? as f64;
    let chart = Chart {
        x: Axis::new(0.0, end, round_step(end), |time| match time as u64 {
            0 => "0".to_owned(),
            time_us => micros(time_us),
        }),
        y: Axis::new(low, high, step, |value| amount(resource, value as i64)),
    };

    // A counter is known only when it is read, so each value is drawn as held until the next.
    let stairs = |value: fn(&MemorySample) -> i64| {
        let mut held = 0.0;
        let corners = samples.iter().flat_map(move |sample| {
            let (at, now) = (sample.at_us as f64, value(sample) as f64);
            [(at, std::mem::replace(&mut held, now)), (at, now)]
        });
        std::iter::once((0.0, 0.0)).chain(corners)
    };
    let over: Vec<_> = samples.iter().filter(|s| s.observed > s.allowed).collect();
    let marks = html! {
        (chart.line("allowed", stairs(|sample| sample.allowed)))
        (chart.line("observed", stairs(|sample| sample.observed)))
        @for sample in over.iter().step_by(over.len().div_ceil(MARKED).max(1)) {
            @let (observed, allowed) = (amount(resource, sample.observed), amount(resource, sample.allowed));
            @let hint = format!("after line {}: {observed}, and the model allows {allowed}", sample.line);
            (chart.dot("over", (sample.at_us as f64, sample.observed as f64), &hint))
        }
    };
    let legend = [
        ("observed", "observed"),
        ("allowed", "the model allows"),
        ("over", "above it"),
    ];
    let legend = &legend[..if over.is_empty() { 2 } else { 3 }];
    Some(chart.figure(resource.name(), &marks, legend))
}

/// Fewer samples, with the same peaks, troughs, worst excesses and end.
fn downsample<'s>(samples: &[&'s MemorySample]) -> Vec<&'s MemorySample> {
    let mut kept = Vec::new();
    for bucket in samples.chunks(samples.len().div_ceil(BUCKETS).max(1)) {
        let indices = || 0..bucket.len();
        let excess = |&i: &usize| bucket[i].observed.saturating_sub(bucket[i].allowed);
        let extremes = BTreeSet::from([
            indices().min_by_key(|&i| bucket[i].observed),
            indices().max_by_key(|&i| bucket[i].observed),
            indices().max_by_key(excess),
            indices().next_back(),
        ]);
        kept.extend(extremes.into_iter().flatten().map(|i| bucket[i]));
    }
    kept
}

#[test]
fn downsampling_keeps_a_lone_spike() {
    let sample = |at_us| MemorySample {
        at_us,
        line: 1,
        resource: Resource::Vram,
        observed: if at_us == 4321 { 99 } else { 1 },
        allowed: 5,
    };
    let samples: Vec<_> = (0..10_000).map(sample).collect();
    let kept = downsample(&samples.iter().collect::<Vec<_>>());
    assert!(kept.len() <= 4 * BUCKETS);
    assert!(kept.is_sorted_by_key(|sample| sample.at_us));
    assert!(kept.contains(&&samples[4321]) && kept.contains(&&samples[9999]));
}
