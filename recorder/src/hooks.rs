//! Our functions in ROCr's tables. Each logs a call, passes it on unchanged, and logs its end.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use hsa_sys::*;

use crate::arguments::{Array, Made, access, file, ipc_handle, svm_attributes, without};
use crate::log;
use crate::table::Position::{Amd, Core};
use crate::table::Tables;

/// Declares hooks: the position, the C signature, the argument that receives what the call
/// makes, and the name and arguments to log. Addresses are `usize`, since we never follow one.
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
                    unsafe { $result.read_unaligned() }.members()
                })))?;
                log::end(status, result);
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

pub(crate) fn install(tables: &Tables) {
    install_replayed(tables);
    install_sharing(tables);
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

    Amd(46) => fn svm_set(
        address: usize, size: usize, list: Array<hsa_amd_svm_attribute_pair_t>, count: usize
    ),
    "svm-set", |names| format!(
        r#""address":{address},"size":{size},"attributes":{}"#,
        svm_attributes(names, list.first(count))?
    );

    Amd(48) => fn prefetch(
        address: usize, size: usize, agent: hsa_agent_t, count: u32, signals: usize, completion: u64
    ),
    "prefetch", |names| format!(
        r#""address":{address},"size":{size},"agent":{}"#, names.agent(agent)?
    );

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

hooks! {
    install_sharing:

    Amd(25) => fn interop_map(
        count: u32, agents: Array<hsa_agent_t>, descriptor: c_int, flags: u32, size: usize,
        block: *mut u64, metadata_size: usize, metadata: usize
    ) -> *block,
    "import", |names| without(flags.into(), format!(
        r#""identity":{},"via":"interop","agents":{}"#,
        file(descriptor)?, names.agents(agents.first(count))?
    ))?;

    Amd(26) => fn interop_unmap(address: usize),
    "detach", |_| format!(r#""address":{address},"via":"interop""#);

    Amd(30) => fn ipc_create(
        address: usize, size: usize, handle: *mut hsa_amd_ipc_memory_t
    ) -> *handle,
    "ipc-create", |_| format!(r#""address":{address},"size":{size}"#);

    Amd(31) => fn ipc_attach(
        handle: Array<hsa_amd_ipc_memory_t>, size: usize, count: u32, agents: Array<hsa_agent_t>,
        block: *mut u64
    ) -> *block,
    "ipc-attach", |names| format!(
        r#""identity":{},"size":{size},"agents":{}"#,
        ipc_handle(handle.first(1).first()?), names.agents(agents.first(count))?
    );

    Amd(32) => fn ipc_detach(address: usize),
    "detach", |_| format!(r#""address":{address},"via":"ipc""#);

    Amd(53) => fn export(
        address: usize, size: usize, descriptor: *mut c_int, offset: usize
    ) -> *descriptor,
    "export", |_| format!(r#""address":{address},"size":{size}"#);

    Amd(54) => fn close(descriptor: c_int),
    "close", |_| format!(r#""descriptor":{}"#, u32::try_from(descriptor).ok()?);

    Amd(63) => fn export_handle(descriptor: *mut c_int, handle: u64, flags: u64) -> *descriptor,
    "export-handle", |_| without(flags, format!(r#""handle":{handle}"#))?;

    Amd(64) => fn import_handle(descriptor: c_int, handle: *mut u64) -> *handle,
    "import", |_| format!(r#""identity":{},"via":"vmem","agents":[]"#, file(descriptor)?);

    Amd(73) => fn export_with_flags(
        address: usize, size: usize, descriptor: *mut c_int, offset: usize, flags: u64
    ) -> *descriptor,
    "export", |_| format!(
        r#""address":{address},"size":{size},"flags":{}"#, u32::try_from(flags).ok()?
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
    "registering memory" {
        Core(31) => fn hsa_memory_register(address: usize, size: usize);
        Core(32) => fn hsa_memory_deregister(address: usize, size: usize);
    }
    "moving memory" {
        Core(36) => fn hsa_memory_assign_agent(address: usize, agent: u64, access: u32);
        Amd(21) => fn hsa_amd_memory_migrate(address: usize, pool: u64, flags: u32);
    }
}
