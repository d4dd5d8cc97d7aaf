//! Why the cache could not answer. Messages are shown to users and never hold a secret.

use std::time::Duration;

use rustix::io::Errno;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Denied(String),
    /// The mount's credentials were refused, and it has new ones or may soon. That is worth another
    /// try but is no outage, so nothing remembered is served meanwhile. If retries do not help, it
    /// is reported as `Denied`.
    #[error("{cause}")]
    Rotating { cause: String, has_new: bool },
    #[error("the file changed at its origin")]
    Changed,
    /// An outage. The request is worth another try, and remembered metadata is served meanwhile.
    #[error("{cause}")]
    Unavailable { cause: String, retry_after: Option<Duration> },
    #[error("the origin sent nothing for {} s", .0.as_secs())]
    Stalled(Duration),
    /// The origin is getting on with work that the answer needs, so it is asked again at once.
    #[error("the origin is still preparing its answer")]
    Preparing,
    #[error("the file is larger than the limit of 16 TiB")]
    TooLarge,
    /// A setting, a request or an answer that no retry will mend.
    #[error("{0}")]
    Invalid(String),
    /// A change that cannot be made, with the number that a file system gives for that.
    #[error("{cause}")]
    Refused { errno: Errno, cause: String },
}

impl Error {
    pub fn unavailable(cause: impl Into<String>) -> Self {
        Self::Unavailable { cause: cause.into(), retry_after: None }
    }

    pub fn refused(errno: Errno, cause: impl Into<String>) -> Self {
        Self::Refused { errno, cause: cause.into() }
    }

    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unavailable { .. } | Self::Stalled(_))
    }

    pub fn is_transient(&self) -> bool {
        self.is_outage() || matches!(self, Self::Rotating { .. })
    }

    /// Rewrites the message of a refusal, such as to add its cure.
    pub fn when_denied(self, explain: impl FnOnce(String) -> String) -> Self {
        match self {
            Self::Denied(cause) => Self::Denied(explain(cause)),
            Self::Rotating { cause, has_new } => Self::Rotating { cause: explain(cause), has_new },
            other => other,
        }
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::refused(errno, errno.to_string())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::refused(Errno::from_io_error(&error).unwrap_or(Errno::IO), error.to_string())
    }
}

/// The innermost cause, which unlike the outer ones does not quote a URL that may be signed.
pub fn root_cause<'a>(
    mut error: &'a (dyn std::error::Error + 'static),
) -> &'a (dyn std::error::Error + 'static) {
    while let Some(source) = error.source() {
        error = source;
    }
    error
}

/// Refuses a file of a later release. `subject` ends in its verb, as in "its devices have".
pub fn newer_format(subject: &str, found: u32, known: u32) -> std::io::Error {
    let cause = format!("{subject} format {found} and this tierio knows {known}; upgrade");
    std::io::Error::new(std::io::ErrorKind::Unsupported, cause)
}
