//! An option that can have no effect is an error.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use graphc::{Answer, ErrorKind, Heuristic, Isa, Options, Question, Session, Topic};

use crate::common::{tokens, transformer};
use crate::{run, session};

#[track_caller]
fn assert_refused(options: Options, phrase: &str) {
    let error = Session::new(&transformer(false), &options).unwrap_err();
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains(phrase), "{error}");
}

#[test]
fn a_misspelt_choice_is_refused() {
    let cases = [
        (Topic::NormStrategy, "banana", "along-row"),
        (Topic::PadMm, "blocked", "pad-input"),
        (Topic::GemmTile, "6x63", "is no choice of gemm-tile"),
        (Topic::GemmBlocking, "96", "96xall"),
        (Topic::Threads, "", "one, all"),
    ];
    for (topic, choice, phrase) in cases {
        assert_refused(Options::new().force(topic, choice), phrase);
    }
}

#[test]
fn every_candidate_can_be_forced() {
    struct Listener(Arc<Mutex<BTreeSet<(Topic, String)>>>);
    impl Heuristic for Listener {
        fn name(&self) -> &str {
            "listener"
        }

        fn choose(&self, question: &Question) -> Option<Answer> {
            let candidates = question.candidates().map(|name| (question.topic(), name.to_owned()));
            self.0.lock().unwrap().extend(candidates);
            None
        }
    }
    let heard = Arc::default();
    let options = Options::new().threads(2).heuristic(Listener(Arc::clone(&heard)));
    run(&session(false, options), &tokens(4, 101, 0));
    let heard = heard.lock().unwrap();
    assert!(heard.len() > 8, "{heard:?}");
    session(false, heard.iter().fold(Options::new(), |all, (topic, name)| all.force(*topic, name)));
}

#[test]
fn an_instruction_set_of_another_architecture_is_refused() {
    let x86 = [Isa::Avx2, Isa::AvxVnni, Isa::Avx512, Isa::Avx512Vnni, Isa::Avx512Bf16];
    let arm = [Isa::Neon, Isa::NeonDotprod, Isa::NeonI8mm, Isa::NeonBf16];
    for (architecture, isas) in [("x86_64", &x86[..]), ("aarch64", &arm)] {
        for &isa in isas {
            match architecture == std::env::consts::ARCH {
                true => drop(session(false, Options::new().isa(isa))),
                false => assert_refused(Options::new().isa(isa), "is no instruction set of"),
            }
        }
    }
}
