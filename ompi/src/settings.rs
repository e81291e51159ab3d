//! The settings' table, for the shim to register as MCA parameters.

use std::ffi::{CStr, CString, OsStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::LazyLock;

use intact_runtime::settings::{DEFINITIONS, Definition, OneSided, SettingError, Settings};

use crate::types::{Engine, Options};

struct Texts {
    name: CString,
    default: CString,
    help: CString,
}

static TEXTS: LazyLock<Vec<Texts>> = LazyLock::new(|| {
    let text = |text: &str| CString::new(text).expect("the table has no NUL");
    let texts = |setting: &Definition| Texts {
        name: text(setting.name),
        default: text(setting.default),
        help: text(&format!(
            "{} It accepts {}. Also {}.",
            setting.help,
            setting.accepts,
            setting.env_name()
        )),
    };
    DEFINITIONS.iter().map(texts).collect()
});

fn text(index: usize, field: fn(&Texts) -> &CString) -> *const c_char {
    (TEXTS.get(index)).map_or(ptr::null(), |texts| field(texts).as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn intact_setting_count() -> usize {
    DEFINITIONS.len()
}

#[unsafe(no_mangle)]
extern "C" fn intact_setting_name(index: usize) -> *const c_char {
    text(index, |texts| &texts.name)
}

#[unsafe(no_mangle)]
extern "C" fn intact_setting_default(index: usize) -> *const c_char {
    text(index, |texts| &texts.default)
}

#[unsafe(no_mangle)]
extern "C" fn intact_setting_help(index: usize) -> *const c_char {
    text(index, |texts| &texts.help)
}

#[unsafe(no_mangle)]
extern "C" fn intact_is_strict(engine: &Engine) -> bool {
    engine.node.settings().strict
}

#[unsafe(no_mangle)]
extern "C" fn intact_checks_one_sided(engine: &Engine) -> bool {
    engine.node.settings().one_sided == OneSided::Checked
}

/// # Safety
/// Each array in `options` is null, or has a null or a C string for every setting.
pub unsafe fn resolve(options: &Options) -> Result<Settings, SettingError> {
    let from = |values: *const *const c_char| {
        move |setting: &Definition| -> Option<OsString> {
            // SAFETY: the caller's promise.
            let value = (!values.is_null()).then(|| unsafe { *values.add(setting.index()) })?;
            // SAFETY: likewise.
            let value = (!value.is_null()).then(|| unsafe { CStr::from_ptr(value) })?;
            Some(OsStr::from_bytes(value.to_bytes()).to_owned())
        }
    };
    Settings::from_mca(from(options.forced), from(options.site))
}
