//! KFD's directory for each process that has opened `/dev/kfd`.
//!
//! Linux names it by the PID that the host knows. A process in a container therefore finds itself
//! under a number that it cannot ask for, among the machine's other processes.

use super::{Counter, KFD, Node, Tree, View};
use crate::driver::kernel::{GpuIndex, Kernel};
use crate::profile::Linux;

/// The processes of a shared machine, in the order of their PIDs.
#[derive(Clone, Copy)]
enum Role {
    /// It has opened the device and holds nothing, like ours at first.
    Monitor = 1,
    Neighbour,
    /// Any real process.
    Ours,
    IdleJob,
}

const PID_LIMIT: u32 = 1 << 22;
const FIRST_PASID: u32 = 1 << 15;

impl Kernel {
    /// The tree, with as much of what changes as `path` may lead to.
    pub fn view(&mut self, path: &str) -> View<'_> {
        let mut changing = Tree::default();
        if self.profile.untidy.per_process_counter && path.split('/').any(|name| name == "proc") {
            self.add_processes(&mut changing);
        }
        View {
            fixed: &self.tree,
            changing,
        }
    }

    fn add_processes(&mut self, tree: &mut Tree) {
        let (first_pid, ours) =
            (self.device).read(|shared| (shared.first_pid(), shared.kfd_processes()));
        for (process, pid) in ours {
            let (pid, number) = (self.host_pid(pid, Role::Ours), process.index());
            let vram = |gpu| Node::Counter(Counter::ProcessVram(process, gpu));
            self.add_process(tree, pid, Role::IdleJob as u32 + 1 + number, &vram);
        }
        let untidy = &self.profile.untidy;
        if !untidy.container {
            return;
        }
        // The processes with which a container shares the machine.
        let mut add = |role, vram: &dyn Fn(GpuIndex) -> Node| {
            self.add_process(tree, self.host_pid(first_pid, role), role as u32, vram);
        };
        add(Role::Monitor, &|_| Node::Text("0\n".into()));
        let idle_bytes = self.device.budgets.idle_job_bytes();
        add(Role::IdleJob, &|_| Node::Text(format!("{idle_bytes}\n")));
        if untidy.neighbour_bytes > 0 {
            add(Role::Neighbour, &|gpu| {
                Node::Counter(Counter::NeighbourVram(gpu))
            });
        }
    }

    /// In a container these differ from run to run, and none is what `getpid` gives.
    fn host_pid(&self, pid: u32, role: Role) -> u32 {
        if self.profile.untidy.container {
            1 + (pid + 100_003 * role as u32) % (PID_LIMIT - 1)
        } else {
            pid
        }
    }

    fn add_process(&self, tree: &mut Tree, pid: u32, number: u32, vram: &dyn Fn(GpuIndex) -> Node) {
        let directory = format!("{KFD}/proc/{pid}");
        let pasid = match self.profile.linux() {
            Linux::V6_12 => FIRST_PASID + number,
            Linux::V7_2 => 0,
        };
        tree.text(format!("{directory}/pasid"), pasid);
        tree.add(format!("{directory}/queues"), Node::Directory);
        for gpu in GpuIndex::all(&self.profile) {
            let id = gpu.id();
            tree.add(format!("{directory}/vram_{id}"), vram(gpu));
            tree.text(format!("{directory}/sdma_{id}"), 0);
            tree.text(format!("{directory}/stats_{id}/cu_occupancy"), 0);
        }
    }
}
