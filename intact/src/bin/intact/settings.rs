//! `intact settings`: what an MPI job would run with if it started here, and why.

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use intact_runtime::say;
use intact_runtime::settings::{
    DEFINITIONS, Definition, Settings, misspelt_parameter, misspelt_variables,
};
use serde::Serialize;

use crate::open_mpi::{ask_config_folder, find_mpirun};
use crate::output;
use crate::param_files::{ParamFiles, from_environment};

const FORMAT_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Options {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Source {
    Default,
    File,
    Environment,
}

#[derive(Serialize)]
pub struct Row {
    pub name: &'static str,
    pub value: String,
    source: Source,
    /// The variable, or the file and line.
    pub origin: Option<String>,
    default: &'static str,
    meaning: &'static str,
    accepts: &'static str,
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct Listing {
    version: u32,
    pub settings: Vec<Row>,
    pub warnings: Vec<String>,
    /// The values, with the default in place of each one that is refused.
    #[serde(skip)]
    pub resolved: Settings,
}

impl Listing {
    pub fn gather() -> Self {
        let config_folder = find_mpirun().ok().and_then(|at| ask_config_folder(&at));
        let config_folder = config_folder.map(PathBuf::from);
        let overrides = ParamFiles::overrides(config_folder.as_deref());
        let files = ParamFiles::read(config_folder.as_deref());
        let mut resolved = Settings::default();
        let rows = DEFINITIONS.iter().map(|setting| {
            let (value, source, origin) = match lookup(setting, &overrides, &files) {
                Some((value, source, origin)) => (value, source, Some(origin)),
                None => (String::new(), Source::Default, None),
            };
            let error = resolved.set(setting.name, &value).err();
            Row {
                name: setting.name,
                value: match value.trim() {
                    "" => setting.default.into(),
                    value => value.into(),
                },
                source,
                origin,
                default: setting.default,
                meaning: setting.help,
                accepts: setting.accepts,
                error: error.map(|error| error.to_string()),
            }
        });
        let settings = rows.collect();
        let mut warnings = misspelt_variables();
        warnings.extend([&overrides, &files].into_iter().flat_map(file_warnings));
        Self {
            version: FORMAT_VERSION,
            settings,
            warnings,
            resolved,
        }
    }

    fn table(&self) -> String {
        let header = ["NAME", "VALUE", "SOURCE", "MEANING"];
        let rows = self.settings.iter().map(|row| {
            let source = row.origin.as_deref().unwrap_or("default");
            [row.name, &row.value, source, row.meaning]
        });
        let rows: Vec<_> = [header].into_iter().chain(rows).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let [a, b, c] = [0, 1, 2].map(|column| width(column).unwrap_or(0));
        let line = |[name, value, source, meaning]: &[&str; 4]| {
            format!("{name:a$}  {value:b$}  {source:c$}  {meaning}\n")
        };
        rows.iter().map(line).collect()
    }
}

/// The order is Open MPI's own, with `INTACT_<NAME>` where `Settings::from_mca` puts it.
fn lookup(
    setting: &Definition,
    overrides: &ParamFiles,
    files: &ParamFiles,
) -> Option<(String, Source, String)> {
    let (parameter, variable) = (setting.mca_name(), setting.env_name());
    let in_files = |files: &ParamFiles| {
        let entry = files.get(&[&parameter])?;
        let origin = format!("{}:{}", entry.file.display(), entry.line);
        Some((entry.value.clone(), Source::File, origin))
    };
    let forced = from_environment(&[&parameter])
        .map(|value| (value, Source::Environment, format!("OMPI_MCA_{parameter}")));
    let own = env::var_os(&variable).map(|value| {
        (
            value.to_string_lossy().into(),
            Source::Environment,
            variable,
        )
    });
    in_files(overrides).or(forced).or(own).or(in_files(files))
}

fn file_warnings(files: &ParamFiles) -> impl Iterator<Item = String> {
    let misspelt = files.entries.iter().filter_map(|entry| {
        let complaint = misspelt_parameter(&entry.name)?;
        Some((&entry.file, entry.line, complaint))
    });
    let malformed = (files.malformed.iter())
        .map(|(file, line)| (file, *line, "this line is not `NAME = VALUE`".into()));
    let all = misspelt.chain(malformed);
    all.map(|(file, line, complaint)| format!("{}:{line}: {complaint}", file.display()))
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let listing = Listing::gather();
    if options.json {
        output::print_json(&listing)?;
    } else {
        output::print(&listing.table())?;
    }
    for warning in &listing.warnings {
        say(format_args!("warning: {warning}"));
    }
    let mut status = ExitCode::SUCCESS;
    for row in &listing.settings {
        if let (Some(origin), Some(error)) = (&row.origin, &row.error) {
            say(format_args!("{origin}: {error}"));
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
