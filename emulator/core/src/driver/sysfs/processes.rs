//! KFD's directory for each process that has opened `/dev/kfd`.
//!
//! Linux names it by the PID that the host knows. A process in a container therefore finds itself
//! under a number that it cannot ask for, among the machine's other processes.

use super::{Counter, KFD, Node};
use crate::driver::kernel::{GpuIndex, Kernel};
use crate::driver::memory::Charge;
use crate::profile::Linux;

/// The processes of a shared machine, in the order of their PIDs.
#[derive(Clone, Copy)]
enum Process {
    /// It has opened the device and holds nothing, like ours at first.
    Monitor = 1,
    Neighbour,
    Ours,
    /// It holds [`IDLE_JOB_BYTES`] on each GPU.
    IdleJob,
}

const IDLE_JOB_BYTES: u64 = 6 << 20;
const PID_LIMIT: u32 = 1 << 22;
const FIRST_PASID: u32 = 1 << 15;

impl Kernel {
    pub fn add_own_process(&mut self) {
        self.add_process(Process::Ours, |_, gpu| {
            Node::Counter(Counter::ProcessVram(gpu))
        });
    }

    /// Adds the processes with which a container shares the machine.
    pub fn add_other_processes(&mut self) {
        if !self.profile.untidy.container {
            return;
        }
        self.add_process(Process::Monitor, |_, _| Node::Text("0\n".into()));
        self.add_process(Process::IdleJob, |kernel, gpu| {
            let granted = kernel.reserve(Charge::Vram(gpu, IDLE_JOB_BYTES));
            Node::Text(format!("{}\n", granted.map_or(0, |()| IDLE_JOB_BYTES)))
        });
        if self.profile.untidy.neighbour_bytes > 0 {
            self.add_process(Process::Neighbour, |_, gpu| {
                Node::Counter(Counter::NeighbourVram(gpu))
            });
        }
    }

    /// In a container these differ from run to run, and none is what `getpid` gives.
    fn host_pid(&self, process: Process) -> u32 {
        let pid = self.host.pid();
        if self.profile.untidy.container {
            1 + (pid + 100_003 * process as u32) % (PID_LIMIT - 1)
        } else {
            pid
        }
    }

    fn add_process(&mut self, process: Process, vram: fn(&mut Self, GpuIndex) -> Node) {
        if !self.profile.untidy.per_process_counter {
            return;
        }
        let directory = format!("{KFD}/proc/{}", self.host_pid(process));
        let pasid = match self.profile.linux() {
            Linux::V6_12 => FIRST_PASID + process as u32,
            Linux::V7_2 => 0,
        };
        self.tree.text(format!("{directory}/pasid"), pasid);
        self.tree
            .add(format!("{directory}/queues"), Node::Directory);
        for gpu in GpuIndex::all(&self.profile) {
            let (id, vram) = (gpu.id(), vram(self, gpu));
            self.tree.add(format!("{directory}/vram_{id}"), vram);
            self.tree.text(format!("{directory}/sdma_{id}"), 0);
            self.tree
                .text(format!("{directory}/stats_{id}/cu_occupancy"), 0);
        }
    }
}
