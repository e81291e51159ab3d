//! The settings, behind names that outlast their types.

use intact_runtime::settings::{self, SettingError};

use crate::{Error, ErrorKind, Result};

/// A value for every setting. The default ignores the environment.
///
/// ```
/// let mut settings = intact::Settings::from_env()?;
/// settings.set("eager_limit", "16KiB")?.set("faults", "corrupt=0.01,seed=7")?;
///
/// let error = settings.set("checksum", "md5").unwrap_err();
/// assert!(error.to_string().contains("crc32c, crc32 or off"));
/// # Ok::<(), intact::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Settings(pub(crate) settings::Settings);

impl Settings {
    /// Reads the `INTACT_<NAME>` variables.
    pub fn from_env() -> Result<Self> {
        settings::Settings::from_env().map(Self).map_err(refused)
    }

    /// Changes the setting called `name`, such as `max_retries`, to a value written as it would be
    /// in the environment. After an error, nothing has changed.
    pub fn set(&mut self, name: &str, value: &str) -> Result<&mut Self> {
        self.0.set(name, value).map_err(refused)?;
        Ok(self)
    }
}

fn refused(error: SettingError) -> Error {
    Error::new(ErrorKind::Setting, error)
}
