//! Calls that begin and end an object's life.

use hsa_stress_scenario::{Kind, Name, Op, Size, Status, Step, op};

use super::Translator;
use super::operand::Operand;
use crate::entry::{Ending, OUT_OF_MEMORY};
use crate::notes::Note;
use crate::objects::Object;

/// The address in the table of an object whose call failed or never returned.
pub(super) const NULL: u64 = 0;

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
        let op = op(self.table(kind).insert(address, size).name.clone());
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

    /// A call that makes an object from another. Several such objects may have one `address`, and a
    /// failure is expected again, whatever its status.
    pub(super) fn derive(
        &mut self,
        kind: Kind,
        address: u64,
        size: u64,
        ending: Ending,
        op: impl FnOnce(Name) -> Op,
    ) {
        let op = op(self.table(kind).insert(address, size).name.clone());
        if ending.is_failure() {
            self.table(kind).remove(address);
        }
        self.push(op, ending);
    }

    /// A call that frees, releases, unmaps, unreserves or closes an object.
    pub(super) fn destroy(
        &mut self,
        kind: Kind,
        address: u64,
        size: Option<u64>,
        ending: Ending,
    ) -> Result<(), Note> {
        let operand = self.whole_operand(kind, address, ending)?;
        let size = size.filter(|&size| size != operand.size).map(Size::bytes);
        let op = kind.undo(operand.name, None, size);
        if operand.is_wrong && op.row().trusts_operands {
            return Err(Note::Undefined);
        }
        self.push(op, ending);
        if !ending.is_failure() {
            self.forget(kind, address);
        }
        Ok(())
    }

    /// The object that starts at `address`, for a step that has no `offset`.
    pub(super) fn whole_operand(
        &mut self,
        kind: Kind,
        address: u64,
        ending: Ending,
    ) -> Result<Operand, Note> {
        let operand = self.operand(kind, address, ending);
        operand.and_then(|it| (it.offset == 0).then_some(it).ok_or(Note::UnknownObject))
    }

    /// Ends an object with no step, and what ends with it.
    pub(super) fn forget(&mut self, kind: Kind, address: u64) -> Option<Object> {
        // No call of the application's made or freed the pages that stand for its own.
        let object = match self.is_exact() && kind != Kind::Pages && address != NULL {
            true => self.table(kind).remove_to_tombstone(address),
            false => self.table(kind).remove(address),
        }?;
        self.withdraw(&object);
        match kind {
            Kind::Block => while self.forget(Kind::IpcHandle, address).is_some() {},
            Kind::Reservation => self.unmap_managed(address, object.end()),
            _ => {}
        }
        Some(object)
    }

    /// Unlocks and destroys an object, where the trace has no call of its own for that.
    pub(super) fn tear_down(&mut self, kind: Kind, address: u64) {
        if let Some(object) = self.forget(kind, address) {
            let name = object.name.all();
            for _ in object.locks {
                self.push(Op::Unlock(op::On { name: name.clone() }), Ending::Succeeded);
            }
            self.push(kind.undo(name, None, None), Ending::Succeeded);
        }
    }

    fn addresses(&mut self, kind: Kind) -> Vec<u64> {
        self.table(kind).all().map(|it| it.address).collect()
    }

    pub(super) fn tear_down_all(&mut self) {
        let mut kinds = Kind::ALL.to_vec();
        kinds.sort_by_key(|kind| kind.teardown_rank());
        for kind in kinds {
            for address in self.addresses(kind) {
                self.tear_down(kind, address);
            }
        }
    }

    /// The runtime has been shut down, with whatever was alive, and started again.
    pub(super) fn restart(&mut self, process: u32) {
        let keep = (self.held_by(process) > 0).then_some(true);
        self.push(
            Op::Reinit(op::Reinit { keep, unload: None }),
            Ending::Succeeded,
        );
        self.table(Kind::Pages)
            .all()
            .for_each(|it| it.locks.clear());
        for &kind in Kind::ALL.iter().filter(|kind| !kind.outlives_runtime()) {
            for address in self.addresses(kind) {
                self.forget(kind, address);
            }
        }
    }
}
