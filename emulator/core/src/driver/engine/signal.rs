//! ROCr's signals, as the command processor sees them: `amd_signal_t`.

use super::bus::{Bus, Outcome};

const VALUE: u64 = 8;
const MAILBOX: u64 = 16;
const EVENT_ID: u64 = 24;
const START_TIME: u64 = 32;
const END_TIME: u64 = 40;

/// The address of a signal.
#[derive(Clone, Copy)]
pub(super) struct Signal(pub u64);

impl Signal {
    fn field(self, offset: u64) -> u64 {
        self.0.wrapping_add(offset)
    }

    pub fn value(self, bus: &Bus<'_>) -> Outcome<u64> {
        bus.load(self.field(VALUE))
    }

    /// Changes its value, and wakes whoever sleeps on it.
    pub fn update(self, bus: &mut Bus<'_>, change: impl Fn(u64) -> u64) -> Outcome {
        // Once the value changes, the program may destroy the signal.
        let mailbox = bus.load(self.field(MAILBOX))?;
        let event = bus.load_u32(self.field(EVENT_ID))?;
        bus.update(self.field(VALUE), change)?;
        if mailbox != 0 {
            bus.store(mailbox, event.into())?;
            bus.kernel.interrupt(event);
        }
        Ok(())
    }

    /// Records that its packet began and ended just now.
    pub fn stamp(self, bus: &Bus<'_>) -> Outcome {
        bus.store(self.field(START_TIME), bus.timestamp())?;
        bus.store(self.field(END_TIME), bus.timestamp())
    }
}
