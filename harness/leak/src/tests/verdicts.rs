use rand::{RngExt, SeedableRng};

use super::*;
use crate::Symptom::*;

/// Runs passes for as long as the detector asks, on a GPU with the counters `gpu`.
fn run(
    gpu: &[Metric],
    info: PassInfo,
    steps: impl Fn(&Fake, &mut Detector<Step>),
) -> Vec<Conclusion<Step>> {
    run_on(Fake::with(gpu, ms(0)), info, steps)
}

fn run_on(
    fake: Fake,
    info: PassInfo,
    steps: impl Fn(&Fake, &mut Detector<Step>),
) -> Vec<Conclusion<Step>> {
    let (fake, mut detector) = fake.start();
    let mut all = Vec::new();
    loop {
        steps(&fake, &mut detector);
        let (conclusions, again) = detector.end_pass(&fake, info);
        all.extend(conclusions);
        if !again {
            return all;
        }
        fake.sleep(fake.warm_up);
        detector.begin_pass(&fake);
    }
}

/// The conclusions if the first pass leaves `first` behind, and each later one `later`.
fn leaving(metric: Metric, first: i64, later: i64) -> Vec<Conclusion<Step>> {
    run(&[metric], INFO, |fake, detector| {
        let amount = if detector.passes == 0 { first } else { later };
        fake.add(metric, amount, ms(0));
    })
}

fn excess(
    symptom: Symptom,
    metric: Metric,
    amount: i64,
    passes: usize,
    step: Option<Step>,
) -> [Conclusion<Step>; 1] {
    let left = |pass| match (symptom, pass) {
        (Grows, _) | (Retained, 0) => amount,
        _ => 0,
    };
    [Conclusion::Excess(Excess {
        symptom,
        metric,
        amount: amount as u64,
        residuals: Vec::from_iter((0..passes).map(left)),
        step,
    })]
}

#[test]
fn growth_takes_three_passes_or_six_if_the_counter_is_shared_or_cached() {
    for (metric, floor, passes) in [
        (ProcessVram, 0, 3),
        (Mappings, 0, 3),
        (AddressSpace, 0, 3),
        (DeviceGtt, 0, 6),
        (Heap, 64 << 10, 6),
    ] {
        assert_eq!(leaving(metric, floor, floor), []);
        let grows = excess(Grows, metric, floor + 1, passes, None);
        assert_eq!(leaving(metric, floor + 1, floor + 1), grows);
    }
}

#[test]
fn a_passing_excess_is_blamed_on_its_step_by_one_counter() {
    let both = [ProcessVram, RuntimeVram];
    for (step, symptom) in [("free", ReleasedLate), ("alloc", Costly)] {
        let found = run(&both, INFO, |fake, detector| {
            both.iter().for_each(|&metric| fake.hold(metric, 9, ms(5)));
            detector.read(fake, step, false);
            fake.sleep(ms(5));
        });
        assert_eq!(found, excess(symptom, ProcessVram, 9, 3, Some(step)));
    }
}

#[test]
fn what_only_the_first_pass_leaves_is_a_leak_if_large() {
    // Each pair is the nearest amounts that are and are not reported.
    for (metric, leak, harmless) in [
        (Descriptors, 1, 0),
        (ProcessVram, 4 * MIB, 4 * MIB - 1),
        (AddressSpace, 4 * MIB, 4 * MIB - 1),
        (Heap, 16 * MIB, 16 * MIB - 1),
    ] {
        let retained = excess(Retained, metric, leak, 2, None);
        assert_eq!(leaving(metric, leak, 0), retained);

        assert_eq!(leaving(metric, harmless, 0), []);
    }
}

#[test]
fn one_rise_of_a_shared_counter_is_neither_a_finding_nor_a_pass() {
    let rose = [Conclusion::RoseOnce(DeviceVram, 4 << 20)];
    assert_eq!(leaving(DeviceVram, 4 * MIB, 0), rose);
    assert_eq!(leaving(DeviceVram, 4 * MIB - 1, 0), []);
}

#[test]
fn a_quiet_counter_is_used_in_place_of_a_noisy_one() {
    let beside_neighbour = |moved: &[Metric], leak| {
        run(&[DeviceVram, RuntimeVram], INFO, |fake, detector| {
            fake.add(RuntimeVram, leak, ms(0));
            for turn in 0..500 {
                moved
                    .iter()
                    .for_each(|&metric| fake.add(metric, MIB, ms(5 * turn)));
            }
            detector.read(fake, "free", false);
        })
    };
    assert_eq!(beside_neighbour(&[DeviceVram], 0), []);
    assert_eq!(
        beside_neighbour(&[DeviceVram], 9),
        excess(Grows, RuntimeVram, 9, 6, Some("free"))
    );
    let both = beside_neighbour(&[DeviceVram, RuntimeVram], 0);
    assert_eq!(both.last(), Some(&Conclusion::Noisy(0)));
}

/// Whether a leak is reported of steps that free `late` bytes and keep `leak`, beside a neighbour.
fn is_reported_beside_a_neighbour(seed: u64, late: i64, leak: i64) -> bool {
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let (gpu, lag) = ([DeviceVram, RuntimeVram], ms(rng.random_range(5..60)));
    let mut fake = Fake::with(&gpu, lag);
    fake.neighbour = Vec::from_iter((0..997).map(|_| rng.random_range(0..=128) * 2 * MIB));
    fake.warm_up = ms(rng.random_range(0..60));
    let took = ms(rng.random_range(1..40));
    let conclusions = run_on(fake, PassInfo { took, ..INFO }, |fake, _| {
        fake.sleep(took);
        for metric in gpu {
            fake.hold(metric, late, lag);
            fake.add(metric, leak, ms(0));
        }
    });
    (conclusions.iter()).any(|it| matches!(it, Conclusion::Excess(_)))
}

#[test]
fn a_late_free_is_no_leak_though_a_neighbour_hides_how_late_frees_are() {
    let wrong = (0..300).filter(|&seed| is_reported_beside_a_neighbour(seed, 1024 * MIB, 0));
    assert_eq!(Vec::from_iter(wrong), [0; 0]);
    assert!((0..30).all(|seed| is_reported_beside_a_neighbour(seed, 0, 1024 * MIB)));
}

#[test]
fn a_free_gets_a_second_more_for_each_gib_up_to_a_minute() {
    for (gib, in_time, too_late) in [(1, 1990, 2010), (8, 8990, 9010), (100, 60_990, 61_010)] {
        for (late, is_suspect) in [(in_time, false), (too_late, true)] {
            let (fake, mut detector) = Fake::with(&[DeviceVram], ms(0)).start();
            fake.hold(DeviceVram, gib << 30, ms(late));
            assert_eq!(
                detector.end_pass(&fake, INFO).1,
                is_suspect,
                "{gib} GiB, {late} ms"
            );
        }
    }
}

#[test]
fn steps_that_no_counter_had_time_for_are_said_to_be_unchecked() {
    let slow = |gpu: &[Metric], frees| {
        run(gpu, INFO, |fake, detector| {
            for _ in 0..frees {
                fake.hold(DeviceVram, MIB, ms(600));
                detector.read(fake, "free", false);
            }
        })
    };
    assert_eq!(slow(&[DeviceVram], 2), []);
    assert_eq!(slow(&[DeviceVram], 3), [Conclusion::Slow(0)]);
    assert_eq!(slow(&[ProcessVram, DeviceVram], 3), []);
}

#[test]
fn a_counter_that_vanishes_is_said_to_be_unreadable() {
    let (mut fake, mut detector) = Fake::with(&[ProcessVram], ms(0)).start();
    fake.gpu.clear();
    assert_eq!(
        detector.end_pass(&fake, INFO),
        (vec![Conclusion::Unreadable(ProcessVram)], false)
    );
}

#[test]
fn a_shared_counter_must_rise_by_over_twice_its_drift() {
    let beside_drift = |leak| {
        run(&[DeviceVram], INFO, |fake, detector| {
            fake.add(DeviceVram, leak, ms(0));
            if detector.passes == 1 {
                fake.add(DeviceVram, 10, ms(500));
            }
        })
    };
    assert_eq!(beside_drift(20), [Conclusion::Noisy(0)]);
    assert_eq!(
        beside_drift(21)[..1],
        excess(Grows, DeviceVram, 21, 6, None)
    );
}

#[test]
fn drift_is_measured_for_as_long_as_the_pass_took_up_to_20_seconds() {
    for (took, pause) in [(ms(19_999), ms(19_999)), (ms(20_001), ms(20_000))] {
        let (fake, mut detector) = Fake::with(&[DeviceVram], ms(50)).start();
        // The wait for late frees comes first.
        for expected in [ms(1002), ms(102) + pause + ms(100)] {
            fake.add(DeviceVram, 1, ms(0));
            let waited = fake.time(|| drop(detector.end_pass(&fake, PassInfo { took, ..INFO })));
            assert_eq!(waited.as_millis(), expected.as_millis());
            detector.begin_pass(&fake);
        }
    }
}

#[test]
fn a_fall_of_over_32_mib_is_another_process() {
    assert_eq!(leaving(DeviceVram, -32 * MIB, 0), []);
    let noisy = [Conclusion::Noisy(0)];
    assert_eq!(leaving(DeviceVram, -32 * MIB - 1, 0), noisy);
}

#[test]
fn a_pass_starts_only_if_three_would_fit() {
    // Of a pass of a second, 400 ms are timed steps, which count only after the first.
    for (deadline, passes) in [(1799, 1), (1801, 2), (2999, 2), (3001, 3)] {
        let info = PassInfo {
            deadline: ms(deadline),
            timed: ms(400),
            ..INFO
        };
        let count = Cell::new(0);
        let found = run(&[], info, |fake, _| {
            count.set(count.get() + 1);
            fake.add(Mappings, 1, ms(0));
        });
        assert_eq!(count.get(), passes);
        assert_eq!(found == [Conclusion::OutOfTime(Mappings)], passes < 3);
    }
}

#[test]
fn only_a_quiet_counter_of_the_device_sees_what_other_processes_leave() {
    let blind = |gpu: &[Metric], foreign_bytes| {
        let (fake, mut detector) = Fake::with(gpu, ms(0)).start();
        fake.add(DeviceVram, foreign_bytes, ms(0));
        detector.end_pass(&fake, INFO);
        Vec::from_iter(detector.blind_to_others())
    };
    assert_eq!(blind(&[ProcessVram, DeviceVram], 0), []);
    assert_eq!(blind(&[ProcessVram], 0), [0]);
    assert_eq!(blind(&[ProcessVram, DeviceVram], -64 * MIB), [0]);
}
