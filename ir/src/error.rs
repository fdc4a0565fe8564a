//! The one error type of the compiler.

use crate::Symbol;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model is malformed, or its operators do not fit the shapes that they are given.
    Invalid,
    /// The model is well formed, but uses something that graphc lacks.
    Unsupported,
    /// The caller's tensors or options do not suit the model.
    Input,
    /// A limit was reached, or memory ran out.
    Limit,
    /// A file could not be read or written.
    Io,
    /// The caller stopped the run.
    Cancelled,
    /// graphc broke one of its own rules. This is a bug.
    Internal,
}

/// Why a model could not be loaded, compiled or run.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    misprediction: Option<Option<Symbol>>,
}

impl Error {
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), misprediction: None }
    }

    /// Whose fault this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Prefixes the message with where the error arose.
    #[doc(hidden)]
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Says that data broke a guard, so that a less speculative graph may yet succeed. `site` is
    /// the run-time symbol concerned, or the label of the loop or branch.
    #[doc(hidden)]
    pub fn mispredicts(self, site: Option<Symbol>) -> Self {
        Self { misprediction: Some(site), ..self }
    }

    /// Places an error in the node of this label, which is to blame for what its body mispredicts.
    #[doc(hidden)]
    pub fn at_node(mut self, label: &Option<Symbol>, has_body: bool) -> Self {
        if let Some(site) = self.misprediction.as_mut().filter(|_| has_body) {
            site.clone_from(label);
        }
        label.iter().fold(self, Self::within)
    }

    /// The site that [mispredicted](Self::mispredicts), if one did.
    #[doc(hidden)]
    pub fn mispredicted_site(&self) -> Option<&Symbol> {
        self.misprediction.as_ref()?.as_ref()
    }
}

/// Makes an [`Error`] from a kind and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] made from a kind and a format string.
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+).into()) };
}

/// Returns an [`Error`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        match $condition {
            true => {}
            false => $crate::bail!($($error)+),
        }
    };
}
