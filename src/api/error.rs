use std::fmt;

use crate::compile::DoesNotFit;
use crate::download::DownloadFailed;

/// Why something was refused or failed. Its text is the command's message, with every cause and the way out.
///
/// ```
/// let error = vttc::Plan::open("absent.bin").unwrap_err();
/// assert!(error.to_string().starts_with("absent.bin: No such file"));
/// assert_eq!(error.kind(), vttc::ErrorKind::Io);
/// ```
pub struct Error {
    kind: ErrorKind,
    cause: anyhow::Error,
}

/// What a program can tell about an [`Error`] without reading its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option, a request, a device's name or a path to write to cannot be used as it is.
    InvalidInput,
    /// A prompt has more tokens than the plan's context.
    PromptTooLong,
    /// A file cannot be read or written.
    Io,
    /// An `hf:` model cannot be fetched.
    Download,
    /// The file is not a model, is damaged, or needs something that vttc does not support.
    BadModel,
    /// The file is not a plan, is damaged, or comes from a newer vttc.
    BadPlan,
    /// The model needs more memory than its card has.
    DoesNotFit,
    /// The device cannot be opened, does not suit the plan, or has failed.
    Device,
}

impl Error {
    /// `usual` is the kind of a cause whose type tells nothing more exact.
    pub(crate) fn new(usual: ErrorKind, cause: anyhow::Error) -> Error {
        Error { kind: kind_of(&cause).unwrap_or(usual), cause }
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

fn kind_of(cause: &anyhow::Error) -> Option<ErrorKind> {
    use vttc_runtime::Error as Runtime;

    if let Some(error) = cause.downcast_ref::<Runtime>() {
        return Some(match error {
            Runtime::PromptTooLong { .. } => ErrorKind::PromptTooLong,
            Runtime::EmptyPrompt | Runtime::UnknownToken { .. } | Runtime::BadJob(_) => ErrorKind::InvalidInput,
            _ => ErrorKind::Device,
        });
    }
    if let Some(error) = cause.downcast_ref::<vttc_codegen_tt::Error>() {
        return Some(match error {
            vttc_codegen_tt::Error::Options(_) => ErrorKind::InvalidInput,
            vttc_codegen_tt::Error::Io(_) => ErrorKind::Io,
            _ => ErrorKind::BadModel,
        });
    }
    let is_io = cause.chain().any(|link| link.is::<std::io::Error>())
        || matches!(cause.downcast_ref(), Some(vttc_plan::Error::Io(_)));
    let kinds = [
        (cause.is::<DownloadFailed>(), ErrorKind::Download),
        (cause.is::<DoesNotFit>(), ErrorKind::DoesNotFit),
        (cause.is::<vttc_runtime::chip::ChipError>(), ErrorKind::Device),
        (is_io, ErrorKind::Io),
    ];
    kinds.into_iter().find_map(|(holds, kind)| holds.then_some(kind))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.cause)
    }
}

/// The same text, since that is what `main` and `unwrap` show.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
