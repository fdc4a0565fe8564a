//! Convolutions, pools and resizing.

use graphc_ir::{DType, Tensor};
use itertools::iproduct;

use super::support::*;

#[test]
fn transposed_convolution_spreads_each_input_over_its_kernel() {
    const LENGTH: usize = 4;
    for (taps, stride, dilation, pad, extra) in iproduct!(1..=5, 1..=4, 1..=3, 0..=1, 0..=1) {
        // Two groups, each of one input channel and two output channels.
        let (x, w) = (mixed(&[1, 2, LENGTH], 1), mixed(&[2, 2, taps], 2));
        let (inputs, weights) = (x.to_floats().unwrap(), w.to_floats().unwrap());
        let length = (LENGTH - 1) * stride + (taps - 1) * dilation + 1 + extra - pad;
        let mut sums = vec![0.0; 4 * length];
        for (channel, at, tap) in iproduct!(0..4, 0..LENGTH, 0..taps) {
            if let Some(target) = (at * stride + tap * dilation).checked_sub(pad) {
                sums[channel * length + target] +=
                    inputs[channel / 2 * LENGTH + at] * weights[channel * taps + tap];
            }
        }
        let [stride, dilation, pad, extra] = [stride, dilation, pad, extra].map(|n| n as i64);
        let conv = node("y = ConvTranspose x w").int("group", 2).ints("strides", &[stride]);
        let conv = conv.ints("dilations", &[dilation]).ints("pads", &[pad, 0]);
        let y = apply(conv.ints("output_padding", &[extra]), &[x, w]);
        assert_close(&y, &Tensor::from_floats(DType::F32, &[1, 4, length], sums).unwrap());
    }
}

#[test]
fn transposed_convolution_keeps_infinity_within_the_kernel() {
    let conv = node("y = ConvTranspose x w").ints("strides", &[2]);
    let y =
        apply(conv, &[floats(&[1, 1, 2], &[f32::INFINITY, 1.0]), floats(&[1, 1, 3], &[1.0; 3])]);
    assert_eq!(y.as_slice::<f32>().unwrap()[2..], [f32::INFINITY, 1.0, 1.0]);
}

#[test]
fn an_average_counts_stated_padding_if_asked_but_never_the_overhang() {
    let pool = node("y = AveragePool x").ints("kernel_shape", &[3]).ints("strides", &[3]);
    let pool = pool.ints("pads", &[1, 0]).int("ceil_mode", 1);
    let x = [floats(&[1, 1, 4], &[3.0, 6.0, 2.0, 4.0])];
    assert_eq!(apply(pool.clone(), &x), floats(&[1, 1, 2], &[4.5, 3.0]));
    assert_eq!(apply(pool.int("count_include_pad", 1), &x), floats(&[1, 1, 2], &[3.0, 3.0]));
}

#[test]
fn a_max_pool_finds_the_first_maximum_and_never_the_padding() {
    let pool = node("y at = MaxPool x").ints("kernel_shape", &[2]).ints("pads", &[1, 0]);
    let x = floats(&[1, 2, 2], &[-3.0, -3.0, f32::NEG_INFINITY, 1.0]);
    let outputs = try_apply(23, pool, std::slice::from_ref(&x)).unwrap();
    assert_eq!(outputs, [x, integers(&[1, 2, 2], &[0, 0, 2, 3])]);
}

#[test]
fn resizing_places_its_samples_as_asked() {
    let cases = [
        ("nearest", "half_pixel", [0.0, 0.0, 6.0, 6.0]),
        ("linear", "half_pixel", [0.0, 1.5, 4.5, 6.0]),
        ("linear", "asymmetric", [0.0, 3.0, 6.0, 6.0]),
        ("linear", "align_corners", [0.0, 2.0, 4.0, 6.0]),
        ("cubic", "asymmetric", [0.0, 3.0, 6.0, 6.5625]),
    ];
    for (mode, placement, expected) in cases {
        let resize = node("y = Resize x _ _ sizes").text("mode", mode);
        let resize = resize.text("coordinate_transformation_mode", placement);
        let y = apply(resize, &[floats(&[2], &[0.0, 6.0]), vector(&[4])]);
        assert_close(&y, &floats(&[4], &expected));
    }
}

#[test]
fn grid_samples_outside_follow_the_padding_mode() {
    let inputs = [floats(&[1, 1, 2], &[2.0, 4.0]), floats(&[1, 2, 1], &[0.0, 2.0])];
    for (padding, outside) in [("zeros", 2.0), ("border", 4.0), ("reflection", 3.0)] {
        let sample = node("y = GridSample x grid").int("align_corners", 1);
        let y = apply(sample.text("padding_mode", padding), &inputs);
        assert_eq!(y, floats(&[1, 1, 2], &[3.0, outside]));
    }
}

/// The pixels that a nearest resize takes from a row of 60.
fn nearest_pixels(scale: f32, placement: &str, rounding: &str) -> Vec<f64> {
    let resize = node("y = Resize x _ scales").text("coordinate_transformation_mode", placement);
    let row = Tensor::from_floats(DType::F32, &[60], (0..60).map(f64::from)).unwrap();
    apply(resize.text("nearest_mode", rounding), &[row, floats(&[1], &[scale])])
        .to_floats()
        .unwrap()
}

#[test]
fn nearest_resizing_is_not_misled_by_a_rounded_scale() {
    for (over, under) in [(1, 3), (1, 5), (4, 5), (2, 3), (1, 10)] {
        let pixels = nearest_pixels(over as f32 / under as f32, "asymmetric", "floor");
        let expected: Vec<_> =
            (0..60 * over / under).map(|at| f64::from(at * under / over)).collect();
        assert_eq!(pixels, expected, "{over}/{under}");
    }
    assert_eq!(nearest_pixels(0.2, "half_pixel", "floor")[..4], [2.0, 7.0, 12.0, 17.0]);
    assert_eq!(nearest_pixels(0.1, "half_pixel", "round_prefer_ceil")[..3], [5.0, 15.0, 25.0]);
    assert_eq!(nearest_pixels(0.7, "asymmetric", "ceil")[7], 10.0);
}

#[test]
fn an_input_smaller_than_the_kernel_is_refused() {
    let (x, phrases) = (counting(&[1, 1, 2]), ["axis 2 has extent 2", "spans 3"]);
    for stride in [1, 2] {
        let conv = node("y = Conv x w").ints("strides", &[stride]);
        assert_refused(try_apply(23, conv, &[x.clone(), counting(&[1, 1, 3])]), &phrases);
        for name in ["MaxPool", "AveragePool", "LpPool"] {
            let pool = node(&format!("y = {name} x")).ints("kernel_shape", &[3]);
            let pool = pool.ints("strides", &[stride]);
            assert_refused(try_apply(23, pool, std::slice::from_ref(&x)), &phrases);
        }
    }
}

#[test]
fn padding_and_overhang_make_room_for_the_kernel() {
    let (x, pool) = ([floats(&[1, 1, 2], &[1.0, 5.0])], node("y = MaxPool x"));
    let (pool, peak) = (pool.ints("kernel_shape", &[3]), floats(&[1, 1, 1], &[5.0]));
    assert_eq!(apply(pool.clone().ints("pads", &[1, 0]), &x), peak);
    assert_eq!(apply(pool.ints("strides", &[2]).int("ceil_mode", 1), &x), peak);
}

#[test]
fn code_for_a_symbolic_dimension_does_not_serve_one_smaller_than_the_kernel() {
    let conv = graph([node("y = Conv x w")], "y").input("x", DType::F32, "1 1 n");
    let model = conv.constant("w", counting(&[1, 1, 3])).model().load().unwrap();
    let graph = run(&model, &[counting(&[1, 1, 8])]).unwrap().segments.remove(0);
    assert!(serves(&graph, &[("n", 3)]) && !serves(&graph, &[("n", 2)]));
}

#[test]
fn a_scale_that_changes_no_size_changes_no_pixel() {
    for mode in ["nearest", "linear"] {
        let (resize, x) = (node("y = Resize x _ scales").text("mode", mode), counting(&[3]));
        let resize = resize.text("coordinate_transformation_mode", "asymmetric");
        assert_eq!(
            apply(resize.text("nearest_mode", "floor"), &[x.clone(), floats(&[1], &[1.2])]),
            x
        );
    }
}
