//! ROCr's tables of functions, which its `hsa_api_trace.h` declares in C++.
//!
//! A table is a version followed by function pointers. Within a major version it only grows, so
//! a function is known by its position.

use std::ffi::c_void;

#[repr(C)]
struct Version {
    major: u32,
    /// The size of the table, with this header. ROCr calls it the minor version.
    size_bytes: u32,
    _step: u32,
    _reserved: u32,
}

/// The start of `HsaApiTable`, which is the same in every release.
#[repr(C)]
pub(crate) struct ApiTable {
    _version: Version,
    core: *mut Version,
    amd: *mut Version,
}

/// A function's table, and its position in major version 2 of that table.
#[derive(Clone, Copy)]
pub(crate) enum Position {
    Core(usize),
    Amd(usize),
}

/// Where version 2 of the AMD table put two new functions, moving those after them.
const INSERTED_AT: usize = 16;
/// The length of the AMD table in ROCm 5.2. Longer tables of version 1 differ among themselves
/// after [`INSERTED_AT`].
const OLDEST_AMD_LENGTH: usize = 48;

/// The two tables that hold memory calls.
pub(crate) struct Tables {
    core: Table,
    amd: Table,
}

struct Table {
    major: u32,
    functions: *mut *mut c_void,
    length: usize,
}

impl Table {
    /// # Safety
    /// `header` must start one of ROCr's tables.
    unsafe fn new(header: *mut Version) -> Option<Self> {
        // SAFETY: every table starts with its version.
        let version = unsafe { header.as_ref() }?;
        let bytes = (version.size_bytes as usize).checked_sub(size_of::<Version>())?;
        matches!(version.major, 1 | 2).then_some(Self {
            major: version.major,
            functions: header.wrapping_add(1).cast(),
            length: bytes / size_of::<*mut c_void>(),
        })
    }
}

impl Tables {
    /// Finds the tables, if their versions are known.
    ///
    /// # Safety
    /// `root` must be ROCr's table, and no other thread may use it while the result lives.
    pub(crate) unsafe fn new(root: *const ApiTable) -> Option<Self> {
        // SAFETY: ROCr's table points to its core and AMD tables.
        unsafe {
            Some(Self {
                core: Table::new((*root).core)?,
                amd: Table::new((*root).amd)?,
            })
        }
    }

    fn slot(&self, position: Position) -> Option<*mut *mut c_void> {
        let (table, index) = match position {
            Position::Core(index) => (&self.core, index),
            Position::Amd(index) if self.amd.major == 2 || index < INSERTED_AT => {
                (&self.amd, index)
            }
            Position::Amd(index)
                if self.amd.length == OLDEST_AMD_LENGTH && index >= INSERTED_AT + 2 =>
            {
                (&self.amd, index - 2)
            }
            Position::Amd(_) => return None,
        };
        (index < table.length).then(|| table.functions.wrapping_add(index))
    }

    /// The function at `position`, if this release has it.
    pub(crate) fn get(&self, position: Position) -> Option<*mut c_void> {
        // SAFETY: `slot` stays within the table's own size.
        let function = unsafe { self.slot(position)?.read() };
        (!function.is_null()).then_some(function)
    }

    /// Replaces the function at `position`, if this release has it.
    ///
    /// # Safety
    /// `function` must have the type of the one that it replaces.
    pub(crate) unsafe fn set(&self, position: Position, function: *mut c_void) {
        if let Some(slot) = self.slot(position) {
            // SAFETY: the slot is within the table, which is ours alone while `self` lives.
            unsafe { slot.write(function) };
        }
    }
}
