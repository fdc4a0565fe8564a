//! Integer GEMMs at the very limits of the shortcuts that x86 takes without VNNI.

use graphc::{Isa, Model, Options, Session, Tensor};

/// Checks the accumulators on every instruction set, and that those without VNNI use `kernel`.
fn assert_accumulators(body: &str, x: &Tensor, expected: &[i32], kernel: &str) {
    let source = format!("gir 1\ninput x : {}{:?}\n{body}\noutput y = %y", x.dtype(), x.shape());
    let (model, inputs) = (Model::from_gir(&source).unwrap(), [("x", x.view())]);
    for isa in graphc_kernels::host_isas() {
        let session = Session::new(&model, &Options::new().isa(isa)).unwrap();
        let outputs = session.run(&inputs).unwrap();
        assert!(outputs["y"].as_slice::<i32>().unwrap() == expected, "{isa}: {body}");
        let report = session.explain(&inputs).unwrap();
        assert!(!matches!(isa, Isa::Avx2 | Isa::Avx512) || report.contains(kernel), "{report}");
    }
}

#[test]
fn only_weights_of_seven_bits_are_summed_in_pairs() {
    let x = Tensor::new(&[7, 10], &[255_u8; 70]).unwrap();
    for (first, rest, kernel) in
        [(64, 64, "i7x"), (-64, -64, "i7x"), (64, 65, ".u8x"), (-65, -64, ".u8x")]
    {
        let body = format!(
            "%first = constant i8[1, 20] splat({first})
            %rest = constant i8[9, 20] splat({rest})
            %w = concat(%first, %rest, axis=0)
            %y = matmul(%x, %w)"
        );
        assert_accumulators(&body, &x, &[255 * (first + 9 * rest); 7 * 20], kernel);
    }
}

#[test]
fn activations_that_would_saturate_are_split() {
    let rows: [fn(usize) -> u8; 5] = [
        |_| 255,
        |at| if at % 4 < 2 { 255 } else { 0 },
        |at| if at % 50 < 2 { 255 } else { 0 },
        |at| 192 + (at % 2) as u8,
        |at| (at * 37) as u8,
    ];
    for (k, weight, zero) in itertools::iproduct!([3, 70, 1000], [-128, 127], [0, 128]) {
        let levels: Vec<_> = rows.iter().flat_map(|row| (0..k).map(row)).collect();
        let sum = |row: &[u8]| row.iter().map(|&level| (i32::from(level) - zero) * weight).sum();
        let sums: Vec<_> = levels.chunks(k).flat_map(|row| [sum(row); 70]).collect();
        let body = format!(
            "%w = constant i8[{k}, 70] splat({weight})
            %y = matmul(%x, %w, u8 {zero}, i8 0)"
        );
        assert_accumulators(&body, &Tensor::new(&[5, k], &levels).unwrap(), &sums, "rows.split");
    }
}

#[test]
fn the_windows_of_a_wide_conv_are_split_too() {
    let x = Tensor::new(&[1, 3, 3, 64], &[255_u8; 9 * 64]).unwrap();
    let body = "%w = constant i8[256, 3, 3, 64] splat(-128)
        %y = conv(%x, %w, u8 5, i8 0, strides=[2, 2], before=[1, 1], after=[1, 1])";
    assert_accumulators(body, &x, &[250 * -128 * 4 * 64; 4 * 256], "rows.split");
}

#[test]
fn winograd_takes_only_accumulators_that_fit_26_bits() {
    for (channels, weight, kernel) in
        [(114, -128, "i16x6.i16x"), (115, -128, "i8x"), (115, 127, "i16x6.i16x"), (116, 127, "i8x")]
    {
        for (level, zero) in [(255_u8, 0), (0, 255)] {
            let x = Tensor::new(&[1, 18, 18, channels], &vec![level; 324 * channels]).unwrap();
            let body = format!(
                "%w = constant i8[64, 3, 3, {channels}] random(0, {weight}, {weight}.0)
                %y = conv(%x, %w, u8 {zero}, i8 0)"
            );
            let sum = (i32::from(level) - zero) * weight * 9 * channels as i32;
            assert_accumulators(&body, &x, &[sum; 256 * 64], kernel);
        }
    }
}

#[test]
fn winograds_greatest_transformed_input_fits_16_bits() {
    // Along each axis, the first transformed line is 4, 0, −5, 0 and 1 times five pixels.
    let level = |y: usize, x: usize| if (y % 4 == 2) == (x % 4 == 2) { 255_u8 } else { 0 };
    let pixels = itertools::iproduct!(0..18, 0..18, 0..64).map(|(y, x, _)| level(y, x));
    let x = Tensor::new(&[1, 18, 18, 64], &pixels.collect::<Vec<_>>()).unwrap();
    let sums = itertools::iproduct!(0..16, 0..16, 0..64).map(|(y, x, _)| {
        let taps = itertools::iproduct!(y..y + 3, x..x + 3);
        taps.map(|(y, x)| 64 * 127 * i32::from(level(y, x))).sum()
    });
    let body = "%w = constant i8[64, 3, 3, 64] splat(127)\n%y = conv(%x, %w)";
    assert_accumulators(body, &x, &sums.collect::<Vec<_>>(), "i16x6.i16x");
}
