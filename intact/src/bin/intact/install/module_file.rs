//! The environment module file, in the Tcl that Environment Modules and Lmod both read.

use anyhow::Result;

use super::VERSION;
use crate::component::Component;
use crate::param_files::{ParamFiles, variable};
use crate::selection::{self, COMPONENT_PATH};

/// It serves every user, so nothing in it comes from the installing user's environment or files.
pub fn text(component: &Component) -> Result<String> {
    let site = ParamFiles::of_site(component.config_folder.as_deref());
    let current = |param| site.get(param).map(|entry| entry.value.clone());
    let purpose = format!(
        "Intact {VERSION} for Open MPI {}: checks every byte of MPI messages, and resends damage",
        component.release
    );
    let mut lines = vec![
        "#%Module1.0".into(),
        "# Written by `intact install`.".into(),
        format!("module-whatis {}", quoted(&purpose)),
        "conflict intact".into(),
        format!(
            "prepend-path PATH {}",
            quoted(&format!("{}/bin", component.folder))
        ),
    ];
    for (param, value) in selection::parameters(&component.folder, current)? {
        let verb = if param == COMPONENT_PATH {
            "prepend-path"
        } else {
            "setenv"
        };
        lines.push(format!("{verb} {} {}", variable(param), quoted(&value)));
    }
    for (name, value) in component.launcher.variables_over(|_| None) {
        lines.push(format!("setenv {name} {}", quoted(&value)));
    }
    Ok(lines.join("\n") + "\n")
}

fn quoted(text: &str) -> String {
    let mut word = String::from('"');
    for letter in text.chars() {
        if r#"\"$[]{}"#.contains(letter) {
            word.push('\\');
        }
        word.push(letter);
    }
    word + "\""
}
