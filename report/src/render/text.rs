//! Numbers, times and foreign text, for people.

use std::fmt::Write;
use std::time::{Duration, UNIX_EPOCH};

/// Spells out all that a terminal would obey or that would hide or reorder text.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

/// Safe in an element and in a quoted attribute.
pub fn markup(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in visible(text).chars() {
        match character {
            '&' | '<' | '>' | '"' | '\'' => drop(write!(escaped, "&#{};", character as u32)),
            _ => escaped.push(character),
        }
    }
    escaped
}

pub fn shortened(text: &str, most: usize) -> String {
    match text.chars().count() > most {
        true => text.chars().take(most - 1).chain(['…']).collect(),
        false => text.into(),
    }
}

pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        grouped(count),
        if count == 1 { "" } else { "s" }
    )
}

pub fn size(bytes: u64) -> String {
    let mut value = bytes as f64;
    let mut size = format!("{bytes} B");
    for unit in ["kB", "MB", "GB", "TB", "PB", "EB"] {
        if value < 999.95 {
            break;
        }
        value /= 1000.0;
        size = format!("{value:.1} {unit}");
    }
    size
}

pub fn rate(per_byte: Option<f64>) -> String {
    per_byte.map_or("unknown".into(), |rate| format!("{rate:.1e}"))
}

/// RFC 3339, in UTC.
pub fn timestamp(time_ms: u64) -> String {
    const END_OF_9999: u64 = 253_402_300_799;
    let time = UNIX_EPOCH + Duration::from_secs(END_OF_9999.min(time_ms / 1000));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// As `2026-03-01 12:00:00`, in UTC.
pub fn time(time_ms: u64) -> String {
    timestamp(time_ms).replace('T', " ").replace('Z', "")
}
