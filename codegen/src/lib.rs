//! Plans to native code.
