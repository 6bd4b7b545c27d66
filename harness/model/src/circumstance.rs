//! What else held when a finding was made, and how a control run avoids it.

use hsa_stress_scenario::{Call, keywords};

keywords! {
    /// Something that holds for a finding. It is no part of the signature, so that a shrinker may
    /// take it away, but a known failure can insist on it.
    pub enum Circumstance: "circumstance" {
        /// Several threads had run.
        Threads = "threads",
        /// An injected fault had failed a driver call.
        InjectedFault = "injected-fault",
        /// It had done so inside a call that gives something back.
        FailedReturn = "failed-return",
        /// Or inside `hsa_amd_vmem_map`.
        FailedMap = "failed-map",
        /// Or inside `hsa_amd_vmem_set_access`.
        FailedGrant = "failed-grant",
        /// The runtime had been restarted.
        Reinit = "reinit",
        /// The block's size is no multiple of what the runtime rounds it up to.
        OddSize = "odd-size",
        /// The agent at fault had been left out of a later `set-access`.
        Unlisted = "unlisted",
        /// The call covered several mappings.
        Span = "span",
        /// The CPU had been named in such a call.
        CpuSpan = "cpu-span",
        /// A GPU had been named in a `set-access` on another GPU's memory.
        PeerGrant = "peer-grant",
        /// The CPU had been given access to the mapping.
        CpuAccess = "cpu-access",
        /// The process's reservations and host memory came to more than the host can back.
        BeyondRam = "beyond-ram",
        /// Several threads had retained, exported, imported or asked about vmem handles, which
        /// ROCr does without a lock.
        RacingHandles = "racing-handles",
        /// Among those calls was a retain or an import. The others only read the table of handles.
        RacingUpdates = "racing-updates",
        /// Among those calls was a retain, which may lose a count.
        RacingRetains = "racing-retains",
        /// An imported block had been given back.
        AfterImport = "after-import",
        /// The call was given flags that its header reserves.
        ReservedFlags = "reserved-flags",
        /// The memory came back once the CPU mappings that earlier unmaps had left were removed.
        StaleMapping = "stale-mapping",
        /// No more is held than the padding of aligned, unregistered reservations, or the page tables of
        /// the mappings that followed.
        AlignedUnregistered = "aligned-unregistered",
        /// The runtime was started again on a machine with a GPU whose firmware cannot serve a debugger.
        NoDebugFirmware = "no-debug-firmware",
        /// A call had been given an object that was gone, or of a kind that it is not meant for.
        WrongObject = "wrong-object",
        /// No more is held than the blocks of which IPC handles were made.
        IpcExport = "ipc-export",
        /// The memory is a fragment that was freed while it was attached through IPC.
        FreedFragment = "freed-fragment",
        /// The block of which the IPC handle was made has been freed.
        FreedExport = "freed-export",
        /// The runtime had been stopped with objects alive.
        KeptObjects = "kept-objects",
        /// Its library had been unloaded.
        Unload = "unload",
        /// An injected fault had failed a driver call inside `hsa_init`.
        FailedStart = "failed-start",
        /// The call was given only part of an object.
        Part = "part",
        /// Several processes had run at once.
        Processes = "processes",
        /// The call was given another length than its object's.
        WrongLength = "wrong-length",
        /// IPC handles are made of dmabufs.
        DmabufIpc = "dmabuf-ipc",
        /// IPC handles are made in ROCr's legacy way, by requests of AMD's own driver.
        LegacyIpc = "legacy-ipc",
        /// No more is held than the buffers around the fragments of which such handles were made.
        IpcFragment = "ipc-fragment",
        /// A call that ends an import had been given an object that never was one.
        WrongUnmap = "wrong-unmap",
        /// A fragment had been freed after it was shared, in this run of the steps.
        AfterSharedFragment = "after-shared-fragment",
        /// No more is held than the blocks whose attach was refused.
        RefusedAttach = "refused-attach",
        /// One address had been locked with two sizes at once.
        TwoLockSizes = "two-lock-sizes",
        /// The call was given the first byte past a reservation that may have existed while it ran.
        AfterReservation = "after-reservation",
        /// The process died on a thread of the runtime's own.
        RuntimeThread = "runtime-thread",
        /// The block has 2 GiB or more.
        TwoGib = "two-gib",
        /// The call asked for the SVM attribute `GPU_EXEC`.
        GpuExec = "gpu-exec",
        /// An injected fault had failed a driver call inside a copy or a fill, which may make a queue.
        FailedCopy = "failed-copy",
        /// The runtime had been stopped while a thread of its own served IPC handles.
        IpcServer = "ipc-server",
        /// A fault at the start was aimed at the making of an event.
        RefusedEvent = "refused-event",
        /// It was aimed at the first event.
        RefusedFirstEvent = "refused-first-event",
        /// The call was made in a forked copy of a running runtime.
        Forked = "forked",
        /// A fault at the start was aimed at the allocation or mapping of memory.
        RefusedMemory = "refused-memory",
        /// Pages were still locked, without SVM, when the runtime was stopped.
        KeptLocks = "kept-locks",
        /// A mapping on which a `set-access` had named the CPU was alive when the runtime was stopped.
        KeptCpuGrant = "kept-cpu-grant",
        /// The GPU that owns the memory of the mapping or attached block has no access to it.
        OwnerWithoutAccess = "owner-without-access",
        /// A call that ends an import had been given an imported vmem handle.
        DetachedHandle = "detached-handle",
        /// A lock of a fragment of VRAM had worked.
        LockedFragment = "locked-fragment",
        /// A `set-access` had changed an agent on a mapping past its first, and left another out.
        UnlistedSpan = "unlisted-span",
        /// IPC handles had been made of fragments at two addresses.
        ExportedNeighbour = "exported-neighbour",
        /// A fill was given a mapping that the CPU may not write.
        CpuCannotWrite = "cpu-cannot-write",
        /// The call was given a freed fragment, whose buffer ROCr may have cached. If it asked for an IPC
        /// handle, that was of 2 MiB.
        CachedBuffer = "cached-buffer",
        /// `hsa_amd_ipc_memory_create` had been given a freed fragment, with a length of 2 MiB.
        ExportAfterFree = "export-after-free",
        /// Two threads had been making IPC handles of fragments at the same moment.
        RacingExports = "racing-exports",
    }
}

impl Circumstance {
    /// How a control run avoids it, if it is something that earlier steps did. That it came before a
    /// finding proves nothing: the finding must vanish without it. The others belong to one call.
    pub fn control(self) -> Option<&'static str> {
        Some(match self {
            Self::Threads => "with one call at a time",
            Self::RacingHandles => "with no call beside those on handles",
            Self::InjectedFault => "with no injected fault",
            Self::FailedReturn => "with no fault injected into a free",
            Self::FailedMap => "with no fault injected into a map",
            Self::FailedGrant => "with no fault injected into a grant",
            Self::Reinit => "with no restart",
            Self::CpuSpan => "with no grant to the CPU over several mappings",
            Self::UnlistedSpan => "with no grant over several mappings that leaves an agent out",
            Self::PeerGrant => "with no grant to a peer GPU",
            Self::AfterImport => "with no imported block",
            Self::AlignedUnregistered => "with no alignment of an unregistered reservation",
            Self::WrongObject => "with no call on a wrong object",
            Self::IpcExport | Self::DmabufIpc => "with no IPC handle",
            Self::IpcFragment => "with no IPC handle of a fragment",
            Self::ExportAfterFree => "with no IPC handle of a freed fragment's buffer",
            Self::WrongUnmap => "with no detach or unmap of what was never imported",
            Self::TwoLockSizes => "with no second lock of another size",
            Self::KeptObjects => "with nothing alive at a restart",
            Self::Unload => "with the library never unloaded",
            Self::FailedStart => "with no fault injected into a start",
            Self::FailedCopy => "with no fault injected into a copy or a fill",
            Self::IpcServer => "with the runtime never stopped",
            Self::Processes => "with one process at a time",
            Self::FreedFragment
            | Self::FreedExport
            | Self::Part
            | Self::RuntimeThread
            | Self::RefusedEvent
            | Self::RefusedFirstEvent
            | Self::RefusedMemory
            | Self::KeptLocks
            | Self::KeptCpuGrant
            | Self::RacingUpdates
            | Self::RacingRetains
            | Self::RacingExports
            | Self::OwnerWithoutAccess
            | Self::DetachedHandle
            | Self::LockedFragment
            | Self::ExportedNeighbour
            | Self::CpuCannotWrite
            | Self::CachedBuffer
            | Self::Forked
            | Self::AfterSharedFragment
            | Self::RefusedAttach
            | Self::AfterReservation
            | Self::LegacyIpc
            | Self::TwoGib
            | Self::WrongLength
            | Self::GpuExec
            | Self::OddSize
            | Self::Unlisted
            | Self::Span
            | Self::CpuAccess
            | Self::BeyondRam
            | Self::ReservedFlags
            | Self::StaleMapping
            | Self::NoDebugFirmware => return None,
        })
    }

    /// What a fault that is injected inside `call` brings about, beside [`Self::InjectedFault`].
    pub fn of_fault_in(call: Call) -> Option<Self> {
        match call {
            Call::Map => Some(Self::FailedMap),
            Call::SetAccess | Call::AllowAccess => Some(Self::FailedGrant),
            Call::Init => Some(Self::FailedStart),
            Call::AsyncCopy | Call::Copy | Call::Fill => Some(Self::FailedCopy),
            _ => call.gives_back().then_some(Self::FailedReturn),
        }
    }

    /// Whether it is the cause of a finding that has it, as shown by an experiment of the worker's.
    pub fn is_proven_cause(self) -> bool {
        self == Self::StaleMapping
    }

    /// Whether it comes of an injected fault.
    pub fn is_injected(self) -> bool {
        let is_of = |&call| Self::of_fault_in(call) == Some(self);
        self == Self::InjectedFault || Call::ALL.iter().any(is_of)
    }
}
