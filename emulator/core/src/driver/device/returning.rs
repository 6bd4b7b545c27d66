//! Freed memory on its way back.
//!
//! It passes two stages, either of which may take no time. First the buffer's last reference goes
//! late, and until then it counts everywhere. Then KFD's budgets have it back, but VRAM stays with
//! TTM until it is wiped. A GPU wipes one buffer at a time.

use std::time::Duration;

use super::layout::Word;
use super::layout::device::{LATE, WIPING, WIPING_BYTES, WIPING_UNTIL};
use super::layout::record::{BYTES, DUE_NANOS};
use super::record::Record;
use super::{Kind, Transaction};
use crate::driver::kernel::GpuIndex;

impl Transaction<'_> {
    /// Sends a buffer that nothing refers to on its way.
    pub(super) fn give_back(&mut self, record: Record) {
        let delay = self.budgets.profile.untidy.late_free;
        if delay.is_zero() || !matches!(self.buffer_info(record).kind, Kind::Vram | Kind::Gtt) {
            self.uncharge_buffer(record, self.now);
        } else {
            self.enqueue(LATE, record, self.now + delay);
        }
    }

    /// The budgets have a buffer back before its wipe begins. Only a GPU's own memory is wiped.
    fn uncharge_buffer(&mut self, record: Record, time: Duration) {
        let buffer = self.buffer_info(record);
        let (gpu, profile) = (buffer.gpu, &self.budgets.profile);
        let rate = profile.untidy.wipe_bytes_per_second;
        if buffer.kind == Kind::Vram && rate > 0 && !profile.vram_in_host_ram {
            let takes = Duration::from_secs_f64(buffer.bytes as f64 / rate as f64);
            let wiped = self.time(WIPING_UNTIL.of(gpu)).max(time) + takes;
            self.set_time(WIPING_UNTIL.of(gpu), wiped);
            self.add(WIPING_BYTES.of(gpu), buffer.bytes);
            self.enqueue(WIPING.of(gpu), record, wiped);
        } else {
            self.free_record(record);
        }
        self.uncharge(buffer.kind.charge(gpu, buffer.bytes));
    }

    /// Finishes whatever is due by now.
    pub(super) fn settle(&mut self) {
        while let Some((record, due)) = self.dequeue(LATE, self.now) {
            self.uncharge_buffer(record, due);
            self.commit();
        }
        for gpu in GpuIndex::all(&self.budgets.profile) {
            while self.finish_wipe(gpu, self.now).is_some() {}
        }
    }

    /// Gives the budgets all that is late.
    pub(super) fn hurry(&mut self) {
        while let Some((record, _)) = self.dequeue(LATE, Duration::MAX) {
            self.uncharge_buffer(record, self.now);
            self.commit();
        }
    }

    /// Gives up buffers until at most `bytes` is left to wipe, and says when they will be wiped.
    pub(super) fn reduce_wipes_to(&mut self, gpu: GpuIndex, bytes: u64) -> Duration {
        let mut wiped = Duration::ZERO;
        while self.get(WIPING_BYTES.of(gpu)) > bytes
            && let Some(due) = self.finish_wipe(gpu, Duration::MAX)
        {
            wiped = due;
        }
        wiped
    }

    fn finish_wipe(&mut self, gpu: GpuIndex, time: Duration) -> Option<Duration> {
        let (record, due) = self.dequeue(WIPING.of(gpu), time)?;
        self.subtract(WIPING_BYTES.of(gpu), self.get(record.field(BYTES)));
        self.free_record(record);
        self.commit();
        Some(due)
    }

    fn enqueue(&mut self, list: Word, record: Record, due: Duration) {
        self.set_time(record.field(DUE_NANOS), due);
        self.append(list, record);
    }

    /// The first record of a list and when it is due, if that is no later than `time`.
    fn dequeue(&mut self, list: Word, time: Duration) -> Option<(Record, Duration)> {
        let record = self.first(list)?;
        let due = Some(self.time(record.field(DUE_NANOS))).filter(|&due| due <= time)?;
        self.unlink(list, record);
        Some((record, due))
    }
}
