//! Convs and norms on images with flat regions, holes and outliers.

use graphc::{Model, Options, Session, Tensor};

use crate::floats;

const SIDE: usize = 22;
const CHANNELS: usize = 48;
const RANDOM: &str = "random(1, -1.0, 1.0)";

fn conv(weights: &str, then: &str) -> Model {
    let source = format!(
        "gir 1
        input x : f32[1, {SIDE}, {SIDE}, {CHANNELS}]
        %w = constant f32[{CHANNELS}, 3, 3, {CHANNELS}] {weights}
        %sums = conv(%x, %w, before=[1, 1], after=[1, 1])
        %y = {then}
        output y = %y"
    );
    Model::from_gir(&source).unwrap()
}

/// An image whose pixel at each row and column is `change` of a random one.
fn image(change: impl Fn([usize; 2], f32) -> f32) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(1);
    let pixel = |index: usize| [index / CHANNELS / SIDE, index / CHANNELS % SIDE];
    let elements: Vec<_> =
        (0..SIDE * SIDE * CHANNELS).map(|index| change(pixel(index), rng.f32() - 0.5)).collect();
    Tensor::new(&[1, SIDE, SIDE, CHANNELS], &elements).unwrap()
}

fn run(model: &Model, options: Options, x: &Tensor) -> Tensor {
    Session::new(model, &options).unwrap().run(&[("x", x.view())]).unwrap()["y"].clone()
}

fn explain(model: &Model) -> String {
    let session = Session::new(model, &Options::new()).unwrap();
    session.explain(&[("x", image(|_, x| x).view())]).unwrap().to_string()
}

#[test]
fn an_outlier_reaches_only_the_pixels_that_read_it() {
    let model = conv(RANDOM, "add(%sums, 0.5)");
    assert!(explain(&model).contains("gemm [36,"));
    for outlier in [1e20, -3e38, 1e6, f32::INFINITY, f32::NAN] {
        let x = image(|at, x| if at == [9, 9] || at == [SIDE - 1; 2] { outlier } else { x });
        let direct = run(&model, Options::new().disable("winograd"), &x);
        for threads in [1, 2] {
            let fast = run(&model, Options::new().threads(threads), &x);
            for (index, (&fast, &direct)) in floats(&fast).iter().zip(floats(&direct)).enumerate() {
                let is_same = fast == direct || (fast.is_nan() && direct.is_nan());
                let allowed = if direct.abs() < 20.0 { 2e-4 } else { 2e-4 * outlier.abs() };
                assert!(
                    is_same || (fast - direct).abs() < allowed,
                    "{index}: {fast}, not {direct}"
                );
            }
        }
    }
}

#[test]
fn the_inside_of_a_hole_is_exactly_zero() {
    let x = image(|at, x| if at.iter().all(|at| (5..10).contains(at)) { 0.0 } else { x });
    let y = run(&conv(RANDOM, "abs(%sums)"), Options::new(), &x);
    let zeros = floats(&y).iter().filter(|&&y| y == 0.0).count();
    assert_eq!(zeros, 3 * 3 * CHANNELS);
}

#[test]
fn a_count_of_ones_is_exact() {
    let model = conv("splat(1.0)", "div(%sums, 48.0)");
    let y = run(&model, Options::new(), &image(|[row, _], _| f32::from(row != 7)));
    let at = |row: usize| floats(&y)[(row * SIDE + 5) * CHANNELS];
    assert_eq!([0, 3, 6, 7, 8, 9].map(at), [6.0, 9.0, 6.0, 6.0, 6.0, 9.0]);
    assert!(explain(&model).contains("a direct sum may be exact"));
}

#[test]
fn equal_windows_compare_equal() {
    let then = "slice(%sums, starts=[0, 1, 1, 0], counts=[1, 1, 1, 48])\n%same = equal(%sums, %y)";
    let source = conv(RANDOM, &format!("{then}\noutput same = %same"));
    let session = Session::new(&source, &Options::new()).unwrap();
    let outputs = session.run(&[("x", image(|_, _| 0.7).view())]).unwrap();
    let equal = outputs["same"].as_slice::<bool>().unwrap().iter().filter(|&&same| same).count();
    assert_eq!(equal, (SIDE - 2) * (SIDE - 2) * CHANNELS);
}

#[test]
fn an_infinite_weight_gives_infinity() {
    let source = "gir 1
        input x : f32[1, 22, 22, 48]
        %finite = constant f32[48, 3, 3, 48] random(1, 0.5, 1.0)
        %w = div(%finite, 0.0)
        %y = conv(%x, %w)
        output y = %y";
    let y = run(&Model::from_gir(source).unwrap(), Options::new(), &image(|_, x| x + 1.0));
    assert!(floats(&y).iter().all(|&y| y == f32::INFINITY));
}

#[test]
fn the_instance_norm_of_a_flat_image_is_zero() {
    let source = "gir 1
        input x : f32[1, 22, 22, 48]
        %w = constant f32[48, 1, 1, 48] random(1, -1.0, 1.0)
        %features = conv(%x, %w)
        %planes = transpose(%features, axes=[0, 3, 1, 2])
        %rows = reshape(%planes, shape=[1, 48, 484])
        %normal = layer_norm(%rows, epsilon=0.00001)
        %back = reshape(%normal, shape=[1, 48, 22, 22])
        %y = transpose(%back, axes=[0, 2, 3, 1])
        output y = %y";
    let model = Model::from_gir(source).unwrap();
    assert!(explain(&model).contains("reduce-sum-across"));
    let y = run(&model, Options::new(), &image(|_, _| 255.0));
    assert!(floats(&y).iter().all(|&y| y == 0.0));
}
