//! Settings read from arbitrary text.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use intact_runtime::settings::{DEFINITIONS, Definition, SettingError, Settings};

use crate::Reached;
use crate::input::Input;

const PUNCTUATION: [&str; 12] = [
    ",",
    "=",
    "^",
    ".",
    " ",
    "-",
    "e9",
    "nan",
    "inf",
    "99999999999",
    "é",
    "\0",
];

/// Takes a series of names and values from `data`.
pub fn explore(data: &[u8]) -> Reached {
    let (input, mut reached) = (&mut Input(data), Reached::new());
    let mut settings = Settings::default();
    while !input.is_empty() {
        let definition = &DEFINITIONS[input.below(DEFINITIONS.len())];
        match input.below(8) {
            0 => check_size(input, &mut reached),
            1 => check_name(
                &mut settings,
                &String::from_utf8_lossy(&text(input, definition)),
            ),
            _ => {
                let value = text(input, definition);
                let verdict = check_value(&mut settings, definition, &value);
                reached.insert(format!("{} {verdict}", definition.name));
            }
        }
    }
    reached
}

/// Raw bytes, numbers, punctuation and words from the setting's own description.
fn text(input: &mut Input<'_>, definition: &Definition) -> Vec<u8> {
    let words: Vec<_> = definition.accepts.split([' ', ',']).collect();
    let mut text = Vec::new();
    for _ in 0..input.pick(&[1, 1, 1, 2, 2, 3, 5, 9]) {
        match input.below(8) {
            0 | 1 => {
                let len = input.below(24);
                text.extend(input.bytes(len));
            }
            2 => text.extend((input.u64() >> input.below(64)).to_string().bytes()),
            3 => text.extend(input.pick(&PUNCTUATION).bytes()),
            _ => text.extend(input.pick(&words).bytes()),
        }
    }
    text
}

fn check_value(settings: &mut Settings, definition: &Definition, value: &[u8]) -> &'static str {
    let name = definition.name;
    let resolved = Settings::resolve(|it| (it.name == name).then_some(OsStr::from_bytes(value)));
    if let Err(error) = &resolved {
        let message = error.to_string();
        for part in [&definition.env_name(), &definition.mca_name()] {
            assert!(message.contains(part), "{message}");
        }
        assert!(message.contains(definition.accepts), "{message}");
    }
    let Ok(value) = str::from_utf8(value) else {
        assert!(resolved.is_err());
        return "not UTF-8";
    };
    let mut fresh = Settings::default();
    assert_eq!(fresh.set(name, value).map(|()| fresh), resolved);

    let (before, mut shouted) = (settings.clone(), settings.clone());
    let shout = |text: &str| format!(" {}\t", text.to_ascii_uppercase());
    let accepted = settings.set(name, value).is_ok();
    assert_eq!(accepted, resolved.is_ok());
    assert_eq!(shouted.set(&shout(name), &shout(value)).is_ok(), accepted);
    // Only the name of a folder keeps its case.
    if name == "report_dir" {
        shouted.report_dir.clone_from(&settings.report_dir);
    }
    assert_eq!(shouted, *settings);
    if !accepted {
        assert_eq!(*settings, before);
        return "refused";
    }
    let mut others = [before, shouted];
    for others in &mut others {
        assert_eq!(others.set(name, ""), Ok(()));
    }
    assert_eq!(others[0], others[1], "{name} changed another setting");
    "accepted"
}

fn check_name(settings: &mut Settings, name: &str) {
    let plain = name.trim().to_ascii_lowercase();
    if DEFINITIONS.iter().all(|known| known.name != plain) {
        let before = settings.clone();
        let refusal = Err(SettingError::Unknown(name.into()));
        assert_eq!(settings.set(name, "1"), refusal);
        assert_eq!(*settings, before);
    }
}

fn check_size(input: &mut Input<'_>, reached: &mut Reached) {
    let number = input.u64() >> input.below(64);
    let (unit, shift) = input.pick(&[
        ("", 0),
        ("B", 0),
        ("k", 10),
        (" KiB", 10),
        ("MB", 20),
        ("mib", 20),
        ("G", 30),
    ]);
    let bytes = u128::from(number) << shift;
    let mut settings = Settings::default();
    let result = settings.set("memory_budget", &format!("{number}{unit}"));
    assert_eq!(result.is_ok(), (64 << 10..=64 << 30).contains(&bytes));
    if result.is_ok() {
        assert_eq!(settings.memory_budget as u128, bytes);
        reached.insert("size read back".into());
    }
}
