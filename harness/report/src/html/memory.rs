//! Memory over time, against what the model allowed.

use std::collections::BTreeSet;

use hsa_stress_model::signature::Resource;
use hsa_stress_protocol::results::{Finding, MemorySample, Outcome};
use hsa_stress_scenario::Check;
use maud::{Markup, html};

use super::chart::{Axis, Chart, round_step};
use crate::words::{amount, micros};

/// How many buckets a long series is cut into. Each keeps its extremes.
const BUCKETS: usize = 100;
/// How many of the samples above the model's line are marked.
const MARKED: usize = 20;

/// What a chart's horizontal axis shows.
#[derive(Clone, Copy)]
enum Along {
    Time,
    /// Each reading is equally wide, however soon the next came.
    Readings,
}

/// A chart for each resource that a trial moved.
pub(super) fn charts(outcome: &Outcome) -> Markup {
    let chart =
        |&resource: &Resource| chart(resource.name(), &series(outcome, resource), Along::Time);
    let charts: Vec<_> = Resource::ALL.iter().filter_map(chart).collect();
    html! {
        @if !charts.is_empty() {
            h4 { "Use over time, above what it was at the first step" }
            div.charts { @for chart in charts { (chart) } }
        }
    }
}

/// For a finding about a resource, a chart of its use, and one of the excess alone, since a leak may
/// be small beside what is in use.
pub(super) fn finding_charts(outcome: &Outcome, finding: &Finding) -> Markup {
    let Some(resource) = finding.signature.resource() else {
        return html! {};
    };
    let mut samples = series(outcome, resource);
    // The leak check takes a last reading of its own, once everything has been given back.
    if let (Some(last), Some(amount)) = (samples.last(), finding.amount)
        && samples.iter().all(|it| it.observed <= it.allowed)
        && finding.signature.check == Check::Leak
    {
        let (observed, allowed) = (amount as i64, 0);
        samples.push(MemorySample {
            observed,
            allowed,
            ..last.clone()
        });
    }
    let excess = samples.iter().map(|sample| MemorySample {
        observed: sample.observed.saturating_sub(sample.allowed).max(0),
        allowed: 0,
        ..sample.clone()
    });
    let title = format!("{} above what is allowed", resource.name());
    let charts = [
        chart(
            &format!("{}, reading by reading", resource.name()),
            &samples,
            Along::Readings,
        ),
        chart(&title, &Vec::from_iter(excess), Along::Readings),
    ];
    html! { div.charts { @for chart in charts.into_iter().flatten() { (chart) } } }
}

fn series(outcome: &Outcome, resource: Resource) -> Vec<MemorySample> {
    let samples = outcome.memory.iter().filter(|s| s.resource == resource);
    downsample(&Vec::from_iter(samples))
        .into_iter()
        .cloned()
        .collect()
}

fn chart(title: &str, samples: &[MemorySample], along: Along) -> Option<Markup> {
    let resource = samples.first()?.resource;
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
    let places = Vec::from_iter(samples.iter().zip(0..).map(|(sample, number)| match along {
        Along::Time => sample.at_us as f64,
        Along::Readings => f64::from(number),
    }));
    let end = places.iter().copied().reduce(f64::max)? + 1.0;
    let chart = Chart {
        x: Axis::new(0.0, end, round_step(end), |place| {
            match (along, place as u64) {
                (Along::Time, time_us @ 1..) => micros(time_us),
                (_, number) => number.to_string(),
            }
        }),
        y: Axis::new(low, high, step, |value| amount(resource, value as i64)),
    };

    // A counter is known only when it is read, so each value is drawn as held until the next.
    let stairs = |value: fn(&MemorySample) -> i64| {
        let (mut corners, mut held) = (vec![(0.0, 0.0)], 0.0);
        for (sample, &at) in samples.iter().zip(&places) {
            let now = value(sample) as f64;
            corners.extend([(at, std::mem::replace(&mut held, now)), (at, now)]);
        }
        corners.push((end, held));
        corners.into_iter()
    };
    let excess = stairs(|it| it.observed.max(it.allowed)).chain(stairs(|it| it.allowed).rev());
    let over: Vec<_> = (samples.iter().zip(&places))
        .filter(|(it, _)| it.observed > it.allowed)
        .collect();
    let marks = html! {
        @if !over.is_empty() { (chart.area("over", excess)) }
        (chart.line("allowed", stairs(|sample| sample.allowed)))
        (chart.line("observed", stairs(|sample| sample.observed)))
        @for &(sample, &at) in over.iter().step_by(over.len().div_ceil(MARKED).max(1)) {
            @let (observed, allowed) = (amount(resource, sample.observed), amount(resource, sample.allowed));
            @let hint = format!("after line {}: {observed}, and the model allows {allowed}", sample.line);
            (chart.dot("over", (at, sample.observed as f64), &hint))
        }
    };
    let legend = [
        ("observed", "observed"),
        ("allowed", "the model allows"),
        ("over", "above it"),
    ];
    let legend = &legend[..if over.is_empty() { 2 } else { 3 }];
    Some(chart.figure(title, &marks, legend))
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
