//! Names that look like settings and are none.

use std::env;

use super::{DEFINITIONS, Definition};

/// Variables of ours that are no settings.
const OTHER_VARIABLES: [&str; 2] = ["INTACT_OPEN_MPI_SOURCE", "INTACT_BUILD_DEBUG"];

/// A complaint about each variable that is meant for Intact and has no effect. `mpirun` passes its
/// `--mca` options on as variables, so they count too.
pub fn misspelt_variables() -> Vec<String> {
    let names = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    names.filter_map(|name| misspelt_variable(&name)).collect()
}

fn misspelt_variable(name: &str) -> Option<String> {
    if let Some(parameter) = name.strip_prefix("OMPI_MCA_") {
        return misspelt_parameter(parameter);
    }
    let settings = DEFINITIONS.iter().map(Definition::env_name);
    let known = settings.chain(OTHER_VARIABLES.map(String::from));
    complaint(name, "intact_", known.collect())
}

/// A complaint, if this MCA parameter is meant for Intact and has no effect.
pub fn misspelt_parameter(name: &str) -> Option<String> {
    let known = DEFINITIONS.iter().map(Definition::mca_name);
    complaint(name, "pml_intact_", known.collect())
}

fn complaint(name: &str, prefix: &str, known: Vec<String>) -> Option<String> {
    let lower = name.to_ascii_lowercase();
    let given = lower.strip_prefix(prefix)?;
    if known.iter().any(|right| right == name) {
        return None;
    }
    let nearest = known.iter().min_by_key(|right| {
        let right = right[prefix.len()..].to_ascii_lowercase();
        // A word that was left out or added is many edits, and yet a near miss.
        let unrelated = !right.contains(given) && !given.contains(&right);
        (unrelated, strsim::osa_distance(given, &right))
    })?;
    let name = name.escape_debug();
    Some(format!(
        "{name} is not a setting, and is ignored. Did you mean {nearest}?"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_name_is_offered() {
        for (wrong, right) in [
            ("INTACT_CHEKSUM", "INTACT_CHECKSUM"),
            ("INTACT_FAULT", "INTACT_FAULTS"),
            ("INTACT_TIMEOUT", "INTACT_PEER_TIMEOUT"),
            ("INTACT_TCP_IF_INCLDUE", "INTACT_TCP_IF_INCLUDE"),
            ("intact_strict", "INTACT_STRICT"),
            ("INTACT_OPENMPI_SOURCE", "INTACT_OPEN_MPI_SOURCE"),
            ("OMPI_MCA_pml_intact_sumary", "pml_intact_summary"),
        ] {
            let complaint = misspelt_variable(wrong).unwrap();
            assert!(complaint.ends_with(&format!(" {right}?")), "{complaint}");
        }
    }

    #[test]
    fn right_names_and_other_peoples_are_left_alone() {
        for setting in DEFINITIONS {
            assert_eq!(misspelt_variable(&setting.env_name()), None);
            assert_eq!(misspelt_parameter(&setting.mca_name()), None);
        }
        for other in ["INTACT_BUILD_DEBUG", "MY_INTACT_X", "OMPI_MCA_pml", "é"] {
            assert_eq!(misspelt_variable(other), None);
        }
    }
}
