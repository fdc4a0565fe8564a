//! The `.gir` text form.

use std::path::Path;

use graphc_ir::text::{parse, print};
use graphc_ir::{
    Builder, DType, Dim, ErrorKind, Extents, Function, Graph, Limits, Op, Reduction, Result,
    Tensor, Type, interpret,
};
use strum::VariantArray;

const SAMPLE: &str = include_str!("version1.gir");

fn read_within(text: &str, limits: Limits) -> Result<Graph> {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/text/version1.gir");
    parse(text, Some(&mut graphc_ir::DataFolder::of(&file)), limits)
}

fn read(text: &str) -> Result<Graph> {
    read_within(text, Limits::default())
}

fn builder() -> Builder {
    Builder::new(Extents::default(), Limits::default())
}

/// The graph after printing and parsing, which must print the same.
fn round_trip(graph: &Graph) -> Graph {
    let text = print(graph);
    let again = read(&text).unwrap_or_else(|error| panic!("{error}\n{text}"));
    again.verify().unwrap();
    assert_eq!(print(&again), text);
    assert_eq!(again.extents(), graph.extents());
    again
}

/// Every op that is no constant.
fn ops(graph: &Graph) -> Vec<Op> {
    let ops = graph.values().map(|value| graph[value].op.clone());
    ops.filter(|op| !matches!(op, Op::Constant(_))).collect()
}

#[test]
fn version_1_keeps_its_meaning() {
    let (nan, inf) = (f64::NAN, f64::INFINITY);
    let expected: &[(&str, &[f64])] = &[
        ("special", &[nan, inf, -inf, -0.0, 1e-3_f32.into(), 1.0]),
        ("wide", &[u64::MAX as f64, 0.0]),
        ("truths", &[1.0, 0.0]),
        ("half", &[1638.0 / 16384.0; 2]),
        ("drawn", &[-3, -10, 8, 1].map(f64::from)),
        ("stored", &[3.0, 4.0]),
        ("packed", &[-1.0, 7.0, -8.0]),
        ("a scalar", &[-5.0]),
        ("iota", &[0.0, 1.0, 2.0]),
        ("extents", &[3.0, -2.0, 3.0]),
        ("map", &[1.5, -4.5, 5.5, 7.5]),
        ("cast", &[-64.0, 0.0, 63.0]),
        ("reduce", &[6.0]),
        ("scan", &[1.0, -2.0, 3.0, -8.0]),
        ("sort", &[0.0, 1.0, 1.0, 0.0]),
        ("matmul", &[-2.0, 1.0, 4.0, 3.0]),
        ("conv", &[1.0, 0.0, 3.0, 1.0, 0.0, 3.0]),
        ("pool", &[1.0, 3.0, 4.0]),
        ("transpose", &[1.0, 3.0, -2.0, 4.0]),
        ("broadcast", &[4.0, 4.0, -2.0, -2.0]),
        ("pad", &[9.0, 9.0, 4.0, 9.0, -2.0, 9.0]),
        ("concat", &[1.0, -2.0, 4.0, 3.0, 4.0, -2.0]),
        ("gather", &[3.0, 4.0]),
        ("scatter", &[1.0, 0.0, 3.0, 4.0]),
        ("scatter_sum", &[2.0, -1.0, 3.0, 4.0]),
        ("suppress", &[1.0, 0.0]),
        ("layer_norm", &[1.0, -1.0, -1.0, 1.0]),
        ("rms_norm", &[0.5, 0.5]),
        ("softmax", &[0.5; 4]),
        ("rotary", &[2.0, 1.0, -4.0, 3.0]),
        ("attention", &[2.0, 1.0, 2.0, 1.0]),
        ("row_scale", &[0.375, 0.5]),
        ("quantize_rows", &[132.0, 120.0, 134.0, 135.0]),
    ];
    let inputs = [
        Tensor::from_slice(&[2, 2], &[1_f32, -2.0, 3.0, 4.0]).unwrap(),
        Tensor::from_slice(&[3], &[0_u8, 128, 255]).unwrap(),
    ];
    let sample = read(SAMPLE).unwrap();
    assert_eq!(sample.inputs()[1].0, "y/\"0\"\né");
    for graph in [round_trip(&sample), sample.clone()] {
        assert_eq!(ops(&graph), ops(&sample));
        let outputs = interpret::run(&graph, &inputs, graph.extents().symbols()).unwrap();
        assert_eq!(outputs.len(), expected.len());
        for ((name, _), output, expected) in itertools::izip!(graph.outputs(), outputs, expected) {
            let actual = (name, output.to_floats().unwrap());
            assert_eq!(format!("{actual:?}"), format!("{expected:?}"));
        }
    }
}

#[test]
fn every_function_and_reduction_round_trips() {
    let mut b = builder();
    for (&function, &subject) in itertools::iproduct!(Function::VARIANTS, DType::VARIANTS) {
        if function.is_defined_for(subject) {
            let scalars = function.operand_types(subject).into_iter();
            let operands: Vec<_> = scalars.map(|dtype| b.scalar(dtype, 1.0).unwrap()).collect();
            b.map(function, &operands).unwrap();
        }
    }
    let x = b.input("x", Type::new(DType::F32, [2, 3])).unwrap();
    for &reduction in Reduction::VARIANTS {
        b.reduce(reduction, x, &[1]).unwrap();
    }
    assert_eq!(ops(&round_trip(b.graph())), ops(b.graph()));
}

#[test]
fn elements_keep_every_bit() {
    // Every 16-bit pattern, which in the wider types gives extremes, subnormals and NaN payloads.
    let patterns: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let edges = [0, 1, 1 << 63, u64::MAX, u64::MAX >> 1, 0x7ff0 << 48, 0xff80_0000_7f80_0000];
    let bytes = [&patterns, bytemuck::cast_slice(&edges)].concat();
    for &dtype in DType::VARIANTS {
        let tensor = Tensor::from_bytes(dtype, &[bytes.len() / dtype.size()], &bytes).unwrap();
        let mut b = builder();
        let constant = b.constant(tensor.clone()).unwrap();
        let graph = round_trip(&b.finish([("c".to_owned(), constant)]).unwrap());
        assert!(interpret::run(&graph, &[], &Default::default()).unwrap()[0] == tensor, "{dtype}");
    }
}

#[test]
fn any_name_round_trips() {
    let names = ["", "0", "div", "f32", "nan", "a b", "#(", "\0\r\n\t\\'\"", "\u{feff}\u{301}🦀"];
    let (mut b, mut outputs) = (builder(), Vec::new());
    for name in names {
        let n = b.extents().declare(name.into(), 3);
        let x = b.input(name, Type::new(DType::F32, [&n])).unwrap();
        b.set_label(Some(name.into()));
        let shape = [Dim::ONE, (&n * 3 - 1).div_floor(2).div_floor(2) * &n];
        let y = b.reshape(x, &[&n - 2, 3.into()]).unwrap();
        b.add(Op::Extents(shape.to_vec()), &[]).unwrap();
        outputs.push((name.to_owned(), y));
    }
    let graph = b.finish(outputs).unwrap();
    let again = round_trip(&graph);
    assert_eq!((again.inputs(), again.outputs()), (graph.inputs(), graph.outputs()));
    assert!(graph.values().all(|value| graph[value] == again[value]));
}

#[test]
fn editors_habits_make_no_difference() {
    let edited =
        format!("\u{feff}{}", SAMPLE.trim_end().replace('\n', " \t\r\n").replace(" = ", "\t=\t"));
    assert_eq!(print(&read(&edited).unwrap()), print(&read(SAMPLE).unwrap()));
}

#[test]
fn errors_give_their_place_and_cause() {
    let cases = [
        ("%y = neg(%z)", 10, "%z is not defined above"),
        ("%x = neg(%x)", 1, "%x is defined twice"),
        ("%y = negate(%x)", 6, "expected the name of an op, found `negate`"),
        ("%y = neg(x)", 10, "expected a `%` value or a number, found `x`"),
        ("%y = neg()", 6, "neg needs an operand"),
        ("%y = neg(%x) %x", 14, "expected the end of the line, found `%`"),
        ("%y = neg(%x", 12, "expected `,` or `)`, found the end of the file"),
        ("%y = neg(%x, axis=1)", 14, "neg has no attribute `axis`"),
        ("%y = neg(%x) : f32[3]", 16, "the result is f32[n], not f32[3]"),
        ("%y = add(%x, u8 1)", 6, "add(f32[n], u8[]): add is not defined for (f32, u8)"),
        ("%y = sort(%x)", 6, "sort needs `axis`"),
        ("%y = sort(%x, axis=0, axis=0)", 23, "`axis` is given twice"),
        ("%y = sort(%x, axis=-1)", 20, "-1 is out of range"),
        ("%y = sort(%x, axis=0 1)", 22, "expected `,` or `)`, found `1`"),
        ("%y = slice(%x, counts=[1, 1])", 23, "expected 1 item(s), found 2"),
        ("%\"é\" = iota(length=m)", 20, "the dimension m is not declared"),
        ("%y = iota(length=div(n, 0))", 25, "a divisor must be positive"),
        ("%y = constant u8[2] [1, 256]", 25, "this is no value of u8"),
        ("%y = constant f16[] [1e5]", 22, "this is no value of f16"),
        ("%y = constant u8[2] [1]", 21, "expected 2 element(s), found 1"),
        ("%y = constant u8[9] file(\"weights.bin\", 0)", 15, "the data of a u8[9] constant is"),
        ("%y = constant u8[1] file(\"../text/weights.bin\", 0)", 26, "the data file"),
        ("input \"y : f32[]", 7, "this string has no closing quote"),
        ("input \"a\\q\" : f32[]", 9, "this escape is unknown"),
        ("input y : float[]", 11, "expected an element type, found `float`"),
        ("dim n = 2", 5, "n is declared twice"),
        ("guard n > 4", 7, "this guard fails at the size hints"),
        ("output x = %x", 8, "two outputs are named x"),
    ];
    for (line, column, cause) in cases {
        let text = format!("gir 1\ndim n = 4\ninput x : f32[n]\noutput x = %x\n{line}");
        let message = read(&text).unwrap_err().to_string();
        assert!(message.starts_with(&format!("line 5, column {column}: {cause}")), "{message}");
    }
}

#[test]
fn the_version_comes_first() {
    let missing = read("input x : f32[]").unwrap_err();
    assert_eq!(missing.to_string(), "line 1, column 1: expected `gir 1`, found `input`");
    let newer = read("gir 2 with unknown syntax").unwrap_err();
    assert_eq!(newer.kind(), ErrorKind::Unsupported);
    assert!(newer.to_string().contains("has version 2"));
}

#[test]
fn short_files_that_ask_for_much_reach_a_limit() {
    let dims: String = (0..30).map(|i| format!("dim n{i} = 0\n")).collect();
    let binomials = |each: fn(usize) -> String, glue| itertools::join((0..30).map(each), glue);
    let lines = [
        "%a = constant f32[1000000, 1000000] random(1, 0, 1)".to_owned(),
        "%a = constant u8[100000000] splat(1)".to_owned(),
        "input x : f32[4294967296, 4294967296]".to_owned(),
        format!("input x : f32[{}]", "1, ".repeat(33)),
        format!("%a = constant {}", "u8[1] nibbles(".repeat(100_000)),
        format!("%a = iota(length={}n0{})", "div(".repeat(100_000), ", 2)".repeat(100_000)),
        format!("%a = iota(length={})", binomials(|i| format!("div(n{i} + 1, 1)"), "*")),
        format!("%a = reshape(1, shape=[{}])", binomials(|i| format!("n{i} + 1"), ", ")),
    ];
    for line in lines {
        let error = read(&format!("gir 1\n{dims}{line}")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Limit, "{error}");
    }
    let mut limits = Limits::default();
    limits.nodes = 10;
    assert_eq!(read_within(SAMPLE, limits).unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn a_damaged_file_gives_a_located_error_or_a_sound_graph() {
    let replacements = ["", "\"", "[", ")", "-", "0", "\n", "é", "99999999999999999999", "="];
    for (at, replacement) in (0..SAMPLE.len()).zip(replacements.iter().cycle()) {
        match read(&[&SAMPLE[..at], replacement, &SAMPLE[at + 1..]].concat()) {
            Ok(graph) => graph.verify().unwrap(),
            Err(error) => assert!(error.to_string().starts_with("line "), "{error}"),
        }
    }
}
