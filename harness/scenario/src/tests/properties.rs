//! What holds for any scenario, size or text.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

fn size() -> impl Strategy<Value = Size> {
    let whole = select(&[Whole::Pool, Whole::Free, Whole::Ram]);
    let amount = prop_oneof![
        (any::<u64>(), 0..64_u32).prop_map(|(bits, shift)| Amount::Bytes(bits << shift)),
        (0..1_u64 << 40).prop_map(Amount::Granules),
        (any::<u32>(), whole).prop_map(|(share, whole)| Amount::Share(share, whole)),
        Just(Amount::Max),
    ];
    let adjust = prop_oneof![Just(0), -4096..4096_i64, -i64::MAX..=i64::MAX];
    (amount, adjust)
        .prop_map(|(amount, adjust_bytes)| Size {
            amount,
            adjust_bytes,
        })
        .prop_filter("a byte count must fit", |size| {
            !matches!(size.amount, Amount::Bytes(_)) || size.plain().is_some()
        })
}

fn workload() -> impl Strategy<Value = op::Random> {
    let mix = proptest::collection::btree_map(select(op::Action::ALL), 0..5_u16, 0..8);
    (1..200_u64, 1..10_u32, size(), mix, select(Via::ALL)).prop_map(
        |(times, live, size, mut mix, via)| {
            *mix.entry(op::Action::Alloc).or_default() += 1;
            op::Random {
                times: Some(times),
                live: Some(live),
                size: Sizes::One(size),
                mix: Some(mix),
                via: Some(via),
                ..Default::default()
            }
        },
    )
}

/// A built-in file with a few stretches replaced by pieces of TOML, or by anything.
fn damaged_file() -> impl Strategy<Value = String> {
    let texts: Vec<String> = built_in_trials()
        .iter()
        .map(|t| t.source.text.clone())
        .collect();
    let piece = prop_oneof![
        "[\\[\\]{}\"=,$#.\r\n0-9-]{0,3}",
        "[0-9]{1,22}",
        any::<String>()
    ];
    let edits = proptest::collection::vec((any::<Index>(), 0..6_usize, piece), 1..3);
    (select(texts), edits).prop_map(|(mut text, edits)| {
        for (place, length, piece) in edits {
            let start = text.floor_char_boundary(place.index(text.len()));
            text.replace_range(start..text.ceil_char_boundary(start + length), &piece);
        }
        text
    })
}

/// Reading `text` gives scenarios that print and read back, or a mistake that is placed in it.
fn reads_or_explains(text: &str) {
    match read(text) {
        Ok(trials) => {
            let printed = trials[0].scenario.to_string();
            assert_eq!(meaning(&printed), printed);
        }
        Err(error) => assert!(error.to_string().contains("test.toml"), "{error}"),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_size_reads_back_in_any_letter_case(size in size()) {
        prop_assert_eq!(size.to_string().parse(), Ok(size));
        prop_assert_eq!(size.to_string().to_uppercase().parse(), Ok(size));
    }

    #[test]
    fn whatever_reads_as_a_size_prints_as_the_same_size(
        text in "[0-9]{0,20}(\\.[0-9]{1,3})? ?(|k|MB|TiB|e|granules|%|% free|max)( ?[+-] ?[0-9]{1,20}k?)?",
    ) {
        if let Ok(size) = text.parse::<Size>() {
            prop_assert_eq!(size.to_string().parse(), Ok(size));
        }
    }

    #[test]
    fn a_drawn_size_is_in_its_range(
        ends in any::<[u64; 2]>(),
        shifts in [0..64_u32, 0..64_u32],
        distribution in select(Distribution::ALL),
        seed: u64,
    ) {
        let [a, b] = [ends[0] >> shifts[0], ends[1] >> shifts[1]];
        let drawn = distribution.draw(a, b, &mut ChaCha8Rng::seed_from_u64(seed));
        prop_assert!((a.min(b)..=a.max(b)).contains(&drawn));
    }

    #[test]
    fn any_description_and_tags_read_back(description in "(?s).*", tags: Vec<String>) {
        let mut scenario = read(&steps(&[ALLOC])).unwrap().remove(0).scenario;
        (scenario.description, scenario.tags) = (Some(description), tags);
        let again = Trial::generated("test", &scenario).map_err(|e| TestCaseError::fail(e.to_string()))?;
        prop_assert_eq!(again.scenario.description, scenario.description);
        prop_assert_eq!(again.scenario.tags, scenario.tags);
    }

    #[test]
    fn a_workload_is_a_valid_scenario_that_leaves_nothing_live(keys in workload(), seed: u64) {
        let steps: Vec<Step> = Workload::new(&keys, seed, 0).collect();
        let made = steps.iter().filter(|step| step.op.makes().is_some()).count();
        prop_assert_eq!(made, steps.iter().filter(|step| step.op.destroys()).count());

        let printed = Scenario { steps, ..Scenario::default() }.to_string();
        prop_assert_eq!(meaning(&printed), printed);
    }

    #[test]
    fn arbitrary_text_never_panics(text in "(?s).*") {
        reads_or_explains(&text);
    }

    #[test]
    fn a_damaged_file_never_panics(text in damaged_file()) {
        reads_or_explains(&text);
    }
}
