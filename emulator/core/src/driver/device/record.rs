//! The table of records, each of which describes an object, and the lists that link them.

use super::Transaction;
use super::layout::device::{FREE, RECORDS, RECORDS_USED};
use super::layout::record::{END, NEXT, PREVIOUS, TOKEN};
use super::layout::{self, Word};
use crate::Errno;
use crate::driver::{Result, Token};

/// A record, by its index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Record(pub usize);

impl Record {
    pub fn field(self, field: Word) -> Word {
        RECORDS.plus(self.0 * END.0 + field.0)
    }

    /// What a word holds to point here. 0 points nowhere.
    fn link(self) -> u64 {
        self.0 as u64 + 1
    }
}

/// A list is a ring of records, named by the word that points to its first.
impl Transaction<'_> {
    /// A record with a new token and no holder. Its other fields are stale.
    pub(super) fn new_record(&mut self) -> Result<(Record, Token)> {
        let record = match self.first(FREE) {
            Some(record) => {
                self.unlink(FREE, record);
                record
            }
            None => {
                let record = Record(self.get(RECORDS_USED) as usize);
                if record.field(END).0 > self.words.len() {
                    return Err(Errno::ENOMEM);
                }
                self.add(RECORDS_USED, 1);
                record
            }
        };
        let token = layout::new_token(self.words, record.0);
        self.set(record.field(TOKEN), token.0);
        Ok((record, token))
    }

    pub(super) fn free_record(&mut self, record: Record) {
        self.set(record.field(TOKEN), 0);
        self.append(FREE, record);
    }

    /// The record of an object, if that still exists.
    pub(super) fn find(&self, token: Token) -> Option<Record> {
        let record = Record(layout::index_in(token));
        let exists = token.0 != 0 && (record.0 as u64) < self.get(RECORDS_USED);
        (exists && self.get(record.field(TOKEN)) == token.0).then_some(record)
    }

    pub(super) fn first(&self, list: Word) -> Option<Record> {
        Some(Record(self.get(list).checked_sub(1)? as usize))
    }

    /// The record after this one, unless it is the last.
    pub(super) fn next(&self, list: Word, record: Record) -> Option<Record> {
        (self.first(record.field(NEXT))).filter(|&next| Some(next) != self.first(list))
    }

    fn join(&mut self, before: Record, after: Record) {
        self.set(before.field(NEXT), after.link());
        self.set(after.field(PREVIOUS), before.link());
    }

    fn neighbour_in_ring(&self, record: Record, direction: Word) -> Record {
        Record(self.get(record.field(direction)) as usize - 1)
    }

    pub(super) fn append(&mut self, list: Word, record: Record) {
        match self.first(list) {
            Some(first) => {
                self.join(self.neighbour_in_ring(first, PREVIOUS), record);
                self.join(record, first);
            }
            None => {
                self.join(record, record);
                self.set(list, record.link());
            }
        }
    }

    pub(super) fn unlink(&mut self, list: Word, record: Record) {
        let [before, after] = [PREVIOUS, NEXT].map(|way| self.neighbour_in_ring(record, way));
        self.join(before, after);
        if self.first(list) == Some(record) {
            self.set(list, if after == record { 0 } else { after.link() });
        }
    }
}
