//! No request and no packet, however malformed, makes the driver panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

use proptest::prelude::*;

use super::host::GaveUp;
use super::queues::RING;
use super::{ARRAY, Process, seeded};
use crate::driver::abi::kfd::{alloc_flags, queue_type};
use crate::driver::kernel::GpuIndex;
use crate::driver::{Caller, PAGE};
use crate::{CANNOT_EMULATE_EXIT_CODE, Call, KERNEL_DISPATCH_EXIT_CODE};

/// Mostly values that get past the first check: ids, handles, addresses, flags and extremes.
fn word() -> impl Strategy<Value = u64> {
    let id = u64::from(GpuIndex(0).id());
    let half = || {
        prop_oneof![
            0..10u64,
            Just(id),
            Just(PAGE),
            Just(0xffff_ffff),
            (0..32).prop_map(|n| 1u64 << n)
        ]
    };
    prop_oneof![
        4 => (half(), half()).prop_map(|(low, high)| high << 32 | low),
        2 => prop::sample::select(vec![0, PAGE, ARRAY, RING, RING + PAGE, u64::MAX, u64::MAX - PAGE + 1]),
        1 => (0..64).prop_map(|n| 1u64 << n),
        1 => any::<u64>(),
    ]
}

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn requests(requests in prop::collection::vec(
        (prop::sample::select(Call::ALL), prop::collection::vec(word(), 0..14)), 0..64,
    )) {
        let process = Process::with_queue("tiny", queue_type::SDMA);
        let buffer = process.allocate(0, RING << 1, PAGE, alloc_flags::VRAM).unwrap();
        let dmabuf = process.export(buffer.handle).unwrap();
        for (call, mut words) in requests {
            match (call, &mut words[..]) {
                (Call::Mmap, &mut [offset, length, ..]) => {
                    for fd in [process.kfd, process.render[0], dmabuf] {
                        _ = process.mmap(fd, offset, length, 1 << 40);
                    }
                }
                // The timeout, which would make the test sleep.
                (Call::WaitEvents, [_, _, timeout, ..]) => *timeout = 0,
                _ => {}
            }
            process.host.state().log.clear();
            _ = process.raw(&mut Caller::default(), call, &mut bytes(&words));
            prop_assert_eq!(process.host.state().log.lines().count(), 1);
        }
    }

    #[test]
    fn packets(
        kind in 0..=2u32,
        header in prop::sample::select(&[0u64, 1, 2, 3, 5, 6, 0x401, 0x8000_0008, 0x5e00_000a, 11, 0x20d, 0x2_0000]),
        words in prop::collection::vec(word(), 16),
        doorbell in word(),
    ) {
        let process = Process::with_queue("tiny", kind);
        let ring = [&bytes(&[header])[..4], &bytes(&words)].concat();
        process.submit(&ring, doorbell);
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| process.driver.lock().run_queues())) {
            let GaveUp(exit_code, message) = *panic.downcast().expect("it refused, and did not panic");
            if exit_code == KERNEL_DISPATCH_EXIT_CODE {
                prop_assert!(kind == queue_type::COMPUTE_AQL && message.contains("GPU kernel"));
            } else {
                prop_assert!(exit_code == CANNOT_EMULATE_EXIT_CODE && message.contains(" packet 0x"));
            }
        }
    }
}
