//! What each untidy setting does to each counter.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{MIB, Process};
use crate::Errno;
use crate::driver::PAGE;
use crate::driver::abi::kfd::alloc_flags::VRAM;

const VA: u64 = 1 << 32;
const GIB: u64 = 1 << 30;

impl Process {
    /// On a card of 256 MiB, of which 4 MiB is pinned and 244 MiB can be allocated.
    fn untidy(settings: &str) -> Self {
        Self::on(&format!(
            "[gpu]\nchip = 'gfx1030'\nvram = '256 MiB'\n[untidy]\npage-tables = false\n{settings}"
        ))
    }

    fn set_clock(&self, millis: u64) {
        self.host.machine.state().now = Duration::from_millis(millis);
    }

    /// The values that `read` gives in a quarter of a second.
    fn watch(&self, read: impl Fn() -> u64) -> BTreeSet<u64> {
        let at = |step: u64| {
            self.set_clock(5 * step);
            read()
        };
        (0..50).map(at).collect()
    }
}

#[test]
fn memory_returns_late_but_in_time_for_an_allocation() {
    let process = Process::untidy("late-free = '30 ms'");
    let cycle = || {
        process
            .free(process.allocate(0, VA, 200 * MIB, VRAM).unwrap().handle)
            .unwrap()
    };
    cycle();
    cycle();
    process.set_clock(29);
    assert_eq!(
        (process.card(0, "vram_used"), process.available(0)),
        (204 * MIB, 44 * MIB)
    );
    assert_eq!(process.process_vram(0), Ok(0));
    process.set_clock(30);
    assert_eq!(
        (process.card(0, "vram_used"), process.available(0)),
        (4 * MIB, 244 * MIB)
    );
}

#[test]
fn a_busy_card_has_a_neighbour_and_no_per_process_counter() {
    let process = Process::on("busy");
    let readings = process.watch(|| {
        let used = process.card(0, "vram_used") - PAGE;
        assert!(used <= 260 * MIB);
        assert_eq!(used + process.available(0), 16 * GIB - 8 * MIB);
        used
    });
    assert!(readings.len() > 25);
    assert_eq!(process.process_vram(0), Err(Errno::ENOENT));
}

#[test]
fn a_partition_reports_the_whole_card() {
    let process =
        Process::on("untidy.partitions = 2\n[gpu]\nchip = 'gfx942'\ncount = 4\nvram = '1 GiB'");
    process.allocate(1, VA, 10 * MIB, VRAM).unwrap();
    assert_eq!(process.card(0, "vram_total"), 2 * GIB);
    assert_eq!(
        [0, 1, 2].map(|gpu| process.card(gpu, "vram_used") / MIB),
        [14, 14, 4]
    );
    assert_eq!(process.available(0) - process.available(1), 10 * MIB);
}

#[test]
fn each_neighbour_moves_only_the_counters_that_see_it() {
    for (key, expected) in [
        ("neighbour", [true, false, true, false]),
        ("graphics-neighbour", [true, false, false, false]),
        ("gtt-neighbour", [false, true, false, false]),
    ] {
        let process = Process::untidy(&format!("{key} = '64 MiB'"));
        let readings = [
            process.watch(|| process.card(0, "vram_used")),
            process.watch(|| process.card(0, "gtt_used")),
            process.watch(|| process.available(0)),
            process.watch(|| process.process_vram(0).unwrap()),
        ];
        for (values, moves) in readings.iter().zip(expected) {
            let spread = values.last().unwrap() - values.first().unwrap();
            let allowed = if moves { 32 * MIB..=64 * MIB } else { 0..=0 };
            assert!(allowed.contains(&spread), "{key}: {readings:?}");
        }
    }
}

#[test]
fn a_graphics_client_gives_way() {
    let process = Process::untidy("graphics-neighbour = '128 MiB'");
    let used = process.watch(|| {
        let handle = process.allocate(0, VA, 244 * MIB, VRAM).unwrap().handle;
        let used = process.card(0, "vram_used");
        process.free(handle).unwrap();
        used
    });
    assert_eq!(used.last(), Some(&(256 * MIB)));
}

#[test]
fn a_container_is_listed_under_another_pid_among_others() {
    let process = Process::untidy("container = true\nneighbour = '64 MiB'");
    assert_eq!(process.process_vram(0), Err(Errno::ENOENT));
    let paths = process.process_counters();
    let figures = || paths.iter().map(|path| process.figure(path).unwrap());
    process.allocate(0, VA, 10 * MIB, VRAM).unwrap();
    assert_eq!(figures().collect::<Vec<_>>(), [0, 0, 10 * MIB, 6 * MIB]);
    let totals = process.watch(|| {
        let total = figures().sum();
        assert_eq!(process.available(0), 244 * MIB - total);
        total
    });
    assert!(totals.len() > 10);

    for (settings, listed) in [
        ("", 1),
        ("container = true", 3),
        ("container = true\nper-process-counter = false", 0),
    ] {
        assert_eq!(Process::untidy(settings).process_counters().len(), listed);
    }
}

#[test]
fn freed_vram_is_available_at_once_and_in_use_until_it_is_wiped() {
    for late in [0, 30] {
        let process = Process::untidy(&format!("wipe-rate = '100 MiB/s'\nlate-free = '{late} ms'"));
        let buffers = [100, 50].map(|mib| process.allocate(0, VA, mib * MIB, VRAM).unwrap());
        for buffer in buffers {
            process.free(buffer.handle).unwrap();
        }
        for (millis, wiping) in [(0, 150), (999, 150), (1000, 50), (1499, 50), (1500, 0)] {
            process.set_clock(late + millis);
            assert_eq!(
                process.card(0, "vram_used") / MIB,
                4 + wiping,
                "at {millis} ms"
            );
            assert_eq!(process.available(0), 244 * MIB);
            assert_eq!(process.process_vram(0), Ok(0));
        }
    }
}

#[test]
fn only_an_allocation_that_needs_the_room_waits_for_a_wipe() {
    let process = Process::untidy("wipe-rate = '10 MiB/s'");
    let timed = |mib| {
        let began = Instant::now();
        (
            process.allocate(0, VA, mib * MIB, VRAM).err(),
            began.elapsed(),
        )
    };
    // These are wiped after 0.2 and 20.2 seconds.
    for mib in [2, 200] {
        process
            .free(process.allocate(0, VA, mib * MIB, VRAM).unwrap().handle)
            .unwrap();
    }
    for (mib, error, least_millis, used) in [
        (246, Some(Errno::ENOMEM), 0, 206),
        (42, None, 0, 248),
        (2, None, 200, 248),
    ] {
        let (result, took) = timed(mib);
        assert_eq!((result, process.card(0, "vram_used") / MIB), (error, used));
        assert!(
            (least_millis..20_000).contains(&took.as_millis()),
            "{took:?}"
        );
    }
}

#[test]
fn host_ram_is_not_wiped() {
    let process = Process::on(
        "untidy.wipe-rate = '1 MiB/s'\n[gpu]\nchip = 'gfx1035'\nvram = '512 MiB'\nvram-in-host-ram = true",
    );
    let figures = || ["vram_used", "gtt_used"].map(|name| process.card(0, name));
    let before = figures();
    process
        .free(process.allocate(0, VA, GIB, VRAM).unwrap().handle)
        .unwrap();
    assert_eq!(figures(), before);
}

#[test]
fn the_untidy_profile_has_quiet_counters_and_takes_two_seconds_to_wipe_8_gib() {
    let process = Process::on("untidy");
    assert_eq!(process.process_vram(0), Err(Errno::ENOENT));
    assert_eq!(process.watch(|| process.available(0)).len(), 1);
    assert!(process.watch(|| process.card(0, "vram_used")).len() > 25);
    process.set_clock(1000);
    process
        .free(process.allocate(0, VA, 8 * GIB, VRAM).unwrap().handle)
        .unwrap();
    for (millis, gib) in [(3000, 8), (3100, 0)] {
        process.set_clock(millis);
        assert_eq!(process.card(0, "vram_used") / GIB, gib);
    }
}
