//! The calls that a worker makes, by name.

keywords! {
    /// An HSA call, or one of the few things besides that can crash or hang a worker.
    pub enum Call: "call" {
        Load = "dlopen",
        CpuWrite = "cpu-write",
        CpuRead = "cpu-read",
        Exit = "exit",
        Unload = "dlclose",
        Fork = "fork",
        Init = "hsa_init",
        ShutDown = "hsa_shut_down",
        IterateAgents = "hsa_iterate_agents",
        AgentInfo = "hsa_agent_get_info",
        IterateRegions = "hsa_agent_iterate_regions",
        RegionInfo = "hsa_region_get_info",
        IteratePools = "hsa_amd_agent_iterate_memory_pools",
        PoolInfo = "hsa_amd_memory_pool_get_info",
        AgentPoolInfo = "hsa_amd_agent_memory_pool_get_info",
        RegionAllocate = "hsa_memory_allocate",
        RegionFree = "hsa_memory_free",
        PoolAllocate = "hsa_amd_memory_pool_allocate",
        PoolFree = "hsa_amd_memory_pool_free",
        AllowAccess = "hsa_amd_agents_allow_access",
        Lock = "hsa_amd_memory_lock",
        LockToPool = "hsa_amd_memory_lock_to_pool",
        Unlock = "hsa_amd_memory_unlock",
        Register = "hsa_memory_register",
        Deregister = "hsa_memory_deregister",
        AssignAgent = "hsa_memory_assign_agent",
        Fill = "hsa_amd_memory_fill",
        Copy = "hsa_memory_copy",
        AsyncCopy = "hsa_amd_memory_async_copy",
        SignalCreate = "hsa_signal_create",
        SignalDestroy = "hsa_signal_destroy",
        SignalWait = "hsa_signal_wait_scacquire",
        PointerInfo = "hsa_amd_pointer_info",
        SetUserData = "hsa_amd_pointer_info_set_userdata",
        Watch = "hsa_amd_register_deallocation_callback",
        Unwatch = "hsa_amd_deregister_deallocation_callback",
        Reserve = "hsa_amd_vmem_address_reserve",
        ReserveAligned = "hsa_amd_vmem_address_reserve_align",
        Unreserve = "hsa_amd_vmem_address_free",
        Create = "hsa_amd_vmem_handle_create",
        Release = "hsa_amd_vmem_handle_release",
        Map = "hsa_amd_vmem_map",
        Unmap = "hsa_amd_vmem_unmap",
        SetAccess = "hsa_amd_vmem_set_access",
        GetAccess = "hsa_amd_vmem_get_access",
        Retain = "hsa_amd_vmem_retain_alloc_handle",
        HandleProperties = "hsa_amd_vmem_get_alloc_properties_from_handle",
        ExportHandle = "hsa_amd_vmem_export_shareable_handle",
        ImportHandle = "hsa_amd_vmem_import_shareable_handle",
        ExportDmabuf = "hsa_amd_portable_export_dmabuf",
        ExportDmabufV2 = "hsa_amd_portable_export_dmabuf_v2",
        CloseDmabuf = "hsa_amd_portable_close_dmabuf",
        InteropMap = "hsa_amd_interop_map_buffer",
        InteropUnmap = "hsa_amd_interop_unmap_buffer",
        IpcCreate = "hsa_amd_ipc_memory_create",
        IpcAttach = "hsa_amd_ipc_memory_attach",
        IpcDetach = "hsa_amd_ipc_memory_detach",
        SvmSet = "hsa_amd_svm_attributes_set",
        SvmGet = "hsa_amd_svm_attributes_get",
        SvmPrefetch = "hsa_amd_svm_prefetch_async",
        EventHandler = "hsa_amd_register_system_event_handler",
    }
}

impl Call {
    /// Stands for the two numbers of [`Self::with_arguments`] in a call that they cannot describe, as
    /// when any of its arguments may be the wrong one.
    pub const UNUSUAL_ARGUMENTS: [u64; 2] = [u64::MAX - 1; 2];

    /// Whether the call allocates a block or a handle.
    pub fn allocates(self) -> bool {
        matches!(
            self,
            Self::RegionAllocate | Self::PoolAllocate | Self::Create
        )
    }

    /// Whether the call moves bytes, which a GPU or a thread of the runtime's may do for it.
    pub fn transfers(self) -> bool {
        use Call::*;
        matches!(self, Fill | Copy | AsyncCopy | SvmPrefetch)
    }

    /// Whether the call gives something back.
    pub fn gives_back(self) -> bool {
        use Call::*;
        matches!(
            self,
            RegionFree
                | PoolFree
                | Unlock
                | Unreserve
                | Release
                | Unmap
                | InteropUnmap
                | IpcDetach
                | ShutDown
        )
    }

    /// The call that frees what this one keeps on the heap; itself, if there is none.
    pub fn undone_by(self) -> Self {
        use Call::*;
        match self {
            RegionAllocate | RegionFree | PoolAllocate | AllowAccess | SetUserData | Watch
            | Unwatch | IpcCreate => PoolFree,
            Lock | LockToPool => Unlock,
            Reserve | ReserveAligned => Unreserve,
            Create | Retain | ImportHandle | ExportHandle | Map | SetAccess | Unmap => Release,
            ExportDmabuf | ExportDmabufV2 => CloseDmabuf,
            InteropMap => InteropUnmap,
            IpcAttach => IpcDetach,
            SignalCreate => SignalDestroy,
            Init => ShutDown,
            other => other,
        }
    }

    /// Whether ROCr uses its table of vmem handles without a lock in this call.
    pub fn skips_handle_lock(self) -> bool {
        use Call::*;
        matches!(
            self,
            Retain | ExportHandle | ImportHandle | HandleProperties
        )
    }

    /// The call with its arguments, as a finding shows it.
    ///
    /// A worker keeps two numbers for the call in flight. What they mean depends on the call.
    pub fn with_arguments(self, [first, second]: [u64; 2]) -> String {
        use Call::*;
        let arguments = match self {
            _ if [first, second] == Self::UNUSUAL_ARGUMENTS => "...".to_owned(),
            Load | Unload | Fork | Exit | Init | ShutDown | IterateAgents | AgentInfo
            | IterateRegions | RegionInfo | IteratePools | PoolInfo | AgentPoolInfo
            | SignalCreate | SignalDestroy | SignalWait | EventHandler => String::new(),
            IpcAttach => format!("size={second}"),
            RegionAllocate => format!("size={first}"),
            PoolAllocate | Create => format!("size={first}, flags={second}"),
            Reserve if second == 0 => format!("size={first}"),
            Reserve => format!("size={first}, flags={second}"),
            ReserveAligned => format!("size={first}, alignment={second}"),
            RegionFree | PoolFree | AllowAccess | Unlock | AssignAgent | PointerInfo
            | SetUserData | Watch | Unwatch | GetAccess | Retain | InteropUnmap | IpcDetach => {
                format!("{first:#x}")
            }
            Release | HandleProperties | ExportHandle => format!("handle={first:#x}"),
            ImportHandle | CloseDmabuf | InteropMap => format!("fd={first}"),
            CpuWrite | CpuRead | Lock | LockToPool | Register | Deregister | Fill | Copy
            | AsyncCopy | Unreserve | Map | Unmap | SetAccess | ExportDmabuf | ExportDmabufV2
            | IpcCreate | SvmSet | SvmGet | SvmPrefetch => format!("{first:#x}, size={second}"),
        };
        format!("{self}({arguments})")
    }
}
