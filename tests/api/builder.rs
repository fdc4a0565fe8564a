//! The public builder, against arithmetic that is written out here.

use graphc::internal::{Compiled, Trial, Watcher};
use graphc::{
    Builder, DType, ErrorKind, Extent, Model, Options, Quantized, Result, Session, Tensor,
    TensorView, TensorViewMut, Value, Weight, Weights, Window, bf16, shape,
};
use graphc_ir::Sizes;
use itertools::{Itertools, iproduct};

use crate::{assert_near, floats};

fn wave(shape: &[usize], seed: usize) -> Tensor {
    let numbers = (0..shape.iter().product()).map(|at| ((at + 31 * seed) as f32 * 0.7).sin());
    Tensor::from_vec(shape, numbers.collect()).unwrap()
}

fn input(graph: &mut Builder, name: &str, shape: &[Extent]) -> Value {
    graph.input(name, DType::F32, shape).unwrap()
}

fn open(graph: Builder, y: Value) -> Session {
    Session::new(&graph.finish(&[("y", y)]).unwrap(), &Options::new()).unwrap()
}

fn run(session: &Session, inputs: &[(&str, &Tensor)]) -> Result<Tensor> {
    let views = inputs.iter().map(|&(name, tensor)| (name, tensor.view())).collect_vec();
    Ok(session.run(&views)?["y"].clone())
}

/// The steps of the plan for these inputs.
fn steps(session: &Session, inputs: &[(&str, TensorView)]) -> usize {
    struct Counter(usize);
    impl Watcher for Counter {
        fn segment(&mut self, compiled: &Compiled, _: &[TensorView], _: &Sizes) -> Result<()> {
            self.0 += compiled.artifact.plan.as_ref().map_or(0, |plan| plan.steps.len());
            Ok(())
        }
    }
    let mut counter = Counter(0);
    Trial::new(session, inputs).unwrap().run_into(None, Some(&mut counter)).unwrap();
    counter.0
}

#[test]
fn plain_ops_compute_what_they_say() {
    type Case = (fn(&mut Builder, Value) -> Result<Value>, &'static [f32]);
    let cases: [Case; 14] = [
        (|b, x| b.abs(x), &[2.5, 0.5, 1.5, 4.0]),
        (|b, x| b.round(x), &[-2.0, 0.0, 2.0, 4.0]),
        (|b, x| b.floor(x).and_then(|x| b.neg(x)), &[3.0, 0.0, -1.0, -4.0]),
        (|b, x| b.scalar(DType::F32, 2.0).and_then(|two| b.pow(x, two)), &[6.25, 0.25, 2.25, 16.0]),
        (|b, x| b.reduce_max(x, &[0]), &[4.0]),
        (|b, x| b.reduce_min(x, &[0]), &[-2.5]),
        (|b, x| b.mean(x, &[0]), &[0.875]),
        (|b, x| b.arg_max(x, 0), &[3.0]),
        (|b, x| b.cumulative_sum(x, 0), &[-2.5, -2.0, -0.5, 3.5]),
        (|b, x| b.slice(x, 0, 1, Extent::from("n") - 2), &[0.5, 1.5]),
        (
            |b, x| b.strided_slice(x, 0, Extent::from("n") - 1, Extent::from("n") / 2, -2),
            &[4.0, 0.5],
        ),
        (|b, x| b.pad(x, 0, 1, Extent::from("n") / 4, 9.0), &[9.0, -2.5, 0.5, 1.5, 4.0, 9.0]),
        (
            |b, _| b.size(Extent::from("n") * "n" + 1).and_then(|x| b.broadcast(x, &shape![2])),
            &[17.0; 2],
        ),
        (
            |b, x| {
                let (positions, two) = (b.iota("n")?, b.scalar(DType::I64, 2.0)?);
                let (is_early, zero) = (b.less(positions, two)?, b.scalar(DType::F32, 0.0)?);
                b.select(is_early, x, zero)
            },
            &[-2.5, 0.5, 0.0, 0.0],
        ),
    ];
    let x = Tensor::new(&[4], &[-2.5_f32, 0.5, 1.5, 4.0]).unwrap();
    for (build, expected) in cases {
        let mut graph = Builder::new();
        let y = input(&mut graph, "x", &shape!["n"]);
        let y = build(&mut graph, y).and_then(|y| graph.cast(y, DType::F32)).unwrap();
        assert_near(floats(&run(&open(graph, y), &[("x", &x)]).unwrap()), expected);
    }
}

#[test]
fn named_extents_that_meet_must_be_equal_in_each_run() {
    let mut graph = Builder::new();
    let (a, b) = (input(&mut graph, "a", &shape!["n", 4]), input(&mut graph, "b", &shape!["m", 4]));
    let sum = graph.add(a, b).unwrap();
    let text = "gir 1\ndim n = 2\ndim m = 5\ninput a : f32[n, 4]\ninput b : f32[m, 4]
        %y = add(%a, %b)\noutput y = %y";
    let parsed = Session::new(&Model::from_gir(text).unwrap(), &Options::new()).unwrap();
    for session in [open(graph, sum), parsed] {
        for rows in [3, 1, 6, 0, 9] {
            let (a, b) = (wave(&[rows, 4], 1), wave(&[rows, 4], 2));
            let expected = floats(&a).iter().zip(floats(&b)).map(|(a, b)| a + b).collect_vec();
            assert_eq!(floats(&run(&session, &[("a", &a), ("b", &b)]).unwrap()), expected);
        }
        let error = run(&session, &[("a", &wave(&[3, 4], 1)), ("b", &wave(&[2, 4], 1))]);
        assert_eq!(error.unwrap_err().kind(), ErrorKind::Input);
    }
}

#[test]
fn a_symbol_may_be_known_only_from_a_sum() {
    let mut graph = Builder::new();
    let mask = input(&mut graph, "mask", &shape!["new", Extent::from("past") + "new"]);
    let earlier = graph.slice(mask, 1, 0, "past").unwrap();
    let text = "gir 1\ndim new = 2\ndim past = 5\ninput mask : f32[new, past + new]
        %y = slice(%mask, counts=[new, past])\noutput y = %y";
    let parsed = Session::new(&Model::from_gir(text).unwrap(), &Options::new()).unwrap();
    for session in [open(graph, earlier), parsed] {
        for (new, past) in [(2, 3), (2, 4), (3, 0), (1, 7), (4, 9)] {
            let mask = wave(&[new, past + new], 0);
            let expected = floats(&mask).chunks(past + new).flat_map(|row| &row[..past]);
            let y = run(&session, &[("mask", &mask)]).unwrap();
            assert_eq!(
                (y.shape(), floats(&y)),
                (&[new, past][..], &expected.copied().collect_vec()[..])
            );
        }
        let error = run(&session, &[("mask", &wave(&[3, 2], 0))]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
    }
}

#[test]
fn text_attends_under_a_mask_whose_extents_have_names_of_their_own() {
    let text = "gir 1\ndim new = 2\ndim past = 5\ndim rows = 9\ndim total = 3
        input q : f32[1, 1, new, 2]
        input cache : f32[1, 1, past, 2]
        input mask : f32[1, 1, rows, total]
        %k = concat(%cache, %q, axis=2)
        %y = attention(%q, %k, %k, %mask, scale=0)
        output y = %y";
    let session = Session::new(&Model::from_gir(text).unwrap(), &Options::new()).unwrap();
    let (q, cache) = (wave(&[1, 1, 1, 2], 0), wave(&[1, 1, 2, 2], 1));
    let mask = Tensor::new(&[1, 1, 1, 3], &[f32::MIN, 0.0, f32::MIN]).unwrap();
    let y = run(&session, &[("q", &q), ("cache", &cache), ("mask", &mask)]).unwrap();
    assert_near(floats(&y), &floats(&cache)[2..]);
}

#[test]
fn a_window_is_held_to_the_sizes_of_a_run_and_to_no_others() {
    let mut graph = Builder::new();
    let x = input(&mut graph, "x", &shape![1, "long", 1]);
    let y = graph.max_pool(x, &[100], &Window::new()).unwrap();
    let y = graph.reshape(y, &shape![Extent::from("long") - 99]).unwrap();
    let table = graph.constant(wave(&[3], 0).view()).unwrap();
    let rows = graph.slice(table, 0, 0, &graph.shape(y).unwrap()[0]).unwrap();
    let y = graph.add(y, rows).unwrap();
    let session = open(graph, y);
    let zeros = |length| Tensor::zeros(DType::F32, &[1, length, 1]).unwrap();
    assert_near(floats(&run(&session, &[("x", &zeros(101))]).unwrap()), floats(&wave(&[2], 0)));
    for length in [50, 103] {
        assert_eq!(run(&session, &[("x", &zeros(length))]).unwrap_err().kind(), ErrorKind::Input);
    }
}

#[test]
fn a_mistake_names_the_op_and_the_shapes_and_leaves_nothing_behind() {
    let mut graph = Builder::new();
    let (a, b) = (input(&mut graph, "a", &shape!["n", 4]), input(&mut graph, "b", &shape![3, "m"]));
    let c = input(&mut graph, "c", &shape![5, "k"]);
    let mistakes = [
        (graph.add(b, c), "add(f32[3, m], f32[5, k]): "),
        (graph.mul(a, b), "mul(f32[n, 4], f32[3, m]): "),
        (graph.matmul(a, b), "matmul(f32[n, 4], f32[3, m]): "),
        (graph.concat(&[a, b], 1), "concat(f32[n, 4], f32[3, m]): "),
        (graph.reshape(a, &shape!["n", 5]), "reshape(f32[n, 4]): "),
        (graph.slice(a, 1, 2, 3), "slice(f32[n, 4]): "),
        (graph.slice(a, 0, 1, "n"), "slice(f32[n, 4]): "),
        (graph.pad(a, 2, 1, 1, 0.0), "pad(f32[n, 4]): "),
        (graph.mean(a, &[2]), "mean(f32[n, 4]): "),
        (graph.conv(a, b, &Window::new(), 1), "conv(f32[n, 4], f32[3, m]): "),
        (graph.attention(a, a, a, None, 1.0), "attention(f32[n, 4], f32[n, 4], f32[n, 4]): "),
        (graph.rotary(a, b, b), "rotary(f32[n, 4], f32[3, m], f32[3, m]): "),
    ];
    for (result, start) in mistakes {
        let error = result.unwrap_err();
        assert!(error.to_string().starts_with(start), "{error}");
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    }
    let inputs = [wave(&[3, 4], 0), wave(&[3, 4], 1), wave(&[5, 2], 2)];
    let y = run(&open(graph, c), &["a", "b", "c"].into_iter().zip(&inputs).collect_vec());
    assert_eq!(floats(&y.unwrap()), floats(&inputs[2]));
}

#[test]
fn convolutions_and_pools_slide_as_they_are_told() {
    let (length, window) = (11, Window::new().strides(&[2]).dilations(&[2]).padding(&[(2, 1)]));
    let (x, w) = (wave(&[1, length, 4], 0), wave(&[2, 3, 2], 1));
    let mut graph = Builder::new();
    let (image, kernel) = (input(&mut graph, "x", &shape![1, "n", 4]), graph.constant(w.view()));
    let results = [
        graph.conv(image, kernel.unwrap(), &window, 2).unwrap(),
        graph.max_pool(image, &[3], &window).unwrap(),
        graph.average_pool(image, &[3], &window).unwrap(),
    ];
    let y = graph.concat(&results, 2).unwrap();

    let (pixels, w, mut expected) = (floats(&x), floats(&w), Vec::new());
    for out in 0..5_usize {
        let at = |tap: usize, channel: usize| {
            pixels.get((2 * out + 2 * tap).checked_sub(2)? * 4 + channel)
        };
        let taps = |channel| (0..3_usize).filter_map(move |tap| at(tap, channel).copied());
        expected.extend((0..2).map(|o| {
            let term = |(tap, c)| at(tap, 2 * o + c).map_or(0.0, |x| x * w[6 * o + 2 * tap + c]);
            iproduct!(0..3, 0..2).map(term).sum::<f32>()
        }));
        expected.extend((0..4).map(|channel| taps(channel).fold(f32::MIN, f32::max)));
        expected.extend((0..4).map(|channel| taps(channel).sum::<f32>() / 3.0));
    }
    assert_near(floats(&run(&open(graph, y), &[("x", &x)]).unwrap()), &expected);
}

#[test]
fn attention_through_a_cache_sees_its_window() {
    const WINDOW: usize = 3;
    let mut graph = Builder::new();
    let x = input(&mut graph, "x", &shape![1, 1, "new", 2]);
    let past = input(&mut graph, "past", &shape![1, 1, "past", 2]);
    let all = graph.concat(&[past, x], 2).unwrap();
    let mask = graph.causal_mask("new", &graph.shape(all).unwrap()[2], Some(WINDOW)).unwrap();
    let y = graph.attention(x, all, all, Some(mask), 0.5).unwrap();
    let model = graph.finish(&[("y", y), ("all", all)]).unwrap();
    let mut state = Session::new(&model, &Options::new().carry("all", "past")).unwrap().new_state();

    let (tokens, mut first) = (wave(&[9, 2], 0), 0);
    let rows = floats(&tokens).as_chunks::<2>().0;
    for count in [4, 1, 1, 3] {
        let expected = (first..first + count).flat_map(|own: usize| {
            let seen = &rows[(own + 1).saturating_sub(WINDOW)..=own];
            let weight =
                move |key: &[f32; 2]| (0.5 * (key[0] * rows[own][0] + key[1] * rows[own][1])).exp();
            let total: f32 = seen.iter().map(weight).sum();
            [0, 1].map(|at| seen.iter().map(|key| weight(key) * key[at] / total).sum::<f32>())
        });
        let x = Tensor::new(&[1, 1, count, 2], rows[first..][..count].as_flattened()).unwrap();
        assert_near(floats(&state.run(&[("x", x.view())]).unwrap()["y"]), &expected.collect_vec());
        first += count;
    }
}

#[test]
fn a_w8a8_layer_is_one_matmul_with_its_epilogue() {
    let (tokens, k, n) = (5, 64, 48);
    let integers = (0..k * n).map(|at| (at * 37 % 256) as u8 as i8).collect_vec();
    let (x, scales, bias) = (wave(&[tokens, k], 0), wave(&[n], 1), wave(&[n], 2));
    let mut graph = Builder::new();
    let activations = input(&mut graph, "x", &shape!["tokens", k]);
    let activations = graph.quantize_rows(activations, 127.0).unwrap();
    let w = graph.constant(TensorView::new(&[k, n], &integers).unwrap()).unwrap();
    let w = Quantized { integers: w, scale: graph.constant(scales.view()).unwrap(), zero: None };
    let (y, b) = (graph.scaled_matmul(activations, w), graph.constant(bias.view()));
    let y = graph.add(y.unwrap(), b.unwrap()).and_then(|y| graph.cast(y, DType::BF16)).unwrap();
    let session = open(graph, y);

    let y = run(&session, &[("x", &x)]).unwrap().into_vec::<bf16>().unwrap();
    for ((row, column), y) in iproduct!(floats(&x).chunks(k), 0..n).zip(y) {
        let scale = row.iter().fold(0.0_f32, |most, x| most.max(x.abs())) / 127.0;
        let term =
            |at: usize| (row[at] / scale).round_ties_even() * f32::from(integers[at * n + column]);
        let exact = (0..k).map(term).sum::<f32>() * scale * floats(&scales)[column];
        let exact = exact + floats(&bias)[column];
        assert!((y.to_f32() - exact).abs() <= exact.abs() / 255.0, "{y} is not {exact}");
    }
    // Without dot products of bytes, the rows take a step to be split.
    let splits = session.explain(&[("x", x.view())]).unwrap().contains("pack-rows.split");
    assert_eq!(steps(&session, &[("x", x.view())]), 2 + usize::from(splits));
}

#[test]
fn sums_that_would_overflow_an_i32_are_still_right() {
    let k = 40_000;
    let mut graph = Builder::new();
    let integers = graph.input("x", DType::U8, &shape![1, k]).unwrap();
    let (scale, full) = (graph.scalar(DType::F32, 1.0).unwrap(), graph.scalar(DType::U8, 255.0));
    let w = graph.broadcast(full.unwrap(), &shape![k, 1]).unwrap();
    let [a, b] = [integers, w].map(|integers| Quantized { integers, scale, zero: None });
    let y = graph.scaled_matmul(a, b).unwrap();
    let x = Tensor::from_vec(&[1, k], vec![255_u8; k]).unwrap();
    let y = floats(&run(&open(graph, y), &[("x", &x)]).unwrap())[0];
    assert!((y / (255.0 * 255.0 * k as f32) - 1.0).abs() < 1e-3, "{y}");
}

#[test]
fn weights_of_four_bits_have_a_scale_for_each_block() {
    let (n, k, block) = (8, 64, 32);
    let words = (0..n * k / 8).map(|at| (at as i32 + 1).wrapping_mul(0x3779_79b9)).collect_vec();
    let packed = Weight::from(Tensor::new(&[n, k / 8], &words).unwrap());
    let (x, scales) = (wave(&[1, k], 0), wave(&[n, k / block], 1));
    let mut graph = Builder::new();
    let activations = input(&mut graph, "x", &shape!["tokens", k]);
    let w = Quantized {
        integers: graph.weight(&packed.unpacked(4).unwrap()).unwrap(),
        scale: graph.constant(scales.view()).unwrap(),
        zero: graph.scalar(DType::U8, 8.0).ok(),
    };
    let y = graph.quantized_matmul(activations, w).unwrap();
    let weight =
        |at: usize| ((words[at / 8] >> (at % 8 * 4) & 15) - 8) as f32 * floats(&scales)[at / block];
    let expected = (0..n).map(|row| (0..k).map(|at| floats(&x)[at] * weight(row * k + at)).sum());
    assert_near(floats(&run(&open(graph, y), &[("x", &x)]).unwrap()), &expected.collect_vec());
}

#[test]
fn loops_and_branches_compile_once() {
    let mut graph = Builder::new();
    let (x, bound) = (input(&mut graph, "x", &shape!["n"]), input(&mut graph, "bound", &[]));
    let (zero, count) = (graph.scalar(DType::F32, 0.0).unwrap(), graph.size("n").unwrap());
    let mut escaped = None;
    // Adds up magnitudes, until their sum reaches the bound.
    let results = graph.while_loop(count, &[zero], |graph, index, carried| {
        let term = graph.gather(x, index, 0)?;
        let is_negative = graph.less(term, zero)?;
        let sum = graph.branch(is_negative, |graph, holds| {
            Ok(vec![if holds {
                graph.sub(carried[0], term)?
            } else {
                graph.add(carried[0], term)?
            }])
        })?[0];
        escaped = Some(sum);
        Ok(vec![sum, sum, graph.less(sum, bound)?])
    });
    assert!(graph.neg(escaped.unwrap()).is_err());
    assert!(graph.for_loop(count, &[zero], |_, _, _| Ok(vec![x])).is_err());
    let model = graph.finish(&[("y", results.unwrap()[1])]).unwrap();
    let session = Session::new(&model, &Options::new().open_dim("n")).unwrap();
    let x = [1.0_f32, -2.0, 3.0, -4.0, 5.0];
    for (n, bound, trips) in [(5, 100.0_f32, 5), (5, 5.0, 3), (4, 0.5, 1), (2, 100.0, 2)] {
        let (x, bound) = (Tensor::new(&[n], &x[..n]).unwrap(), Tensor::new(&[], &[bound]).unwrap());
        let y = run(&session, &[("x", &x), ("bound", &bound)]).unwrap();
        assert_eq!(floats(&y), &[1.0, 3.0, 6.0, 10.0, 15.0][..trips]);
    }
    assert_eq!(session.compilations(), 1);
}

#[test]
fn a_carried_value_may_grow() {
    let mut graph = Builder::new();
    let (x, count) = (input(&mut graph, "x", &shape!["n"]), graph.input("count", DType::I64, &[]));
    let grown = graph.for_loop(count.unwrap(), &[x], |graph, _, carried| {
        Ok(vec![graph.concat(&[carried[0], x], 0)?])
    });
    let session = open(graph, grown.unwrap()[0]);
    for (n, count) in [(2, 3), (3, 0), (0, 2), (1, 1)] {
        let (x, trips) = (wave(&[n], 0), Tensor::new(&[], &[count as i64]).unwrap());
        let y = run(&session, &[("x", &x), ("count", &trips)]).unwrap();
        assert_eq!(floats(&y), floats(&x).repeat(count + 1));
    }
}

#[test]
fn a_weight_is_read_from_its_file_when_it_is_packed() {
    let (folder, w) = (tempfile::tempdir().unwrap(), wave(&[80, 64], 0));
    let path = folder.path().join("w.safetensors");
    let header = r#"{"w": {"dtype": "F32", "shape": [80, 64], "data_offsets": [0, 20480]}}"#;
    let content = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), w.as_bytes()].concat();
    std::fs::write(&path, &content).unwrap();
    let file = Weights::open(&path).unwrap();
    assert!(file.get("v").unwrap_err().to_string().contains("\"v\""));
    let build = || {
        let mut graph = Builder::new();
        let (x, w) = (input(&mut graph, "x", &shape![80]), graph.weight(file.get("w").unwrap()));
        let y = graph.matmul(x, w.unwrap()).unwrap();
        open(graph, y)
    };
    let x = Tensor::from_vec(&[80], (0..80).map(|at| f32::from(at == 3)).collect()).unwrap();
    assert_eq!(floats(&run(&build(), &[("x", &x)]).unwrap()), &floats(&w)[3 * 64..4 * 64]);

    let late = build();
    std::fs::write(&path, &content[..9999]).unwrap();
    assert_eq!(run(&late, &[("x", &x)]).unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(Weights::open(&path).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn tensors_go_to_and_from_vectors_and_bytes_where_they_are() {
    let elements = vec![1.0_f32, -2.0, 3.0];
    let address = elements.as_ptr();
    let tensor = Tensor::from_vec(&[3], elements).unwrap();
    assert_eq!(tensor.as_bytes().as_ptr(), address.cast());
    let view = TensorView::from_bytes(DType::F32, &[3], tensor.as_bytes()).unwrap();
    assert_eq!(view.as_bytes().as_ptr(), address.cast());
    assert!(TensorView::from_bytes(DType::F32, &[1], &tensor.as_bytes()[1..5]).is_err());
    assert!(TensorView::from_bytes(DType::Bool, &[1], &[2]).is_err());
    assert!(TensorViewMut::from_bytes(DType::U8, &[3], &mut [0; 2]).is_err());
    assert!(tensor.clone().into_vec::<i32>().is_err());

    let from_bytes = Tensor::from_bytes(DType::F32, &[3], tensor.as_bytes().to_vec()).unwrap();
    for other in [tensor.clone(), from_bytes, Tensor::new(&[3], floats(&tensor)).unwrap()] {
        assert_eq!(other.into_vec::<f32>().unwrap(), [1.0, -2.0, 3.0]);
    }
    let back = tensor.into_vec::<f32>().unwrap();
    assert_eq!((back.as_ptr(), back.len()), (address, 3));
    let flags = Tensor::from_vec(&[2], vec![true, false]).unwrap();
    assert_eq!(flags.into_vec::<bool>().unwrap(), [true, false]);
}
