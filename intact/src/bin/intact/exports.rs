//! `intact env`.

use anyhow::Result;

use crate::component::Component;
use crate::param_files::{ParamFiles, variable};
use crate::{output, selection};

pub fn print() -> Result<()> {
    let component = Component::obtain()?;
    let files = ParamFiles::read(component.config_folder.as_deref());
    let mut script: String =
        selection::parameters(&component.folder, |param| files.inherited(param))?
            .iter()
            .map(|(param, value)| export(&variable(param), value))
            .collect();
    for (name, value) in component.launcher.variables() {
        script += &export(name, &value);
    }
    output::print(&script)
}

/// The semicolon keeps the lines apart under an `eval` without quotes.
fn export(name: &str, value: &str) -> String {
    format!("export {name}={};\n", quoted(value))
}

/// As one word for a shell.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_back_any_value() {
        for value in [
            "",
            "/a b/c",
            "it's",
            "$HOME `x` \"y\" \\ ; * !",
            "two\nlines",
        ] {
            let script = export("VALUE", value) + r#"printf %s "$VALUE""#;
            let output = Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), value);
        }
    }
}
