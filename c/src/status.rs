//! `OrtStatus`: why a call failed.

use std::ffi::{CStr, CString};

use graphc::ErrorKind;

use crate::boundary::{c_string, release, slot};
use crate::table::Api;

pub type Result<T = ()> = std::result::Result<T, Box<Status>>;

/// Values of `OrtErrorCode`.
pub enum Code {
    Fail = 1,
    InvalidArgument = 2,
    NoSuchFile = 3,
    RuntimeException = 6,
    NotImplemented = 9,
    InvalidGraph = 10,
    ModelLoadCanceled = 12,
}

pub struct Status {
    code: i32,
    pub message: CString,
}

fn status(code: Code, message: &str) -> Box<Status> {
    Box::new(Status { code: code as i32, message: c_string(message) })
}

pub fn fail<T>(code: Code, message: impl AsRef<str>) -> Result<T> {
    Err(status(code, message.as_ref()))
}

pub fn invalid<T>(message: impl AsRef<str>) -> Result<T> {
    fail(Code::InvalidArgument, message)
}

impl From<graphc::Error> for Box<Status> {
    fn from(error: graphc::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Invalid => Code::InvalidGraph,
            ErrorKind::Unsupported => Code::NotImplemented,
            ErrorKind::Input => Code::InvalidArgument,
            ErrorKind::Io => Code::NoSuchFile,
            ErrorKind::Limit | ErrorKind::Cancelled => Code::Fail,
            _ => Code::RuntimeException,
        };
        status(code, &error.to_string())
    }
}

pub fn fill(api: &mut Api) {
    api.CreateStatus = slot(|code: i32, message: &CStr| -> Result {
        Err(Box::new(Status { code, message: message.to_owned() }))
    });
    api.GetErrorCode = slot(|status: &Status| status.code);
    api.GetErrorMessage =
        slot(|status: Option<&Status>| status.map_or(c"", |it| &it.message).as_ptr());
    api.ReleaseStatus = release::<Status>();
}
