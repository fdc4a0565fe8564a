//! A process that may not generate code gets the interpreter, and a warning. The ban can't be
//! lifted, so this test has a process to itself.

#![cfg(target_os = "linux")]

mod common;

use std::sync::{Arc, Mutex};

use graphc::internal::are_identical;
use graphc::{Options, Session};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

#[derive(Default)]
struct Warnings(Mutex<String>);

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event) {
        *self.0.lock().unwrap() += &format!("{event:?}");
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn the_interpreter_takes_over_with_a_warning() {
    let (model, tokens) = (common::transformer(false), common::tokens(2, 9, 0));
    let run = |options: Options| {
        Session::new(&model, &options).unwrap().run(&[("tokens", tokens.view())]).unwrap()
    };
    let refuse_new_code = libc::c_ulong::from(libc::PR_MDWE_REFUSE_EXEC_GAIN);
    // SAFETY: this request takes no pointer.
    let is_banned =
        unsafe { libc::prctl(libc::PR_SET_MDWE, refuse_new_code, 0_u64, 0_u64, 0_u64) } == 0;

    let warnings = Arc::new(Warnings::default());
    let outputs = tracing::subscriber::with_default(warnings.clone(), || run(Options::new()));
    // Linux before 6.3 has no such ban, and then there is nothing to warn of.
    assert_eq!(warnings.0.lock().unwrap().contains("runs on the interpreter"), is_banned);
    assert_eq!(outputs["y"].shape(), [2, 9, common::WIDTH]);
    assert!(!is_banned || are_identical(&outputs["y"], &run(Options::new().interpret(true))["y"]));
}
