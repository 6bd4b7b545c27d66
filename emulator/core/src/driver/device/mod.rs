//! What the processes of one machine share: the budgets, the buffers, and who holds them.
//!
//! No process is in charge, and any may be killed between two instructions. So all of it lies in
//! shared memory and changes only in a [`Transaction`], which the next process undoes if its author
//! died. Nor is anyone told of a death or of a dmabuf's last `close`. Each process and each dmabuf
//! has a [`Token`], and whoever needs a figure first [reaps](Transaction::reap) those that are gone.

mod budget;
mod layout;
mod neighbour;
mod objects;
mod processes;
mod record;
mod returning;
mod transaction;
mod usage;

use std::sync::Arc;
use std::time::Duration;

pub(super) use budget::Budgets;
use budget::Charge;
pub use layout::SHARED_WORDS;
pub(super) use objects::{BufferInfo, Kind};
pub(super) use processes::{ProcessId, ProcessUsage};
pub(super) use transaction::Transaction;
#[cfg(test)]
pub(super) use transaction::WRITES_UNTIL_KILLED;

use super::{Fd, Host, Result, Token};

/// One process's way to the device.
#[derive(Clone)]
pub(super) struct Device {
    host: Arc<dyn Host>,
    pub budgets: Budgets,
    pub process: ProcessId,
    reaped_at: Duration,
}

impl Device {
    /// Adds the calling process to the device.
    pub fn join(host: Arc<dyn Host>, budgets: Budgets) -> Result<Self> {
        let token = layout::new_token(host.shared_memory(), 0);
        host.keep_for_life(host.open_token(token, true)?)?;
        let mut device = Self {
            process: ProcessId::unlisted(token),
            reaped_at: Duration::ZERO,
            budgets,
            host,
        };
        device.process = device.transaction(|shared| {
            shared.boot();
            shared.add_process(token)
        })?;
        Ok(device)
    }

    /// Adds a process that is about to be forked, and that holds `objects` from the start. It lives
    /// for as long as the descriptor does.
    pub fn add_child(&mut self, objects: impl Iterator<Item = Token>) -> Result<(ProcessId, Fd)> {
        let token = layout::new_token(self.host.shared_memory(), 0);
        let fd = self.host.open_token(token, true)?;
        let child = self.transaction(|shared| {
            let child = shared.add_process(token)?;
            for object in objects {
                shared.hold(object, child);
                shared.commit();
            }
            Ok(child)
        });
        let child = child.inspect_err(|_| self.host.close(fd))?;
        Ok((child, fd))
    }

    /// Runs `work` while no other process can see or change what is shared.
    pub fn transaction<T>(&mut self, work: impl FnOnce(&mut Transaction<'_>) -> T) -> T {
        let mut transaction = Transaction::begin(
            &*self.host,
            &mut self.budgets,
            self.process,
            &mut self.reaped_at,
        );
        let result = work(&mut transaction);
        transaction.end();
        result
    }

    /// Reads figures that leave out whatever has gone unannounced.
    pub fn read<T>(&mut self, read: impl FnOnce(&mut Transaction<'_>) -> T) -> T {
        self.transaction(|shared| {
            shared.reap();
            shared.settle();
            read(shared)
        })
    }
}

impl Transaction<'_> {
    /// Gives back what dead processes held, and each buffer whose last dmabuf has been closed.
    pub fn reap(&mut self) {
        self.reap_processes();
        self.reap_dmabufs();
        *self.reaped_at = self.now;
    }
}
