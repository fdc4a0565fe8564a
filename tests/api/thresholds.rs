//! Both sides of each size at which the compiler or the runtime takes another path.

use graphc::internal::{end_to_end, tensor};
use graphc::{DType, Model, Options, Session, Tensor};
use graphc_ir::{Constant, Origin};
use graphc_plan::machine::Caches;
use itertools::iproduct;

use crate::floats;

/// Holds a model whose input is `x` to the interpreter, on each instruction set but the slowest.
#[track_caller]
fn assert_right_with(options: &Options, dtype: DType, shape: &[usize], body: &str) {
    let source = format!("gir 1\ninput x : {dtype}{shape:?}\n{body}\noutput y = %y");
    let model = Model::from_gir(&source).unwrap();
    let (low, high) = if dtype.is_float() { (-1.0, 1.0) } else { (0.0, 256.0) };
    let x = Constant::new(dtype, shape, Origin::Random { seed: 9, low, high }).unwrap();
    let x = tensor(x.load().unwrap());
    for isa in graphc_kernels::host_isas().into_iter().rev().take(2) {
        let session = Session::new(&model, &options.clone().isa(isa).threads(2)).unwrap();
        let inputs = [("x", x.view())];
        let outputs = session.run(&inputs).unwrap();
        let allowed = if outputs["y"].dtype().is_float() { 2e-5 } else { 0.0 };
        let worst = end_to_end(&session, &inputs, &outputs).unwrap()[0].worst;
        assert!(worst <= allowed, "off by {worst:e} on {isa}:\n{source}");
    }
}

#[track_caller]
fn assert_right(shape: &[usize], body: &str) {
    assert_right_with(&Options::new(), DType::F32, shape, body);
}

/// A matmul by weights in groups of 32, with scales of type `dtype`.
fn grouped(weights: &str, scales: &str, dtype: &str, [groups, columns]: [usize; 2]) -> String {
    format!(
        "%q = constant u8[{groups}, 32, {columns}] {weights}
        %stored = constant {dtype}[{groups}, 1, {columns}] {scales}
        %scale = cast(%stored, to=f32)
        %real = dequantize(%q, %scale, u8 8)
        %w = reshape(%real, shape=[{}, {columns}])
        %y = matmul(%x, %w)",
        32 * groups
    )
}

#[test]
fn scales_of_16_bits_are_read_as_such() {
    for (dtype, columns) in iproduct!(["f16", "bf16"], [512, 513]) {
        let body = grouped("splat(11)", "splat(0.5)", dtype, [8, columns]);
        let model =
            Model::from_gir(&format!("gir 1\ninput x : f32[1, 256]\n{body}\noutput y = %y"));
        let session = Session::new(&model.unwrap(), &Options::new()).unwrap();
        let x = Tensor::new(&[1, 256], &[1.0_f32; 256]).unwrap();
        let outputs = session.run(&[("x", x.view())]).unwrap();
        assert_eq!(floats(&outputs["y"]), vec![384.0; columns]);
    }
}

#[test]
fn scales_that_are_folded_interpreted_or_compiled_for_few_or_many_rows() {
    let sizes = [(23, [8, 512]), (24, [8, 513]), (1, [8, 1025]), (2, [64, 1024])];
    for (dtype, (rows, [groups, columns])) in iproduct!(["f16", "f32"], sizes) {
        let pairs = format!("nibbles(u8[{}] random(1, 0, 256))", 16 * groups * columns);
        for weights in ["random(1, 0, 256)", &pairs] {
            let body = grouped(weights, "random(2, 0.01, 0.1)", dtype, [groups, columns]);
            assert_right(&[rows, 32 * groups], &body);
        }
    }
}

#[test]
fn weights_that_are_narrowed_once_they_outgrow_the_cache() {
    for (dtype, l3, rows) in iproduct!(["f16", "bf16"], [0, 1 << 20], [23, 24]) {
        let body = format!(
            "%stored = constant {dtype}[70, 131] random(1, -1.0, 1.0)
            %wide = cast(%stored, to=f32)
            %w = transpose(%wide, axes=[1, 0])
            %y = matmul(%x, %w)"
        );
        let options = Options::new().caches(Caches { l3, ..Caches::default() });
        assert_right_with(&options, DType::F32, &[rows, 131], &body);
    }
}

#[test]
fn constants_that_are_moved_by_the_folder_the_interpreter_or_generated_code() {
    for rows in [64, 65, 4095, 4096] {
        let body = format!(
            "%stored = constant f32[64, {rows}] random(1, -1.0, 1.0)
            %turned = transpose(%stored, axes=[1, 0])
            %y = add(%x, %turned)"
        );
        assert_right(&[rows, 64], &body);
    }
}

#[test]
fn integer_matmuls_with_few_or_many_scales() {
    for (dtype, columns) in iproduct!(["f16", "f32"], [4096, 4097, 262_144, 262_145]) {
        let body = format!(
            "%q = constant i8[4, {columns}] random(1, -128, 128)
            %stored = constant {dtype}[1, {columns}] random(2, 0.01, 0.1)
            %scale = cast(%stored, to=f32)
            %w = dequantize(%q, %scale, i8 0)
            %real = dequantize(%x, 0.02, u8 100)
            %y = matmul(%real, %w)"
        );
        assert_right_with(&Options::new(), DType::U8, &[2, 4], &body);
    }
}

#[test]
fn k_around_each_kc_block() {
    for (k, choice) in iproduct!([256, 257, 512, 513, 1024, 1025], ["96x256", "96xall"]) {
        let body = format!("%w = constant f32[{k}, 33] random(1, -1, 1)\n%y = matmul(%x, %w)");
        let options = Options::new().force(graphc::Topic::GemmBlocking, choice);
        assert_right_with(&options, DType::F32, &[97, k], &body);
    }
}

#[test]
fn an_infinity_anywhere_in_a_long_row_is_its_mean() {
    let source = "gir 1\ninput x : f32[4, 9000]
        %y = layer_norm(%x, epsilon=0.1, part=mean)\noutput y = %y";
    let (model, mut x) = (Model::from_gir(source).unwrap(), vec![[1.0_f32; 9000]; 4]);
    let inf = f32::INFINITY;
    (x[0][0], x[1][8999], x[2][0], x[2][8999]) = (inf, -inf, inf, -inf);
    let x = Tensor::new(&[4, 9000], x.as_flattened()).unwrap();
    let compiled = graphc_kernels::host_isas().into_iter().map(|isa| Options::new().isa(isa));
    for options in compiled.chain([Options::new().interpret(true)]) {
        let outputs = Session::new(&model, &options).unwrap().run(&[("x", x.view())]).unwrap();
        assert_eq!(
            format!("{:?}", outputs["y"].as_slice::<f32>().unwrap()),
            "[inf, -inf, NaN, 1.0]"
        );
    }
}

#[test]
fn integer_depthwise_kernels_whose_accumulators_fit_f32_or_not() {
    for (taps, weights) in iproduct!([258, 259], ["random(1, 0, 256)", "splat(255)"]) {
        let body = format!("%w = constant u8[3, {taps}, 1] {weights}\n%y = conv(%x, %w, groups=3)");
        assert_right_with(&Options::new(), DType::U8, &[1, 270, 3], &body);
    }
}

#[test]
fn integer_depthwise_kernels_are_cut_along_their_longest_axis() {
    let cases = [
        (&[2, 1300, 5][..], "10, 600, 1", "strides=[3], dilations=[2], before=[7], after=[1]"),
        (&[1, 24, 50, 5], "5, 19, 21, 1", "strides=[2, 1], dilations=[1, 2], before=[1, 3]"),
    ];
    for ((shape, w, window), weights) in iproduct!(cases, ["random(1, 0, 256)", "splat(255)"]) {
        let body = format!(
            "%w = constant u8[{w}] {weights}\n%y = conv(%x, %w, u8 9, u8 1, groups=5, {window})"
        );
        assert_right_with(&Options::new(), DType::U8, shape, &body);
    }
}

#[test]
fn integer_convs_that_become_matmuls_or_not() {
    let windows = [
        ("1, 1", "strides=[1, 1]"),
        ("1, 1", "strides=[2, 3], before=[1, 0]"),
        ("3, 3", "strides=[2, 1], dilations=[1, 2], before=[1, 2], after=[0, 3]"),
        ("2, 5", "after=[1, 1]"),
    ];
    let zeros = ["", "u8 200, i8 0,", "u8 3, %zeros,"];
    for ((kernel, window), zeros, [channels, outputs]) in
        iproduct!(windows, zeros, [[63, 256], [64, 255], [65, 258]])
    {
        let body = format!(
            "%w = constant i8[{outputs}, {kernel}, {channels}] random(1, -128, 128)
            %zeros = constant i8[{outputs}, 1, 1, 1] random(2, -128, 128)
            %y = conv(%x, %w, {zeros} {window})"
        );
        assert_right_with(&Options::new(), DType::U8, &[2, 4, 5, channels], &body);
    }
}

#[test]
fn integer_winograd_accumulators_that_fit_26_bits_or_not() {
    for channels in [112, 114, 116] {
        let body = format!(
            "%full = or(%x, u8 254)
            %w = constant i8[64, 3, 3, {channels}] splat(-128)
            %y = conv(%full, %w)"
        );
        let isa = graphc_kernels::host_isas().into_iter().take(2).next_back().unwrap();
        let source = format!("gir 1\ninput x : u8[1, 18, 18, {channels}]\n{body}\noutput y = %y");
        let session = Session::new(&Model::from_gir(&source).unwrap(), &Options::new().isa(isa));
        let x = Tensor::new(&[1, 18, 18, channels], &vec![255_u8; 18 * 18 * channels]).unwrap();
        let outputs = session.unwrap().run(&[("x", x.view())]).unwrap();
        let sum = -128 * 255 * 9 * channels as i32;
        assert!(outputs["y"].as_slice::<i32>().unwrap().iter().all(|&y| y == sum));
    }
}

#[test]
fn masks_that_are_stored_or_recomputed() {
    for length in [512, 513] {
        let body = format!(
            "%row = slice(%x, counts=[1, 1, {length}, 1])
            %column = reshape(%row, shape=[1, 1, 1, {length}])
            %live = less_equal(%column, %row)
            %mask = select(%live, 0.0, -inf)
            %y = attention(%x, %x, %x, %mask, scale=0.5)"
        );
        assert_right(&[1, 1, length, 4], &body);
    }
}

#[test]
fn chains_that_fill_a_step_or_a_recipe() {
    for (length, start) in [(48, "%x"), (49, "%x"), (32, "%w"), (33, "%w")] {
        let link = |index: usize| format!("%{} = sin(%{index})\n", index + 1);
        let chain: String = (1..length).map(link).collect();
        let body = format!(
            "%w = constant f32[5000] random(1, -1, 1)\n%1 = sin({start})\n{chain}%y = add(%{length}, %x)"
        );
        assert_right(&[5000], &body);
    }
}

#[test]
fn functions_of_a_byte_that_are_computed_or_looked_up() {
    for length in [4, 5] {
        let link = |index: usize| format!("%{} = mul_add(%{index}, %{index}, u8 3)\n", index + 1);
        let chain: String = (1..length - 1).map(link).collect();
        let body = format!("%1 = not(%x)\n{chain}%y = xor(%{}, u8 77)", length - 1);
        assert_right_with(&Options::new(), DType::U8, &[1000], &body);
    }
}

#[test]
fn gathers_of_short_or_long_rows() {
    for width in [7, 8] {
        let body = "%at = constant i64[9] random(1, -5, 5)\n%y = gather(%x, %at, axis=0)";
        assert_right(&[5, width], body);
    }
}

#[test]
fn rows_down_few_or_many_columns() {
    for (columns, op) in iproduct!([15, 16], ["softmax(%rows)", "layer_norm(%rows, epsilon=0.1)"]) {
        let body = format!(
            "%rows = transpose(%x, axes=[1, 0])\n%done = {op}\n%y = transpose(%done, axes=[1, 0])"
        );
        assert_right(&[129, columns], &body);
    }
}

#[test]
fn rows_around_the_size_of_a_block_and_of_huge_pages() {
    let ops =
        ["softmax(%twice)", "layer_norm(%twice, epsilon=0.1)", "reduce_max(%twice, axes=[1])"];
    for (width, op) in iproduct!([1024, 1025, 6144, 6145, 16_384, 16_385], ops) {
        let body = format!("%twice = concat(%x, %x, axis=0)\n%y = {op}");
        assert_right(&[2, width], &body);
    }
}
