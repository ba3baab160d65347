use std::fmt;

/// Why something was refused or failed. Its text is the command's message, with every cause and the way out.
///
/// ```
/// let error = vttc::Plan::open("absent.bin").unwrap_err();
/// assert!(error.to_string().starts_with("absent.bin: No such file"));
/// ```
pub struct Error(pub(crate) anyhow::Error);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

/// The same text, since that is what `main` and `unwrap` show.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
