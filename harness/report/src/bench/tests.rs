use hsa_stress_scenario::Call;
use hsa_stress_supervisor::Conclusion::{self, Clean, CouldNotTest, Findings};

use super::*;

/// One row, with a round for each median.
fn timings(medians_ns: &[u64]) -> Timings {
    let round = |&median_ns| Round {
        samples: 100,
        median_ns,
        p99_ns: 2 * median_ns,
        worst_ns: 3 * median_ns,
    };
    let benchmark = Benchmark {
        call: Call::PoolFree,
        pool: "gpu coarse".to_owned(),
        size_bytes: 4096,
        live: 0,
        threads: 1,
    };
    let rounds = medians_ns.iter().map(round).collect();
    Timings {
        rows: vec![TimingRow { benchmark, rounds }],
        calibration_ns: 1000,
        ..Timings::default()
    }
}

fn compare<'a>(a: &'a Timings, b: &'a Timings) -> TimingComparison<'a> {
    TimingComparison::new([a, b].map(|side| (String::new(), side)))
}

fn conclusion(a: &[u64], b: &[u64]) -> Conclusion {
    compare(&timings(a), &timings(b)).report().conclusion()
}

#[test]
fn only_rounds_that_lie_well_apart_are_a_slowdown() {
    let steady = [1000, 1020, 1040];
    assert_eq!(conclusion(&steady, &[1700, 1720, 1740]), Findings);
    assert_eq!(conclusion(&steady, &[1500, 1520, 1540]), Clean);
    assert_eq!(conclusion(&steady, &[1100, 9000, 9000]), Clean);
    assert_eq!(conclusion(&[1000, 1000, 3000], &[2000; 3]), Clean);
    assert_eq!(conclusion(&[40; 3], &[90; 3]), Clean);
    assert_eq!(conclusion(&steady, &[9000; 2]), CouldNotTest);
}

#[test]
fn a_gain_is_shown_and_is_no_finding() {
    let (a, b) = (timings(&[2000; 3]), timings(&[1000; 3]));
    let comparison = compare(&a, &b);
    assert_eq!(comparison.faster.len(), 1);
    assert_eq!(comparison.report().conclusion(), Clean);
}

#[test]
fn a_slower_cpu_excuses_as_much_as_it_explains() {
    let (a, mut b) = (timings(&[1000; 3]), timings(&[2000; 3]));
    b.calibration_ns *= 2;
    assert_eq!(compare(&a, &b).report().conclusion(), Clean);
    assert!(compare(&a, &b).caveats()[0].contains("2.00 times"));
    b.rows = timings(&[4000; 3]).rows;
    assert_eq!(compare(&a, &b).report().conclusion(), Findings);
}

#[test]
fn a_row_that_b_failed_to_measure_is_not_clean() {
    let (mut a, mut b) = (timings(&[1000; 3]), timings(&[1000; 3]));
    a.rows.push(a.rows[0].clone());
    a.rows[1].benchmark.threads = 2;
    assert_eq!(compare(&a, &b).report().conclusion(), Clean);
    b.unmeasured.insert("threads 2".into(), "a crash".into());
    assert_eq!(compare(&a, &b).report().conclusion(), CouldNotTest);
}

#[test]
fn rounds_add_up_to_the_typical_median_and_the_worst_call() {
    let overall = timings(&[500, 100, 200]).rows[0].overall();
    let expected = Round {
        samples: 300,
        median_ns: 200,
        p99_ns: 400,
        worst_ns: 1500,
    };
    assert_eq!(overall, expected);
}
