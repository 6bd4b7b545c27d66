//! For `emulate --check`: which function a call is of, and where the program made it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStringExt;
use std::ptr;
use std::sync::{LazyLock, OnceLock};

use crate::settings::SCOPE_VARIABLE;

/// The libraries that lie between a program and a hook.
const INTERMEDIARIES: [&str; 4] = [
    "libhsa_stress_recorder",
    "libhsa-runtime64",
    "libamdhip64",
    "libc.so",
];
const MOST_FRAMES: usize = 48;
/// Has `dladdr1` give a `link_map`.
const RTLD_DL_LINKMAP: i32 = 2;

type SetScope = unsafe extern "C" fn(*const c_char);

static SET_SCOPE: LazyLock<Option<SetScope>> = LazyLock::new(|| {
    let name = CString::new(std::env::var_os(SCOPE_VARIABLE)?.into_vec()).ok()?;
    // SAFETY: the name is a C string. The command has put that of such a function in the variable,
    // and an `Option` of a function is null for `None`.
    unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
});

/// The start of the loader's `link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
}

pub(crate) fn is_wanted() -> bool {
    SET_SCOPE.is_some()
}

/// What a call's first line gains, if origins are wanted.
pub(crate) fn member(function: &str) -> String {
    match is_wanted() {
        true => format!(r#","origin":{}"#, serde_json::json!([function, caller()])),
        false => String::new(),
    }
}

/// Labels the driver calls of `work`. `label` ends with a zero byte.
pub(crate) fn in_scope<T>(label: &'static str, work: impl FnOnce() -> T) -> T {
    let label = CStr::from_bytes_until_nul(label.as_bytes()).unwrap_or_default();
    // SAFETY: the function takes null, or a C string that outlives the scope.
    let set = |label| SET_SCOPE.inspect(|set| unsafe { set(label) });
    set(label.as_ptr());
    let result = work();
    set(ptr::null());
    result
}

/// The innermost frame that is neither the runtime's nor HIP's: its file, and its address there.
fn caller() -> Option<(String, usize)> {
    let mut frames = [ptr::null_mut(); MOST_FRAMES];
    // SAFETY: there is room for this many.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), MOST_FRAMES as i32) };
    // A frame holds the address that follows its call.
    let calls = frames.iter().take(count as usize);
    let mut places = calls.filter_map(|frame| place(frame.wrapping_byte_sub(1)));
    places.find(|(path, _)| {
        let name = path.rsplit('/').next().unwrap_or(path);
        !INTERMEDIARIES.iter().any(|it| name.starts_with(it))
    })
}

fn place(address: *mut c_void) -> Option<(String, usize)> {
    let (mut info, mut map) = (MaybeUninit::uninit(), ptr::null_mut());
    // SAFETY: both results are ours to write. The map and its name stay valid, since the object that
    // they describe has a frame on this stack.
    let (bias, name) = unsafe {
        libc::dladdr1(address, info.as_mut_ptr(), &raw mut map, RTLD_DL_LINKMAP);
        let map = map.cast::<LinkMap>().as_ref()?;
        (map.bias, CStr::from_ptr(map.name).to_string_lossy())
    };
    // The program has no name there. `/proc/self/exe` would be the loader, where that was run by name.
    static PROGRAM: OnceLock<String> = OnceLock::new();
    let path = match &*name {
        "" => PROGRAM.get_or_init(|| file_at(address as usize).unwrap_or_default()),
        name => name,
    };
    Some((path.to_owned(), address as usize - bias))
}

/// The file that is mapped at an address.
fn file_at(address: usize) -> Option<String> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (_, end) = line.split(' ').next()?.split_once('-')?;
        // The lines are in order of address.
        let is_reached = address < usize::from_str_radix(end, 16).ok()?;
        is_reached.then(|| line[line.find('/').unwrap_or(line.len())..].to_owned())
    })
}
