//! Our functions in ROCr's tables. Each logs a call, passes it on unchanged, and logs its end.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use hsa_sys::*;

use crate::log;
use crate::table::Position::{Amd, Core};
use crate::table::Tables;

/// Declares hooks: the position, the C signature, the argument that receives a new address or
/// handle, and the name and arguments to log. Addresses are `usize`, since we never follow one.
macro_rules! hooks {
    ($install:ident: $(
        $position:expr => fn $function:ident($($argument:ident: $type:ty),*) $(-> *$result:ident)?,
        $name:literal, |$topology:pat_param| $arguments:expr;
    )*) => {
        fn $install(tables: &Tables) {$({
            static ORIGINAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

            unsafe extern "C" fn $function($($argument: $type),*) -> hsa_status_t {
                type Function = unsafe extern "C" fn($($type),*) -> hsa_status_t;
                log::begin($name, |$topology| Some($arguments));
                let original = ORIGINAL.load(Ordering::Acquire);
                // SAFETY: this hook is in the table only once `ORIGINAL` holds the function that
                // it stands for, and the arguments are those that the program meant for it.
                let status = unsafe { std::mem::transmute::<*mut c_void, Function>(original)($($argument),*) };
                let result = None$(.or((status == HSA_STATUS_SUCCESS).then(|| {
                    // SAFETY: a call that succeeded has written its result there.
                    unsafe { $result.read_unaligned() }
                })))?;
                log::end(status, result.unwrap_or(0));
                status
            }

            if let Some(original) = tables.get($position) {
                ORIGINAL.store(original, Ordering::Release);
                // SAFETY: the hook has the signature of the function at this position.
                unsafe { tables.set($position, $function as *mut c_void) };
            }
        })*}
    };
}

/// An array that a program passed. It is empty if null, as the runtime takes it.
#[repr(transparent)]
struct Array<T>(*const T);

impl<T> Array<T> {
    fn first(&self, count: impl TryInto<usize>) -> &[T] {
        match count.try_into() {
            // SAFETY: an `Array` only ever arrives as an argument of an HSA call, which promises
            // that it holds as many items as the call's count says.
            Ok(count) if !self.0.is_null() => unsafe { std::slice::from_raw_parts(self.0, count) },
            _ => &[],
        }
    }
}

fn access(
    topology: &crate::topology::Topology,
    list: &[hsa_amd_memory_access_desc_t],
) -> Option<String> {
    let pair = |entry: &hsa_amd_memory_access_desc_t| {
        let permission = ["none", "ro", "wo", "rw"].get(entry.permissions.0 as usize)?;
        Some(format!(
            r#"[{},"{permission}"]"#,
            topology.agent(entry.agent_handle)?
        ))
    };
    let pairs: Option<Vec<_>> = list.iter().map(pair).collect();
    Some(format!("[{}]", pairs?.join(",")))
}

/// The arguments of a call whose `flags` a recording has no place for. If any is set there are
/// none, so that the call is reported as left out and not replayed as a different one.
fn without(flags: u64, arguments: String) -> Option<String> {
    (flags == 0).then_some(arguments)
}

pub(crate) fn install(tables: &Tables) {
    install_replayed(tables);
    install_unsupported(tables);
}

hooks! {
    install_replayed:

    Core(33) => fn memory_allocate(region: u64, size: usize, block: *mut u64) -> *block,
    "alloc", |names| format!(
        r#""place":{},"via":"region","size":{size},"flags":0"#, names.pool(region)?
    );

    Core(34) => fn memory_free(address: usize),
    "free", |_| format!(r#""address":{address}"#);

    Amd(13) => fn pool_allocate(pool: u64, size: usize, flags: u32, block: *mut u64) -> *block,
    "alloc", |names| format!(
        r#""place":{},"via":"pool","size":{size},"flags":{flags}"#, names.pool(pool)?
    );

    Amd(14) => fn pool_free(address: usize),
    "free", |_| format!(r#""address":{address}"#);

    Amd(19) => fn allow_access(count: u32, agents: Array<hsa_agent_t>, flags: usize, address: usize),
    "allow-access", |names| format!(
        r#""address":{address},"agents":{}"#, names.agents(agents.first(count))?
    );

    Amd(22) => fn lock(
        address: usize, size: usize, agents: Array<hsa_agent_t>, count: c_int, alias: usize
    ),
    "lock", |names| format!(
        r#""address":{address},"size":{size},"agents":{}"#, names.agents(agents.first(count))?
    );

    Amd(23) => fn unlock(address: usize),
    "unlock", |_| format!(r#""address":{address}"#);

    Amd(42) => fn lock_to_pool(
        address: usize, size: usize, agents: Array<hsa_agent_t>, count: c_int, pool: u64,
        flags: u32, alias: usize
    ),
    "lock", |names| without(flags.into(), format!(
        r#""address":{address},"size":{size},"agents":{},"place":{}"#,
        names.agents(agents.first(count))?, names.pool(pool)?
    ))?;

    Amd(55) => fn reserve(range: *mut u64, size: usize, hint: u64, flags: u64) -> *range,
    "reserve", |_| format!(r#""size":{size},"flags":{}"#, u32::try_from(flags).ok()?);

    Amd(56) => fn unreserve(address: usize, size: usize),
    "unreserve", |_| format!(r#""address":{address},"size":{size}"#);

    Amd(57) => fn create(
        pool: u64, size: usize, kind: hsa_amd_memory_type_t, flags: u64, handle: *mut u64
    ) -> *handle,
    "create", |names| format!(
        r#""place":{},"size":{size},"flags":{},"pinned":{}"#,
        names.pool(pool)?, u32::try_from(flags).ok()?, kind == MEMORY_TYPE_PINNED
    );

    Amd(58) => fn release(handle: u64),
    "release", |_| format!(r#""handle":{handle}"#);

    Amd(59) => fn map(address: usize, size: usize, offset: usize, handle: u64, flags: u64),
    "map", |_| without(flags, format!(
        r#""address":{address},"size":{size},"offset":{offset},"handle":{handle}"#
    ))?;

    Amd(60) => fn unmap(address: usize, size: usize),
    "unmap", |_| format!(r#""address":{address},"size":{size}"#);

    Amd(61) => fn set_access(
        address: usize, size: usize, list: Array<hsa_amd_memory_access_desc_t>, count: usize
    ),
    "set-access", |names| format!(
        r#""address":{address},"size":{size},"access":{}"#, access(names, list.first(count))?
    );

    Amd(65) => fn retain(handle: *mut u64, address: usize) -> *handle,
    "retain", |_| format!(r#""address":{address}"#);

    Amd(69) => fn reserve_align(
        range: *mut u64, size: usize, hint: u64, align: u64, flags: u64
    ) -> *range,
    "reserve", |_| format!(
        r#""size":{size},"align":{align},"flags":{}"#, u32::try_from(flags).ok()?
    );
}

/// Declares hooks for the calls that change memory and that a replay never makes. Only the name and
/// the purpose are logged, for a note on what was left out.
macro_rules! unsupported {
    ($($purpose:literal { $($position:expr => fn $function:ident $arguments:tt;)* })*) => {
        hooks! {
            install_unsupported:
            $($(
                $position => fn $function $arguments,
                "unsupported", |_| format!(
                    r#""function":"{}","purpose":"{}""#, stringify!($function), $purpose
                );
            )*)*
        }
    };
}

unsupported! {
    "managed memory" {
        Amd(46) => fn hsa_amd_svm_attributes_set(
            address: usize, size: usize, list: usize, count: usize
        );
        Amd(48) => fn hsa_amd_svm_prefetch_async(
            address: usize, size: usize, agent: u64, count: u32, signals: usize, completion: u64
        );
    }
    "registering memory" {
        Core(31) => fn hsa_memory_register(address: usize, size: usize);
        Core(32) => fn hsa_memory_deregister(address: usize, size: usize);
    }
    "moving memory" {
        Core(36) => fn hsa_memory_assign_agent(address: usize, agent: u64, access: u32);
        Amd(21) => fn hsa_amd_memory_migrate(address: usize, pool: u64, flags: u32);
    }
    "sharing memory" {
        Amd(25) => fn hsa_amd_interop_map_buffer(
            count: u32, agents: usize, descriptor: c_int, flags: u32, size: usize, block: usize,
            metadata_size: usize, metadata: usize
        );
        Amd(26) => fn hsa_amd_interop_unmap_buffer(address: usize);
        Amd(30) => fn hsa_amd_ipc_memory_create(address: usize, size: usize, handle: usize);
        Amd(31) => fn hsa_amd_ipc_memory_attach(
            handle: usize, size: usize, count: u32, agents: usize, block: usize
        );
        Amd(32) => fn hsa_amd_ipc_memory_detach(address: usize);
        Amd(53) => fn hsa_amd_portable_export_dmabuf(
            address: usize, size: usize, descriptor: usize, offset: usize
        );
        Amd(54) => fn hsa_amd_portable_close_dmabuf(descriptor: c_int);
        Amd(63) => fn hsa_amd_vmem_export_shareable_handle(
            descriptor: usize, handle: u64, flags: u64
        );
        Amd(64) => fn hsa_amd_vmem_import_shareable_handle(descriptor: c_int, handle: usize);
        Amd(73) => fn hsa_amd_portable_export_dmabuf_v2(
            address: usize, size: usize, descriptor: usize, offset: usize, flags: u64
        );
    }
}
