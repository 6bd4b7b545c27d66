use super::*;

/// Calibrates a shared counter. Returns the trials made, and if it is trusted whether it is noisy.
fn device(moves: &[i64]) -> (usize, Option<bool>) {
    let mut fake = Fake::default();
    fake.gpu.push((DeviceVram, moves.to_vec()));
    let (detector, conclusions) = Detector::<Step>::calibrate(&mut fake, &[0]);
    let noisy = detector.by_gpu().next().map(|all| all[0].noisy);
    assert_eq!(conclusions == [Conclusion::NoCounter(0)], noisy.is_none());
    (fake.trials, noisy)
}

#[test]
fn a_counter_is_trusted_once_a_trial_moves_it() {
    assert_eq!(device(&[0]), (1, None));
    assert_eq!(device(&[6 * MIB]), (1, Some(false)));
    assert_eq!(device(&[8 * MIB]), (1, Some(false)));
    assert_eq!(device(&[6 * MIB - 1, 6 * MIB]), (2, Some(false)));
    assert_eq!(device(&[MIB, 6 * MIB - 1, 6 * MIB]), (3, Some(true)));
    assert_eq!(device(&[8 * MIB + 1, 6 * MIB]), (2, Some(true)));
    assert_eq!(device(&[3 * MIB]), (4, Some(true)));
    assert_eq!(device(&[3 * MIB - 1]), (4, None));
}

#[test]
fn lag_is_measured_in_milliseconds_up_to_250() {
    for (lag, measured) in [(0, 0), (1, 1), (7, 7), (250, 250), (251, 250)] {
        let (_, detector) = Fake::with(&[DeviceVram], ms(lag)).start();
        assert_eq!(detector.by_gpu().next().unwrap()[0].lag, ms(measured));
    }
}

#[test]
fn earlier_frees_neither_shorten_a_lag_nor_raise_a_baseline() {
    for earlier in [2 * MIB, 6 * MIB, 12 * MIB] {
        let metrics = [DeviceVram, RuntimeVram];
        let fake = Fake::with(&metrics, ms(30));
        for metric in metrics {
            fake.hold(metric, earlier, ms(2));
        }
        let (_, detector) = fake.start();
        let found = detector.by_gpu().flatten().map(|c| (c.lag, c.baseline));
        assert_eq!(Vec::from_iter(found), [(ms(30), 0); 2]);
    }
}

#[test]
fn a_trial_that_an_earlier_free_has_offset_is_waited_for_before_the_next() {
    let mut fake = Fake::with(&[RuntimeVram], ms(30));
    fake.earlier_free = 6 * MIB;
    let (fake, detector) = fake.start();
    let counter = &detector.by_gpu().next().unwrap()[0];
    assert_eq!(
        (fake.trials, counter.noisy, counter.baseline),
        (2, false, -6 * MIB)
    );
    assert!(fake.now() >= ms(2 * 30 + 2 * 50));
}

#[test]
fn what_is_freed_between_passes_neither_hides_a_leak_nor_seems_retained() {
    let (fake, mut detector) = Fake::with(&[RuntimeVram], ms(30)).start();
    let conclusions = loop {
        fake.add(RuntimeVram, MIB, ms(0));
        match detector.end_pass(&fake, INFO) {
            (conclusions, false) => break conclusions,
            (conclusions, true) => assert_eq!(conclusions, []),
        }
        fake.hold(RuntimeVram, 12 * MIB, ms(30));
        detector.begin_pass(&fake);
        fake.sleep(ms(30));
    };
    let [Conclusion::Excess(excess)] = &conclusions[..] else {
        panic!("{conclusions:?}");
    };
    assert_eq!((excess.symptom, excess.amount), (Symptom::Grows, 1 << 20));
}

#[test]
fn free_memory_is_wrong_if_it_always_misses_alike_while_the_driver_follows() {
    let is_wrong = |driver: i64, falls: &[i64], free: i64| {
        let mut fake = Fake::default();
        fake.gpu.push((ProcessVram, vec![driver]));
        fake.gpu.push((RuntimeVram, falls.to_vec()));
        fake.add(RuntimeVram, -free, ms(0));
        let (_, conclusions) = Detector::<Step>::calibrate(&mut fake, &[0]);
        conclusions.contains(&Conclusion::WrongFreeMemory { fall: falls[0] })
    };
    assert!(is_wrong(6 * MIB, &[MIB], 6 * MIB + 1));
    assert!(!is_wrong(6 * MIB, &[MIB], 6 * MIB));
    assert!(!is_wrong(6 * MIB, &[6 * MIB], 99 * MIB));
    assert!(!is_wrong(6 * MIB, &[MIB, 2 * MIB], 99 * MIB));
    assert!(!is_wrong(0, &[MIB], 99 * MIB));
    assert!(is_wrong(6 * MIB, &[0], 99 * MIB));
    assert!(!is_wrong(6 * MIB, &[0, 6 * MIB], 99 * MIB));
}
