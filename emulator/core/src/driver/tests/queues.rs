//! Queues, and the engines behind them.

use super::Process;
use crate::driver::abi::kfd::{CreateQueue, Id, alloc_flags, queue_type};
use crate::driver::kernel::GpuIndex;
use crate::driver::{Host, Location, PAGE};
use crate::{Call, Kernels};

pub const RING: u64 = 1 << 32;

impl Process {
    /// A process with a queue of `kind`, whose ring is the page at [`RING`].
    pub fn with_queue(profile: &str, kind: u32) -> Self {
        let process = Self::on(profile);
        for va in [RING, RING + PAGE] {
            let handle = process
                .allocate(0, va, PAGE, alloc_flags::USERPTR)
                .unwrap()
                .handle;
            process.page_table(Call::MapMemoryToGpu, handle, 0).unwrap();
        }
        let queue = CreateQueue {
            ring: RING,
            read_pointer: RING + PAGE,
            write_pointer: RING + PAGE + 8,
            ring_size: PAGE as u32,
            gpu_id: GpuIndex(0).id(),
            kind,
            percentage: 100,
            save_area_size: u32::MAX,
            control_stack_size: 0x7000,
            ..Default::default()
        };
        process.call(Call::CreateQueue, queue).unwrap();
        process
    }

    pub fn submit(&self, packets: &[u8], doorbell: u64) {
        self.host.write(Location::Process(RING), packets).unwrap();
        let page = Location::Storage(self.driver.lock().doorbell_offset(GpuIndex(0)));
        self.host.write(page, &doorbell.to_le_bytes()).unwrap();
    }
}

#[test]
fn a_dead_copy_engine_stops_only_sdma_queues() {
    let nop = [0; 4];
    // A barrier with nothing to wait for, and then a packet that is not yet written.
    let barrier = [&[3][..], &[0; 63], &[1]].concat();
    for (dead, kind, packets, read_index) in [
        (false, queue_type::SDMA, &nop[..], 4),
        (true, queue_type::SDMA, &nop, 0),
        (true, queue_type::COMPUTE_AQL, &barrier, 1),
    ] {
        let profile =
            format!("untidy.dead-copy-engine = {dead}\n[gpu]\nchip = 'gfx1030'\nvram = '1 GiB'");
        let process = Process::with_queue(&profile, kind);
        process.submit(packets, 4);
        process.driver.lock().run_queues();
        assert_eq!(process.host.load(RING + PAGE), Ok(read_index));
        process.call(Call::DestroyQueue, Id::default()).unwrap();
    }
}

/// The runtime's part is played here, as `AqlQueue`'s handler plays it.
#[test]
fn a_kernel_waits_for_its_scratch_and_gives_a_loan_back() {
    let [read_index, lane_bytes, signal, descriptor] =
        [0, 48, 1024, 2048].map(|it| RING + PAGE + it);
    let process = Process::with_queue("tiny", queue_type::COMPUTE_AQL);
    process.driver.lock().kernels = Kernels::Skip;
    let store = |address, word: u64| process.host.update(address, &|_| word).unwrap();
    let turn = || {
        process.driver.lock().run_queues();
        [read_index, signal + 8].map(|address| process.host.load(address).unwrap())
    };
    store(read_index + 64, signal);
    store(descriptor + 56, 1 << 10);
    let packets = [2, 0, 0, 100, descriptor, 0, 0, 0, 1].map(u64::to_le_bytes);
    process.submit(packets.as_flattened(), 0);

    // A wave of 32 lanes needs half of what one of 64 would.
    for offered in [0, 49] {
        store(lane_bytes, offered);
        store(signal + 8, 0);
        assert_eq!([turn(), turn()], [[0, 0x400]; 2]);
    }
    let use_once = 1 << 36;
    store(lane_bytes, use_once | 50);
    assert_eq!(turn(), [0, 0x400]);
    store(signal + 8, 0);
    assert_eq!([turn(), turn()], [[0, 0x200]; 2]);
    store(signal + 8, 0);
    assert_eq!(turn(), [0, 0]);
    store(lane_bytes, 0);
    assert_eq!(turn(), [1, 0]);
}
