//! Calls that begin and end an object's life.

use hsa_stress_scenario::{Kind, Name, Op, Size, Status, Step, op};

use super::Translator;
use crate::entry::Ending;
use crate::notes::Note;

/// How a request fails for want of memory: it is above what is free, or above the pool's size.
const OUT_OF_MEMORY: [Status; 2] = [Status::OUT_OF_RESOURCES, Status::INVALID_ALLOCATION];

/// The address in the table of an object whose call failed or never returned.
const NULL: u64 = 0;

impl Translator {
    /// A call that creates an object at `address`.
    pub(super) fn create(
        &mut self,
        kind: Kind,
        address: u64,
        size: u64,
        ending: Ending,
        op: impl FnOnce(Name) -> Op,
    ) {
        let address = if ending == Ending::Succeeded {
            address
        } else {
            NULL
        };
        if address != NULL && self.table(kind).get(address).is_some() {
            self.notes.count(Note::ReusedAddress);
            self.tear_down(kind, address);
        }
        let op = op(self.table(kind).insert(address, size));
        let (note, recorded) = match ending {
            Ending::Succeeded | Ending::Never => return self.push(op, ending),
            Ending::Failed(Some(status)) if !OUT_OF_MEMORY.contains(&status) => {
                self.table(kind).remove(NULL);
                return self.push(op, ending);
            }
            Ending::Failed(Some(status)) => (Note::OutOfMemory, status),
            Ending::Failed(None) => (Note::FailedWithoutStatus, Status::INVALID_ARGUMENT),
        };
        self.notes.count(note);
        // Another machine may have room. The application went on without the object, so the
        // replay does too.
        let others = OUT_OF_MEMORY.into_iter().chain([Status::SUCCESS]);
        let mut allowed = vec![recorded];
        allowed.extend(others.filter(|&status| status != recorded));
        self.steps.push(Step {
            expect: Some(allowed.into()),
            ..op.into()
        });
        self.tear_down(kind, NULL);
    }

    /// A call that frees, releases, unmaps or unreserves an object.
    pub(super) fn destroy(
        &mut self,
        kind: Kind,
        address: u64,
        size: Option<u64>,
        ending: Ending,
    ) -> Result<(), Note> {
        let object = self.get(kind, address)?;
        let size = size.filter(|&size| size != object.size).map(Size::bytes);
        let op = kind.undo(object.name.all(), None, size);
        self.push(op, ending);
        if !matches!(ending, Ending::Failed(_)) {
            self.table(kind).remove(address);
        }
        Ok(())
    }

    /// Unlocks and destroys an object, where the trace has no call of its own for that.
    pub(super) fn tear_down(&mut self, kind: Kind, address: u64) {
        if let Some(object) = self.table(kind).remove(address) {
            let name = object.name.all();
            for _ in 0..object.locks {
                self.push(Op::Unlock(op::On { name: name.clone() }), Ending::Succeeded);
            }
            self.push(kind.undo(name, None, None), Ending::Succeeded);
        }
    }

    pub(super) fn tear_down_all(&mut self) {
        let mut kinds = Kind::ALL.to_vec();
        kinds.sort_by_key(|kind| kind.teardown_rank());
        for kind in kinds {
            while let Some(address) = self.table(kind).first() {
                self.tear_down(kind, address);
            }
        }
    }
}
