//! Tells how long the machine has kept a call's other threads from running.
//!
//! A call may sleep on a lock while the thread that holds it waits for a CPU. ROCr holds one, for
//! instance, for as long as it spins for a fill. The caller's own figures show none of that wait.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hsa_stress_model::lock;
use hsa_stress_protocol::schedstat::Schedstat;

/// How long a baseline serves. A shorter call could not be told from what came before it.
pub const RESOLUTION_NS: u64 = 100_000_000;
/// Among many threads it serves this long for each, so that reading them all stays cheap.
const SERVES_NS_PER_THREAD: u64 = 1_000_000;

/// The scheduler's figures for every thread of the process, at one time.
pub struct Baseline {
    threads: BTreeMap<i32, Schedstat>,
}

impl Baseline {
    /// The latest one. The first thread to find it too old takes the next, and no other waits for that.
    pub fn latest(now_ns: u64) -> Option<Arc<Self>> {
        static LATEST: Mutex<Option<Arc<Baseline>>> = Mutex::new(None);
        static EXPIRES_NS: AtomicU64 = AtomicU64::new(0);
        let claim = |expires_ns| (expires_ns <= now_ns).then_some(u64::MAX);
        if EXPIRES_NS.try_update(Relaxed, Relaxed, claim).is_ok() {
            let threads = own_threads();
            let serves_ns = RESOLUTION_NS.max(threads.len() as u64 * SERVES_NS_PER_THREAD);
            *lock(&LATEST) = Some(Arc::new(Self { threads }));
            EXPIRES_NS.store(now_ns + serves_ns, Relaxed);
        }
        lock(&LATEST).clone()
    }

    /// How long the threads but those in `except` have been starved since.
    pub fn starvation(&self, except: [i32; 2]) -> Duration {
        let threads = own_threads().into_iter();
        let since = |(id, now): (i32, Schedstat)| {
            let before = self.threads.get(&id).copied().unwrap_or_default();
            Schedstat {
                run_time: now.run_time.saturating_sub(before.run_time),
                run_delay: now.run_delay.saturating_sub(before.run_delay),
            }
        };
        let others = threads.filter(|(id, _)| !except.contains(id));
        starvation(&Vec::from_iter(others.map(since)))
    }
}

fn own_threads() -> BTreeMap<i32, Schedstat> {
    Schedstat::of_process("/proc/self".as_ref())
}

/// How long each thread waited while none of them ran. The waits add up, as they may take a lock in turn.
fn starvation(threads: &[Schedstat]) -> Duration {
    let ran = threads.iter().map(|it| it.run_time).sum();
    let waits = threads.iter().map(|it| it.run_delay.saturating_sub(ran));
    waits.sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn starved_ms(threads: &[(u64, u64)]) -> u128 {
        let thread = |&(ran, waited): &(u64, u64)| Schedstat {
            run_time: Duration::from_millis(ran),
            run_delay: Duration::from_millis(waited),
        };
        starvation(&Vec::from_iter(threads.iter().map(thread))).as_millis()
    }

    #[test]
    fn threads_that_only_wait_for_each_other_are_not_starved() {
        assert_eq!(starved_ms(&[(125, 875); 8]), 0);
    }

    #[test]
    fn threads_that_are_starved_in_turn_add_up() {
        assert_eq!(starved_ms(&[(5, 2000), (5, 3000), (0, 0)]), 4980);
    }
}
