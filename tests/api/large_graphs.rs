//! Graphs of `GRAPHC_NODES` nodes compile and run on a small stack. With `--nocapture` each says
//! how long it took.

use std::fmt::Write;
use std::time::Instant;

use graphc::{Model, Options, Session, Tensor};

/// Runs the graph in which `rung`, of `nodes` nodes, makes `%{new}` from `%{old}` again and again.
/// The first value is `%0`, and `ending` makes `%y` from the last. It must equal the input.
fn run_repeated(name: &str, nodes: usize, [start, rung, ending]: [&str; 3]) {
    let total: usize = std::env::var("GRAPHC_NODES").map_or(2000, |text| text.parse().unwrap());
    let mut source = format!("gir 1\ninput x : f32[2, 2]\n{start}\n");
    let rungs = total / nodes / 2 * 2;
    for old in 0..rungs {
        let rung = rung.replace("{old}", &old.to_string()).replace("{new}", &(old + 1).to_string());
        writeln!(source, "{rung}").unwrap();
    }
    writeln!(source, "{}\noutput y = %y", ending.replace("{old}", &rungs.to_string())).unwrap();

    let run = move || {
        let x = Tensor::new(&[2, 2], &[1.0_f32, 2.0, 3.0, 4.0]).unwrap();
        let session = Session::new(&Model::from_gir(&source).unwrap(), &Options::new()).unwrap();
        let outputs = session.run(&[("x", x.view())]).unwrap();
        assert_eq!(crate::floats(&outputs["y"]), crate::floats(&x));
    };
    let start = Instant::now();
    std::thread::Builder::new().stack_size(512 << 10).spawn(run).unwrap().join().unwrap();
    println!("{name} of {total} nodes: {:.2?}", start.elapsed());
}

const FROM_INPUT: &str = "%0 = abs(%x)";
const LAST: &str = "%y = abs(%{old})";

#[test]
fn a_chain() {
    let rung = "%up{new} = add(%{old}, 1.5)\n%{new} = sub(%up{new}, 1.5)";
    run_repeated("a chain", 4, [FROM_INPUT, rung, LAST]);
}

#[test]
fn a_residual_ladder() {
    let rung = "%w{new} = constant f32[2, 2] random({new}, -2.0, -1.0)
        %product{new} = matmul(%{old}, %w{new})
        %relu{new} = max(%product{new}, 0.0)
        %{new} = add(%{old}, %relu{new})";
    run_repeated("a residual ladder", 5, [FROM_INPUT, rung, LAST]);
}

#[test]
fn a_chain_of_views_and_maps() {
    let rung = "%turned{new} = transpose(%{old}, axes=[1, 0])\n%{new} = floor(%turned{new})";
    run_repeated("a chain of views and maps", 2, [FROM_INPUT, rung, LAST]);
}

#[test]
fn one_value_that_every_node_reads() {
    run_repeated(
        "a comb",
        2,
        [FROM_INPUT, "%a{new} = add(%{old}, %x)\n%{new} = sub(%a{new}, %x)", LAST],
    );
}

#[test]
fn a_chain_of_constants_that_all_are_used() {
    let start = "%0 = abs(%x)\n%c0 = constant f32[2100, 2] random(1, 5.0, 6.0)";
    let rung = "%c{new} = ceil(%c{old})
        %part{new} = slice(%c{new}, counts=[2, 2])
        %{new} = min(%{old}, %part{new})";
    run_repeated("a chain of constants", 3, [start, rung, LAST]);
}

#[test]
fn a_chain_in_which_every_value_is_an_output() {
    let rung = "%{new} = floor(%{old})\noutput y{new} = %{new}";
    run_repeated("a chain of outputs", 1, [FROM_INPUT, rung, LAST]);
}
