//! Turning Rust functions into the table's.
//!
//! A function names its arguments by safe types, such as `&Session`, `&str` and [`Out`]. Here each is
//! checked for null, and errors and panics become a status. The rest is the caller's promise, as the
//! header states it: a pointer is to a live object of its type, and an array has its stated length.
//!
//! A function may leave out its last arguments, which 64-bit calling conventions allow.

use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::ptr::NonNull;

use crate::status::{Code, Result, Status, fail, invalid};

/// The address of a function of the C API.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Slot(usize);

/// The C function that calls `function`, which captures nothing.
pub fn slot<Arguments>(function: impl Function<Arguments>) -> Slot {
    function.slot()
}

/// For a setting that can't change a result.
pub fn accept() -> Slot {
    slot(|| -> Result { Ok(()) })
}

/// For the function that frees a `T`.
pub fn release<T>() -> Slot {
    slot(|object: Option<Box<T>>| drop(object))
}

pub trait Function<Arguments>: Copy {
    fn slot(self) -> Slot;
}

macro_rules! functions {
    () => { functions!(@one); };
    ($first:ident $($rest:ident)*) => { functions!(@one $first $($rest)*); functions!($($rest)*); };
    (@one $($A:ident)*) => {
        impl<Z: Fn($($A),*) -> R + Copy, R: Outcome, $($A: Argument),*> Function<($($A,)*)> for Z {
            fn slot(self) -> Slot {
                #[allow(non_snake_case)]
                unsafe extern "system" fn call<Z: Fn($($A),*) -> R, R: Outcome, $($A: Argument),*>(
                    $($A: $A::Raw),*
                ) -> R::Raw {
                    const { assert!(size_of::<Z>() == 0) };
                    // SAFETY: the function has no bytes, and `slot` was given one that can be copied.
                    // The caller vouches for the arguments.
                    guarded(|| Ok(unsafe { std::mem::zeroed::<Z>()($($A::from_raw($A)?),*) }))
                }
                Slot((call::<Z, R, $($A),*> as *const ()).expose_provenance())
            }
        }
    };
}
functions!(A B C D E F G H I J);

/// Does `work`, and lets no panic out.
pub fn guarded<R: Outcome>(work: impl FnOnce() -> Result<R>) -> R::Raw {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        fail(Code::RuntimeException, format!("a bug in graphc: {text}"))
    });
    R::into_raw(outcome)
}

/// What a function returns.
pub trait Outcome: Sized {
    type Raw;
    fn into_raw(outcome: Result<Self>) -> Self::Raw;
}

impl Outcome for Result {
    type Raw = Option<Box<Status>>;
    fn into_raw(outcome: Result<Self>) -> Self::Raw {
        outcome.flatten().err()
    }
}

impl<T> Outcome for *const T {
    type Raw = Self;
    fn into_raw(outcome: Result<Self>) -> Self {
        outcome.unwrap_or_default()
    }
}

macro_rules! plain_outcomes {
    ($($type:ty),*) => {$(
        impl Outcome for $type {
            type Raw = Self;
            fn into_raw(outcome: Result<Self>) -> Self {
                outcome.unwrap_or_default()
            }
        }
    )*};
}
plain_outcomes!((), bool, i32, usize);

/// What a function takes.
pub trait Argument: Sized {
    type Raw;
    /// # Safety
    /// A pointer is null, or is what the header asks for until the call ends.
    unsafe fn from_raw(raw: Self::Raw) -> Result<Self>;
}

macro_rules! arguments {
    ($([$($generics:tt)*] $type:ty = |$raw:ident: $Raw:ty| $convert:expr;)*) => {$(
        impl<$($generics)*> Argument for $type {
            type Raw = $Raw;
            #[allow(unused_unsafe)]
            unsafe fn from_raw($raw: $Raw) -> Result<Self> {
                // SAFETY: it is the caller's promise.
                unsafe { $convert }
            }
        }
    )*};
}
arguments! {
    [] bool = |raw: bool| Ok(raw);
    [] i32 = |raw: i32| Ok(raw);
    [] u32 = |raw: u32| Ok(raw);
    [] i64 = |raw: i64| Ok(raw);
    [] usize = |raw: usize| Ok(raw);
    [T] *mut T = |raw: *mut T| Ok(raw);
    [T] NonNull<T> = |raw: *mut T| present(raw);
    [T] &T = |raw: *mut T| Ok(present(raw)?.as_ref());
    [T] &mut T = |raw: *mut T| Ok(present(raw)?.as_mut());
    [T] Option<&T> = |raw: *mut T| Ok(raw.as_ref());
    [T] Option<Box<T>> = |raw: *mut T| Ok(NonNull::new(raw).map(|_| Box::from_raw(raw)));
    [T] Out<T> = |raw: *mut T| present(raw).map(Out);
    [T] Array<T> = |raw: *mut T| Ok(Array(raw));
    [] &CStr = |raw: *mut c_char| Ok(CStr::from_ptr(present(raw)?.as_ptr()));
    [] &str = |raw: *mut c_char| <&CStr>::from_raw(raw)?.to_str().or(invalid("a name is not UTF-8"));
}

#[cfg(unix)]
arguments! {
    [] PathBuf = |raw: *mut c_char| {
        use std::os::unix::ffi::OsStrExt;
        Ok(std::ffi::OsStr::from_bytes(<&CStr>::from_raw(raw)?.to_bytes()).into())
    };
}

#[cfg(windows)]
arguments! {
    [] PathBuf = |raw: *mut u16| {
        use std::os::windows::ffi::OsStringExt;
        let units = std::slice::from_raw_parts(raw, libc::wcslen(present(raw)?.as_ptr()));
        Ok(std::ffi::OsString::from_wide(units).into())
    };
}

fn present<T>(pointer: *mut T) -> Result<NonNull<T>> {
    NonNull::new(pointer).map_or_else(|| invalid("an argument is null"), Ok)
}

/// Where a result goes.
pub struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    pub fn set(self, value: T) -> Result {
        // SAFETY: the caller gave room for a `T`.
        unsafe { self.0.write(value) };
        Ok(())
    }
}

/// Where a new object goes, which the caller then owns.
pub type New<T> = Out<Box<T>>;

impl<T> New<T> {
    pub fn give(self, object: T) -> Result {
        self.set(Box::new(object))
    }
}

/// An array of the caller's. Each method takes the length that came with it.
pub struct Array<T>(*mut T);

impl<T> Array<T> {
    pub fn address(&self) -> *mut T {
        self.0
    }

    pub fn slice(&self, len: usize) -> Result<&[T]> {
        match len {
            0 => Ok(&[]),
            // SAFETY: the caller gave so many elements.
            _ => Ok(unsafe { std::slice::from_raw_parts(present(self.0)?.as_ptr(), len) }),
        }
    }

    /// Writes as many of `items` as there is room for.
    pub fn fill(&self, len: usize, items: impl IntoIterator<Item = T>) -> Result {
        for (index, item) in (0..len).zip(items) {
            // SAFETY: the caller gave room for so many elements.
            unsafe { present(self.0)?.add(index).write(item) };
        }
        Ok(())
    }
}

impl<T> Array<*mut T> {
    /// Each pointer, as an argument of its own.
    pub fn each<A: Argument<Raw = *mut T>>(&self, len: usize) -> Result<Vec<A>> {
        // SAFETY: the caller vouches for the pointers in an array as for any others.
        self.slice(len)?.iter().map(|&raw| unsafe { A::from_raw(raw) }).collect()
    }
}

/// `text`, up to its first zero.
pub fn c_string(text: &str) -> CString {
    CString::new(text.split('\0').next().unwrap_or_default()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_panics_and_null_become_statuses() {
        let Slot(address) = slot(|&x: &i32, out: Out<i32>| match x {
            0 => panic!("it is {x}"),
            1 => invalid("it is odd"),
            _ => out.set(x / 2),
        });
        type Halve = extern "system" fn(Option<&i32>, &mut i32) -> Option<Box<Status>>;
        // SAFETY: the C function has this signature.
        let halve: Halve = unsafe { std::mem::transmute(address) };
        let mut half = 0;
        let statuses = [Some(&0), Some(&1), None, Some(&6)].map(|x| halve(x, &mut half));
        let messages = statuses.map(|status| status.map(|it| it.message.into_string().unwrap()));
        let wanted = ["a bug in graphc: it is 0", "it is odd", "an argument is null"];
        assert!(messages.iter().flatten().eq(wanted) && half == 3);
    }
}
