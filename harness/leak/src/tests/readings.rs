use super::*;

/// Ends a pass in which `metric` leaked, and begins the next.
fn next_pass(fake: &Fake, detector: &mut Detector<Step>, metric: Metric) {
    fake.add(metric, 1, ms(0));
    assert!(detector.end_pass(fake, INFO).1);
    detector.begin_pass(fake);
}

#[test]
fn readings_are_batched_after_a_burst_and_slow_down_with_more_to_read() {
    for (later, burst, batch) in [(false, 48, 251), (true, 4000, 3)] {
        let (mut fake, mut detector) = Fake::default().start();
        if later {
            next_pass(&fake, &mut detector, Mappings);
        }
        // Calls beyond the burst are not saved up.
        detector.count_calls(1 << 20);
        for _ in 0..burst {
            assert!(detector.count_calls(0));
            detector.read(&fake, "step", false);
        }
        for (live_entries, calls) in [
            (251, batch),
            (251_000_000, 2 * batch),
            (0, 1_000_001 * batch),
        ] {
            assert!(!detector.count_calls(calls - 1) && detector.count_calls(1));
            fake.live_entries = live_entries;
            detector.read(&fake, "step", false);
        }
    }
}

#[test]
fn a_new_step_earns_a_reading_after_the_burst() {
    let (fake, mut detector) = Fake::default().start();
    while detector.count_calls(0) {
        detector.read(&fake, "step", false);
    }
    detector.count_new_step();
    assert!(detector.count_calls(0));
}

#[test]
fn samples_are_halved_at_512_and_stay_in_pairs() {
    let kept = |readings: u32, width: usize| {
        let mut samples = Samples::default();
        (1..=readings).for_each(|reading| samples.offer(|| vec![reading; width]));
        samples.kept
    };
    let counts = [511, 512, 518].map(|readings| kept(readings, 1).len());
    assert_eq!(counts, [511, 256, 259]);
    assert_eq!(kept(256, 2)[..4], [1, 1, 3, 3]);
}

/// How long a reading waits for a rise that is released after `late`.
fn wait(
    fake: &Fake,
    detector: &mut Detector<Step>,
    metric: Metric,
    late: Duration,
    forced: bool,
) -> Duration {
    fake.hold(metric, MIB, late);
    fake.time(|| detector.read(fake, "step", forced))
}

#[test]
fn a_rise_is_polled_until_it_goes_or_times_out() {
    // Polls fall at 0.1, 0.3, 0.7, 1.5, 3.1 and 6.3 ms, and then every 4 ms.
    for (metric, late_ms, waited_us) in [
        (DeviceVram, 1, 1500),
        (DeviceVram, 11, 14_300),
        (DeviceVram, 5000, 1_002_300),
        (Threads, 5000, 202_300),
        (ProcessVram, 5000, 0),
    ] {
        let (fake, mut detector) = Fake::with(&[ProcessVram, DeviceVram], ms(0)).start();
        let waited = wait(&fake, &mut detector, metric, ms(late_ms), false);
        assert_eq!(waited.as_micros(), waited_us, "{metric:?}");
    }
}

#[test]
fn after_a_second_of_waiting_only_forced_readings_are_taken() {
    let (fake, mut detector) = Fake::with(&[DeviceVram], ms(0)).start();
    let waits = [false, false, false, true]
        .map(|forced| wait(&fake, &mut detector, DeviceVram, ms(602), forced).as_millis());
    assert_eq!(waits[..3], [602, 602, 0]);
    assert!(waits[3] > 200);
}

#[test]
fn only_the_first_and_sixth_passes_wait_for_longer_than_twice_the_lag() {
    let (fake, mut detector) = Fake::with(&[DeviceVram], ms(50)).start();
    for expected in [502, 102, 102, 102, 102, 502] {
        let waited = wait(&fake, &mut detector, DeviceVram, ms(500), true);
        assert_eq!(waited.as_millis(), expected);
        fake.sleep(ms(500));
        if detector.passes < 5 {
            next_pass(&fake, &mut detector, DeviceVram);
        }
    }
}

#[test]
fn a_rise_that_is_confirmed_or_noisy_waits_for_twice_the_lag() {
    for (other, after) in [(ProcessVram, ms(0)), (DeviceVram, ms(5))] {
        let (fake, mut detector) = Fake::with(&[ProcessVram, DeviceVram], ms(50)).start();
        fake.add(other, 1, after);
        let waited = wait(&fake, &mut detector, DeviceVram, ms(500), true);
        assert_eq!(waited.as_millis(), 102);
    }
}

#[test]
fn stale_mappings_are_blamed_for_what_replacing_them_releases() {
    // With 10 bytes allowed, the pause is twice the lag, and the polls are 0.5 ms apart.
    for (held, falls_us, expected, waited_us) in [
        (10, 0, Stale::Harmless, 0),
        (11, 1, Stale::Held(DeviceVram, 11), 100_500),
        (11, 1_000_000, Stale::Held(DeviceVram, 11), 1_100_000),
        (11, 1_000_001, Stale::Harmless, 1_100_500),
    ] {
        let (mut fake, mut detector) = Fake::with(&[DeviceVram], ms(50)).start();
        fake.allowed = 10;
        fake.add(DeviceVram, held, ms(0));
        let replace = || fake.add(DeviceVram, -held, Duration::from_micros(falls_us));
        let mut test = || detector.test_stale(&fake, Occasion::Release, replace);
        let waited = fake.time(|| assert_eq!(test(), expected));
        assert_eq!(waited.as_micros(), waited_us);
    }
    let (fake, mut detector) = Fake::with(&[ProcessVram], ms(0)).start();
    let found = detector.test_stale(&fake, Occasion::Release, || panic!());
    assert_eq!(found, Stale::Unknown);
}

#[test]
fn another_steps_late_free_is_not_blamed_on_stale_mappings_nor_awaited_for_ever() {
    let (fake, mut detector) = Fake::with(&[DeviceVram], ms(50)).start();
    let mut wait_after_free = |forced| {
        fake.hold(DeviceVram, MIB, ms(600));
        let mut test = || detector.test_stale(&fake, Occasion::Later { forced }, || panic!());
        fake.time(|| assert_eq!(test(), Stale::Harmless))
    };
    let waits = [false, false, false, true].map(&mut wait_after_free);
    assert_eq!(waits, [ms(600), ms(600), ms(0), ms(600)]);
}
