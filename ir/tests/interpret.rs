//! The interpreter, against values that were worked out without it.

use graphc_ir::{ErrorKind, Limits, Result, Tensor, interpret, text};

/// The value of one op. A tensor operand is written in braces, as `{u8[2] [1, 2]}`.
fn evaluate(expression: &str) -> Result<Tensor> {
    let (mut source, mut call) = ("gir 1\n".to_owned(), String::new());
    for (position, piece) in expression.split(['{', '}']).enumerate() {
        if position % 2 == 0 {
            call += piece;
        } else {
            source += &format!("%{position} = constant {piece}\n");
            call += &format!("%{position}");
        }
    }
    let source = format!("{source}%y = {call}\noutput y = %y");
    let graph = text::parse(&source, None, Limits::default())?;
    Ok(interpret::run(&graph, &[], &Default::default())?.remove(0))
}

/// Checks cases of `op => result;`. Floats may differ by `tolerance` of their magnitude.
fn check(tolerance: f64, cases: &str) {
    for case in cases.split(';').map(str::trim).filter(|case| !case.is_empty()) {
        let (expression, result) = case.split_once("=>").unwrap();
        let [actual, expected] = [expression, &format!("constant {result}")]
            .map(|text| evaluate(text).unwrap_or_else(|error| panic!("{case}: {error}")));
        let is_near = |(a, b): (f64, f64)| {
            (a.is_nan() && b.is_nan())
                || a.to_bits() == b.to_bits()
                || (b.is_normal() && (a - b).abs() <= tolerance * b.abs())
        };
        let mut pairs = actual.to_floats().unwrap().into_iter().zip(expected.to_floats().unwrap());
        let is_close =
            actual.ty() == expected.ty() && actual.dtype().is_float() && pairs.all(is_near);
        assert!(actual == expected || is_close, "{case}, but it is {actual:?}");
    }
}

#[test]
fn exact_float_functions() {
    check(
        0.0,
        "
        neg({f32[2] [0, -2]}) => f32[2] [-0.0, 2];
        abs({f32[2] [-0.0, -inf]}) => f32[2] [0, inf];
        sign({f32[4] [-3, 0, 0.1, nan]}) => f32[4] [-1, 0, 1, nan];
        floor({f32[2] [-1.5, 1.5]}) => f32[2] [-2, 1];
        ceil({f32[2] [-0.5, 1.5]}) => f32[2] [-0.0, 2];
        round({f32[4] [0.5, 1.5, 2.5, -2.6]}) => f32[4] [0, 2, 2, -3];
        sqrt({f32[2] [6.25, -1]}) => f32[2] [2.5, nan];
        is_nan({f32[2] [inf, nan]}) => bool[2] [false, true];
        add({f32[2, 1] [10, 20]}, {f32[1, 2] [1, 2]}) => f32[2, 2] [11, 12, 21, 22];
        add(f16 2048, f16 1) => f16[] [2048];
        sub({f32[2] [3, inf]}, inf) => f32[2] [-inf, nan];
        mul({f32[2] [-3, inf]}, 0) => f32[2] [-0.0, nan];
        div({f32[3] [1, -1, 0]}, 0) => f32[3] [inf, -inf, nan];
        rem({f32[2] [5.5, -5.5]}, 2) => f32[2] [1.5, -1.5];
        pow({f32[3] [4, -8, nan]}, {f32[3] [-0.5, 0.5, 0]}) => f32[3] [0.5, nan, 1];
        min({f32[3] [1, nan, 2]}, {f32[3] [2, 1, nan]}) => f32[3] [1, nan, nan];
        max({f32[3] [1, nan, 2]}, {f32[3] [2, 1, nan]}) => f32[3] [2, nan, nan];
        equal({f32[2] [0, nan]}, {f32[2] [-0.0, nan]}) => bool[2] [true, false];
        less({f32[3] [0, 1, nan]}, 1) => bool[3] [true, false, false];
        less_equal({f32[3] [2, 1, nan]}, 1) => bool[3] [false, true, false];
        mul_add(2, 3, 4) => f32[] [10];
        select({bool[2] [true, false]}, 1, nan) => f32[2] [1, nan];
    ",
    );
}

#[test]
fn approximate_float_functions() {
    check(
        2e-7,
        "
        exp({f32[2] [1, -inf]}) => f32[2] [2.7182818, 0];
        log({f32[3] [2, 0, -1]}) => f32[3] [0.69314718, -inf, nan];
        log1p({f32[2] [1, 1e-20]}) => f32[2] [0.69314718, 1e-20];
        erf(1) => f32[] [0.84270079];
        tanh({f32[2] [1, -inf]}) => f32[2] [0.76159416, -1];
        sigmoid({f32[3] [1, -inf, inf]}) => f32[3] [0.73105858, 0, 1];
        sigmoid(f64 -740) => f64[] [4.2e-322];
        sin(1) => f32[] [0.84147098];
        cos(1) => f32[] [0.54030231];
        tan(1) => f32[] [1.5574077];
        asin(0.5) => f32[] [0.52359878];
        acos(0.5) => f32[] [1.0471976];
        atan(1) => f32[] [0.78539816];
        sinh(1) => f32[] [1.1752012];
        cosh(1) => f32[] [1.5430806];
        asinh(0.75) => f32[] [0.69314718];
        acosh(1.25) => f32[] [0.69314718];
        atanh(0.6) => f32[] [0.69314718];
        gelu({f32[3] [1, -1, -inf]}) => f32[3] [0.84134475, -0.15865525, nan];
        gelu_tanh({f32[2] [1, -inf]}) => f32[2] [0.84119199, nan];
        silu({f32[2] [1, -inf]}) => f32[2] [0.73105858, nan];
        silu_mul(1, 2) => f32[] [1.4621172];
    ",
    );
}

#[test]
fn integer_functions() {
    check(
        0.0,
        "
        neg({i8[2] [1, -128]}) => i8[2] [-1, -128];
        abs({i8[2] [-1, -128]}) => i8[2] [1, -128];
        sign(u64 18446744073709551615) => u64[] [1];
        add(u8 200, u8 100) => u8[] [44];
        sub(u8 0, u8 1) => u8[] [255];
        mul(i64 9007199254740993, i64 3) => i64[] [27021597764222979];
        div({i8[3] [-7, 7, -128]}, {i8[3] [2, 0, -1]}) => i8[3] [-3, 0, -128];
        div(u64 18446744073709551615, u64 2) => u64[] [9223372036854775807];
        rem({i8[3] [-7, 7, 7]}, {i8[3] [2, -2, 0]}) => i8[3] [-1, 1, 0];
        pow({i32[5] [3, 2, -1, 0, 0]}, {i32[5] [4, -1, -3, -1, 0]}) => i32[5] [81, 0, -1, 0, 1];
        max(u64 18446744073709551615, u64 1) => u64[] [18446744073709551615];
        less(u64 1, u64 18446744073709551615) => bool[] [true];
        not({bool[2] [true, false]}) => bool[2] [false, true];
        not(u8 1) => u8[] [254];
        and(u8 12, u8 10) => u8[] [8];
        or(u8 12, u8 10) => u8[] [14];
        xor(u8 12, u8 10) => u8[] [6];
        shl(i8 3, {i8[3] [6, 8, -1]}) => i8[3] [-64, 0, 0];
        shr(i8 -8, {i8[2] [1, 100]}) => i8[2] [-4, -1];
        shr(u64 18446744073709551615, {u64[2] [63, 64]}) => u64[2] [1, 0];
    ",
    );
}

#[test]
fn conversions() {
    check(
        0.0,
        "
        cast({f32[5] [-1.9, 1.9, 300, -inf, nan]}, to=i8) => i8[5] [-1, 1, 127, -128, 0];
        cast({i32[2] [300, -1]}, to=u8) => u8[2] [44, 255];
        cast({f32[3] [-0.0, 0.1, nan]}, to=bool) => bool[3] [false, true, true];
        cast({f32[2] [257, 259]}, to=bf16) => bf16[2] [256, 260];
        cast({f32[2] [65519, 65520]}, to=f16) => f16[2] [65504, inf];
        cast(f64 2049.0000001, to=f16) => f16[] [2050];
        cast(u64 18446744073709551615, to=f32) => f32[] [0x5f800000];
        cast(i64 4629700416936869889, to=bf16) => bf16[] [0x5e81];
        cast(i64 -4665729213955833855, to=bf16) => bf16[] [0xde81];
        cast(u64 9259400833873739777, to=bf16) => bf16[] [0x5f01];
        cast(i64 9007199254740993, to=f64) => f64[] [9007199254740992];
        bitcast(-2, to=u32) => u32[] [0xc0000000];
        quantize({f32[6] [1, 3, 5, 999, -999, nan]}, 2, u8 3) => u8[6] [3, 5, 5, 255, 0, 3];
        dequantize({i8[2] [-128, 127]}, 0.5, i8 127) => f32[2] [-127.5, 0];
    ",
    );
}

#[test]
fn reductions_scans_and_sorts() {
    check(
        0.0,
        "
        reduce_sum({i32[2, 2, 2] [1, 2, 3, 4, 5, 6, 7, 8]}, axes=[0, 2]) => i32[1, 2, 1] [14, 22];
        reduce_sum({f32[3] [1e8, 1, -1e8]}, axes=[0]) => f32[1] [1];
        reduce_product({u8[2, 2] [2, 16, 3, 17]}, axes=[0]) => u8[1, 2] [6, 16];
        reduce_min({f32[2, 2] [1, 2, 0, nan]}, axes=[1]) => f32[2, 1] [1, nan];
        reduce_max({i8[2] [-9, -7]}, axes=[0]) => i8[1] [-7];
        reduce_sum({f32[0] []}, axes=[0]) => f32[1] [0];
        reduce_product({f32[0] []}, axes=[0]) => f32[1] [1];
        reduce_min({u8[0] []}, axes=[0]) => u8[1] [255];
        reduce_max({f32[0] []}, axes=[0]) => f32[1] [-inf];
        reduce_arg_max({f32[2, 3] [1, 5, 5, 9, nan, nan]}, axes=[1]) => i64[2, 1] [1, 1];
        reduce_arg_min({i8[3, 1] [2, 1, 1]}, axes=[0]) => i64[1, 1] [1];
        scan_sum({i32[3, 2] [1, 2, 3, 4, 5, 6]}, axis=0) => i32[3, 2] [1, 2, 4, 6, 9, 12];
        scan_max({f32[4] [2, 1, nan, 3]}, axis=0) => f32[4] [2, 2, nan, nan];
        sort({f32[4] [2, nan, 1, 2]}, axis=0) => i64[4] [2, 0, 3, 1];
        sort({f32[4, 1] [2, nan, 1, 2]}, axis=0, descending=true) => i64[4, 1] [1, 0, 3, 2];
    ",
    );
}

#[test]
fn matmuls_convs_and_pools() {
    check(
        0.0,
        "
        matmul({f32[2, 2] [1, 2, 3, 4]}, {f32[2, 2] [5, 6, 7, 8]}) => f32[2, 2] [19, 22, 43, 50];
        matmul({f32[1, 1, 2] [1, 2]}, {f32[2, 2, 1] [3, 4, 5, 6]}) => f32[2, 1, 1] [11, 17];
        matmul({f32[1, 0] []}, {f32[0, 2] []}) => f32[1, 2] [0, 0];
        matmul({u8[1, 3] splat(255)}, {i8[3, 1] splat(-128)}) => i32[1, 1] [-97920];
        matmul({u8[2, 1] [5, 5]}, {i8[1, 2] [3, 3]}, {u8[2, 1] [1, 7]}, {i8[1, 2] [0, -1]})
            => i32[2, 2] [12, 16, -6, -8];
        conv({f32[1, 2, 3, 1] [1, 2, 3, 4, 5, 6]}, {f32[1, 2, 2, 1] [1, 10, 100, 1000]})
            => f32[1, 1, 2, 1] [5421, 6532];
        conv({f32[1, 5, 1] [1, 2, 3, 4, 5]}, {f32[1, 2, 1] [1, 10]}, strides=[2], dilations=[3],
            before=[1]) => f32[1, 2, 1] [30, 52];
        conv({f32[1, 1, 4] [1, 2, 3, 4]}, {f32[2, 1, 2] [1, 10, 100, 1000]}, groups=2)
            => f32[1, 1, 2] [21, 4300];
        conv({u8[1, 1, 1] [12]}, {i8[1, 2, 1] [3, 5]}, u8 10, i8 1, before=[1], after=[1])
            => i32[1, 2, 1] [8, 4];
        pool_max({f32[1, 3, 1] [-4, -2, -7]}, kernel=[2], before=[1], after=[1])
            => f32[1, 4, 1] [-4, -2, -2, -7];
        pool_sum({f32[1, 4, 2] [1, 2, 3, 4, 5, 6, 7, 8]}, kernel=[2], strides=[2])
            => f32[1, 2, 2] [4, 6, 12, 14];
    ",
    );
}

#[test]
fn movement() {
    check(0.0, "
        iota(length=3) => i64[3] [0, 1, 2];
        extents(dims=[4, -1]) => i64[2] [4, -1];
        reshape({u8[2, 2] [1, 2, 3, 4]}, shape=[4, 1]) => u8[4, 1] [1, 2, 3, 4];
        transpose({u8[1, 2, 3] [1, 2, 3, 4, 5, 6]}, axes=[2, 0, 1]) => u8[3, 1, 2] [1, 4, 2, 5, 3, 6];
        broadcast({u8[2, 1] [1, 2]}, shape=[2, 2]) => u8[2, 2] [1, 1, 2, 2];
        slice({u8[5] [1, 2, 3, 4, 5]}, starts=[3], counts=[2], steps=[-2]) => u8[2] [4, 2];
        pad({u8[1, 1] [1]}, u8 9, before=[1, 0], after=[0, 2]) => u8[2, 3] [9, 9, 9, 1, 9, 9];
        concat({u8[2, 1] [1, 2]}, {u8[2, 2] [3, 4, 5, 6]}, axis=1) => u8[2, 3] [1, 3, 4, 2, 5, 6];
        gather({u8[2, 3] [1, 2, 3, 4, 5, 6]}, {i64[1, 2] [-1, 0]}, axis=1) => u8[2, 1, 2] [3, 1, 6, 4];
        gather({u8[2, 0] []}, i64 -3, axis=0) => u8[0] [];
        scatter({u8[3] [1, 2, 3]}, {i64[3] [0, -1, 0]}, {u8[3] [7, 8, 9]}) => u8[3] [9, 2, 8];
        scatter_product({u8[2] [2, 3]}, {i64[2] [0, 0]}, {u8[2] [4, 5]}) => u8[2] [40, 3];
        suppress({bool[3, 3] [true, true, false, true, true, true, false, true, true]},
            {bool[3] splat(true)}) => bool[3] [true, false, true];
    ");
}

#[test]
fn fourier_transforms() {
    check(
        1e-6,
        "fft({f32[4, 1] [1, 2, 4, 8]}, one_sided=true) => f32[3, 2] [15, -15.00005e-18, -3, 6, -5, 5.00015e-18];
        fft({f32[3, 2] [0, 1, 2, 0, 0, 0]}) => f32[3, 2] [2, 1, -1, -0.7320508, -1, 2.7320508];
        fft({f32[3, 2] [0, 1, 2, 0, 0, 0]}, inverse=true) => f32[3, 2] [2, 1, -1, 2.7320508, -1, -0.7320508];
        fft({f32[2, 2, 1] [nan, 1, 1, 3]}) => f32[2, 2, 2] [nan, nan, nan, nan, 4, -4.00002e-18, -2, 2.00004e-18];
        fft({f32[0, 1] []}, one_sided=true) => f32[1, 2] [0, 0];",
    );
}

#[test]
fn boxes() {
    let boxes =
        "{f32[1, 3, 4] [0, 0, 1, 4, 1, 6, 0, 2, 0, 4, 1, 8]}, {f32[1, 2, 3] [1, 2, 3, 0, 5, 5]}";
    let image = "{f32[1, 2, 3, 1] [0, 1, 2, 10, 11, 12]}";
    let cases = format!(
        "non_max_suppression({boxes}, {{f32[2] [0.3, 0]}}, count=3) => i32[1, 2, 4] [2, 2, 0, 0, 1, 1, 0, 0];
        non_max_suppression({boxes}, {{f32[2] [0.4, nan]}}, count=3) => i32[1, 2, 4] [3, 2, 1, 0, 3, 1, 2, 0];
        non_max_suppression({boxes}, {{f32[2] [0, 0]}}, centered=true, count=2) => i32[1, 2, 3] [2, 2, 1, 2, 1, 2];
        roi_align({image}, {{f32[1, 4] [0, 0, 2, 1]}}, {{i64[1] [0]}}, bins=[1, 2]) => f32[1, 1, 2, 1] [5.5, 6.5];
        roi_align({image}, {{f32[1, 4] [2, 0, 2, 1]}}, {{i64[1] [-1]}}, bins=[1, 1]) => f32[1, 1, 1, 1] [3.5];
        roi_align({image}, {{f32[1, 4] [0, 0, 1, 1]}}, {{i64[1] [0]}}, bins=[1, 1], samples=1, max=true)
            => f32[1, 1, 1, 1] [2.75];"
    );
    check(0.0, &cases);
}

#[test]
fn an_index_out_of_range_is_an_error() {
    for expression in [
        "gather({u8[2] [1, 2]}, i64 2, axis=0)",
        "gather({u8[2] [1, 2]}, i64 -3, axis=0)",
        "scatter({u8[2] [1, 2]}, {i64[1] [2]}, {u8[1] [0]})",
    ] {
        assert_eq!(evaluate(expression).unwrap_err().kind(), ErrorKind::Input, "{expression}");
    }
}

#[test]
fn composites() {
    check(
        3e-7,
        "
        layer_norm({f32[2, 2] [1, 7, 4321, 4321]}, epsilon=16) => f32[2, 2] [-0.6, 0.6, 0, 0];
        layer_norm({f32[2] [1, 7]}, epsilon=16, part=mean) => f32[1] [4];
        layer_norm({f32[2] [1, 7]}, epsilon=16, part=inverse_deviation) => f32[1] [0.2];
        rms_norm({f32[2] [1, -7]}, epsilon=0) => f32[2] [0.2, -1.4];
        softmax({f32[4, 2] [0, 1.0986123, -inf, 0, 1e30, 1e30, -inf, -inf]})
            => f32[4, 2] [0.25, 0.75, 0, 1, 0.5, 0.5, nan, nan];
        rotary({f32[4] [1, 2, 3, 4]}, {f32[4] splat(10)}, {f32[4] [1, 2, 3, 4]})
            => f32[4] [7, 12, 33, 48];
        attention({f32[1, 2, 1, 1] [0, 1]}, {f32[1, 1, 2, 1] [0, 2]}, {f32[1, 1, 2, 1] [4, 8]},
            scale=0.54930614) => f32[1, 2, 1, 1] [6, 7];
        attention({f32[1, 1, 2, 1] [0, 0]}, {f32[1, 1, 2, 1] [1, 1]}, {f32[1, 1, 2, 1] [4, 8]},
            {f32[1, 1, 2, 2] [0, -inf, -inf, -inf]}, scale=1, zero_nan=true)
            => f32[1, 1, 2, 1] [4, 0];
        attention({f32[1, 1, 1, 1] [1]}, {f32[1, 1, 2, 1] [1, nan]}, {f32[1, 1, 2, 1] [4, 8]},
            {f32[1, 1, 1, 2] [0, -inf]}, scale=1, mask_replaces=true) => f32[1, 1, 1, 1] [4];
        row_scale({f32[2, 2] [1, -8, 0, 0]}, levels=4, least_peak=1, low=-4, high=4)
            => f32[2, 1] [2, 0.25];
        quantize_rows({f32[2, 3] [1, 3, -8, 0, 0, 0]}, levels=4, low=-3, high=3, shift=128, nan=7,
            to=u8) => u8[2, 3] [128, 130, 125, 7, 7, 7];
    ",
    );
}

#[test]
fn quantised_matmuls() {
    check(
        0.0,
        "
        quantized_matmul({f32[1, 3] [1, 10, 100]}, {u8[3, 1] [1, 18, 3]}, {f32[2, 1] [1, 0.5]},
            {u8[2, 1] [0, 1]}, bits=4, group=2) => f32[1, 1] [121];
        quantized_matmul({f32[1, 2] [1, 10]}, {i8[2, 1] [2, 5]}, 2, i8 -1, bits=2, group=9)
            => f32[1, 1] [38];
        quantized_matmul({f32[1, 1] [4]}, {u8[1, 1] [200]}, 1, 0.25, bits=8, group=1)
            => f32[1, 1] [799];
        quantized_matmul({f32[3, 3] [254, 3, 5, 0, 0, 0, inf, 1, 1]}, {u8[3, 1] splat(1)}, 1, u8 0,
            bits=8, group=32, int8_activations=true) => f32[3, 1] [262, 0, nan];
    ",
    );
    for (rest, complaint) in [
        ("1, u8 0, bits=3, group=2", "2, 4 or 8 bits"),
        ("1, u8 0, bits=4, group=0", "a group has"),
        ("1, i8 0, bits=4, group=2", "zero points"),
        ("{f32[3, 1] splat(1)}, u8 0, bits=4, group=2", "broadcast to [2, 1]"),
        ("1, u8 0, bits=4, group=16, int8_activations=true", "multiple of 32"),
        ("1, 0.5, bits=4, group=32, int8_activations=true", "integer zero points"),
        ("1, bits=4, group=2", "four operands"),
    ] {
        let call =
            format!("quantized_matmul({{f32[1, 3] splat(1)}}, {{u8[3, 1] splat(1)}}, {rest})");
        let error = evaluate(&call).unwrap_err().to_string();
        assert!(error.contains(complaint), "{rest}: {error}");
    }
}
