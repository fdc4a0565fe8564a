//! Ops whose memory must grow no faster than their operands, and which compile once for all sizes.

use std::f64::consts::TAU;

use graphc::{Limits, Model, Options, Session, Tensor};

use crate::{assert_near, floats};

fn session(body: &str, megabytes: u64) -> Session {
    let (folder, mut limits) = (tempfile::tempdir().unwrap(), Limits::default());
    let path = folder.path().join("model.gir");
    std::fs::write(&path, format!("gir 1\ndim n = 9\n{body}\noutput y = %y")).unwrap();
    limits.memory = megabytes << 20;
    let model = Model::load_with_limits(path, limits).unwrap();
    Session::new(&model, &Options::new().threads(2).paranoid(true)).unwrap()
}

#[test]
fn one_compilation_transforms_every_length() {
    let session = session("input x : f32[1, n, 1]\n%y = fft(%x, one_sided=true)", 64);
    for n in [16_384, 2048, 12, 13, 400, 4099, 44_100, 65_537] {
        let wave = |j: usize| ((TAU * (5 * j) as f64 / n as f64).sin() / n as f64) as f32;
        let x = Tensor::new(&[1, n, 1], &Vec::from_iter((0..n).map(wave))).unwrap();
        let mut expected = vec![0.0; 2 * (n / 2 + 1)];
        expected[2 * 5 + 1] = -0.5;
        assert_near(floats(&session.run(&[("x", x.view())]).unwrap()["y"]), &expected);
    }
    assert_eq!(session.compilations(), 2, "one for the first length, and one for the rest");
}

#[test]
fn suppression_takes_memory_for_each_box_and_not_each_pair() {
    let body = "input boxes : f32[1, n, 4]\ninput scores : f32[1, 1, n]
        %thresholds = constant f32[2] [0.5, nan]
        %y = non_max_suppression(%boxes, %scores, %thresholds, count=n)";
    let session = session(body, 4);
    for n in [30_000, 8400, 10, 1000] {
        // Pairs of equal boxes, in a row.
        let the_box = |at: usize| [0.0, (at / 2) as f32, 1.0, (at / 2 + 1) as f32];
        let boxes = Tensor::new(&[1, n, 4], &Vec::from_iter((0..n).flat_map(the_box))).unwrap();
        let scores = Tensor::new(&[1, 1, n], &Vec::from_iter((0..n).map(|at| at as f32))).unwrap();
        let outputs = session.run(&[("boxes", boxes.view()), ("scores", scores.view())]).unwrap();
        let kept = Vec::from_iter((0..n as i32).rev().step_by(2));
        let expected = [vec![n as i32 / 2], kept, vec![0; n / 2]].concat();
        assert!(outputs["y"].as_slice::<i32>().unwrap() == expected);
    }
    assert_eq!(session.compilations(), 2);
}

#[test]
fn a_large_box_costs_the_others_nothing() {
    let body = "input boxes : f32[500, 4]\ninput images : i64[500]
        %columns = iota(length=300)
        %ramp = cast(%columns, to=f32)
        %row = reshape(%ramp, shape=[1, 1, 300, 1])
        %x = broadcast(%row, shape=[1, 200, 300, 8])
        %y = roi_align(%x, %boxes, %images, bins=[2, 2])";
    let session = session(body, 8);
    let run = |large: [f32; 4], image: i64| {
        let boxes = [&large[..], &[1.0, 1.0, 4.0, 4.0].repeat(499)].concat();
        let boxes = Tensor::new(&[500, 4], &boxes).unwrap();
        let images = Tensor::new(&[500], &[image; 500]).unwrap();
        session.run(&[("boxes", boxes.view()), ("images", images.view())])
    };
    // The mean of a ramp is its value in the middle.
    let bins = |width: f32| [[1.0 + width / 4.0; 8], [1.0 + width * 0.75; 8]].concat().repeat(2);
    for width in [8.0, 64.0, 256.0] {
        let outputs = run([1.0, 0.0, width, 128.0], 0).unwrap();
        assert_near(floats(&outputs["y"]), &[bins(width), bins(4.0).repeat(499)].concat());
    }
    let outputs = run([-1e30, -1e30, 3e30, f32::INFINITY], -1).unwrap();
    assert_eq!(floats(&outputs["y"])[..32], [0.0; 32]);
    assert!(run([0.0; 4], 1).unwrap_err().to_string().contains("out of range"));
    assert_eq!(session.compilations(), 1);
}

#[test]
fn the_count_of_a_top_k_may_change() {
    let session = session("input x : f32[n]\n%y = sort(%x, axis=0, count=div(n, 3))", 4);
    for n in [5, 2, 300, 40] {
        let x = Tensor::new(&[3 * n], &Vec::from_iter((0..3 * n).map(|at| -(at as f32)))).unwrap();
        let outputs = session.run(&[("x", x.view())]).unwrap();
        let expected = Vec::from_iter((0..3 * n as i64).rev().take(n));
        assert_eq!(outputs["y"].as_slice::<i64>().unwrap(), expected);
    }
    assert_eq!(session.compilations(), 2);
}
