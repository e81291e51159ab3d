//! The value that Open MPI would give a parameter if the command line did not name it.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// A parameter's name, then its synonyms.
pub type Param = &'static [&'static str];

pub fn variable(param: Param) -> String {
    format!("OMPI_MCA_{}", param[0])
}

pub fn from_environment(param: Param) -> Option<String> {
    param
        .iter()
        .find_map(|name| env::var(format!("OMPI_MCA_{name}")).ok())
}

/// The text of each parameter file, strongest first.
pub struct ParamFiles(Vec<String>);

impl ParamFiles {
    pub fn read(config_folder: Option<&Path>) -> Self {
        let paths: Vec<PathBuf> =
            match from_environment(&["mca_base_param_files", "mca_param_files"]) {
                Some(list) => list.split([',', ':']).map(Into::into).collect(),
                None => {
                    let user = env::home_dir().map(|home| home.join(".openmpi/mca-params.conf"));
                    let site = config_folder.map(|folder| folder.join("openmpi-mca-params.conf"));
                    user.into_iter().chain(site).collect()
                }
            };
        let files = paths.iter().filter_map(|path| fs::read(path).ok());
        Self(
            files
                .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
                .collect(),
        )
    }

    /// The environment beats the files.
    pub fn inherited(&self, param: Param) -> Option<String> {
        from_environment(param).or_else(|| self.get(param).map(str::to_owned))
    }

    fn get(&self, param: Param) -> Option<&str> {
        let lines = self.0.iter().flat_map(|text| text.lines().rev());
        lines
            .filter_map(|line| line.split_once('='))
            .find(|(name, _)| param.contains(&name.trim()))
            .map(|(_, value)| value.trim())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_line_of_the_first_file_wins() {
        let user = "coll = a\n coll=b \n# coll = c\ncoll_base_verbose = 1\n";
        let files = ParamFiles(vec![user.into(), "coll = d\nold_name = e".into()]);
        assert_eq!(files.get(&["coll"]), Some("b"));
        assert_eq!(files.get(&["new_name", "old_name"]), Some("e"));
        assert_eq!(files.get(&["pml"]), None);
    }
}
