//! `check`, against expected outputs and through a state.

use crate::{Folder, assert_has};

#[test]
fn expected_outputs_are_held_to_a_tolerance() {
    let folder = Folder::with_identity(&[("x", "f32[2]"), ("n", "i64[1]")]);
    let (x, n) = (("x", "f32[2] [1, 100]"), ("n", "i64[1] [9007199254740992]"));
    folder.write_tensors("in.npz", &[x, n]);
    let command = "check model.gir -i in.npz --expected out.npz";
    for (expected, flags, status, part) in [
        (&[x, n][..], "", 0, "Distance from out.npz"),
        (&[("x", "f32[2] [1.05, 100]")], "", 0, "5.0e-4 1.0e-3"),
        (&[("x", "f32[2] [2, 100]"), n], "", 1, "than allowed: x\n"),
        (&[("x", "f32[2] [2, 100]")], "--tolerance 0.02", 0, "1.0e-2 2.0e-2"),
        (&[("x", "f32[2] [nan, 100]")], "--tolerance 1", 1, "than allowed: x\n"),
        (&[x, ("n", "i64[1] [9007199254740993]")], "", 1, "than allowed: n\n"),
        (&[("x", "f32[1, 2] [1, 100]")], "", 1, "is f32[2], and f32[1, 2] is expected"),
        (&[("z", "f32[] [1]")], "", 1, "holds z, which is none of the outputs: x, n"),
    ] {
        folder.write_tensors("out.npz", expected);
        let texts = Folder::finish(&mut folder.command(&format!("{command} {flags}")), status);
        assert_has(&texts.concat(), &[part]);
    }
}

#[test]
fn a_carried_cache_is_checked_as_it_grows() {
    let folder = Folder::with_model(
        "gir 1\ndim n = 2\ninput past.0 : f32[n, 2]\ninput x : f32[1, 2]\n%new = neg(%x)
        %all = concat(%past.0, %new, axis=0)\n%sum = reduce_sum(%all, axes=[0])
        output present.0 = %all\noutput sum = %sum",
    );
    let inputs = [("past.0", "f32[2, 2] [1, 2, 3, 4]"), ("x", "f32[1, 2] [5, 6]")];
    folder.write_tensors("in.npz", &inputs);
    let all = ("present.0", "f32[3, 2] [1, 2, 3, 4, -5, -6]");
    folder.write_tensors("out.npz", &[all, ("sum", "f32[1, 2] [-1, 0]")]);
    let command = "check model.gir -i in.npz --expected out.npz --tolerance 0 --carry";
    let printed = folder.succeed(&format!("{command} present.*=past.*"));
    assert_has(&printed, &["present.0 0.0e0 0.0e0 0.0e0"]);
    folder.fail(&format!("{command} absent=past.0"), 1, &["absent"]);
}
