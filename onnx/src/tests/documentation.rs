//! `docs/operators.md` is written from the table of operators.

use std::path::Path;

use itertools::Itertools;

use crate::operator::Operator;
use crate::operators::{FAMILIES, NEWEST_OPSET};

const SWITCH: &str = "GRAPHC_WRITE_OPERATORS";

fn full_name(operator: &Operator) -> String {
    [operator.domain, operator.name].iter().filter(|part| !part.is_empty()).join(".")
}

fn page() -> String {
    let mut page = format!(
        "<!-- Generated. To rewrite it: {SWITCH}=1 cargo test -p graphc-onnx -->

# ONNX operators

graphc loads opsets 7 to {NEWEST_OPSET}, and a model's own functions. Tensors may hold `bool`, integers of 8 to
64 bits, `f16`, `bf16`, `f32` or `f64`, and quantised weights may be 4-bit integers. Strings, complex
numbers and floats of 8 bits or fewer are refused. So is a model with an operator that is not listed
here, or with an attribute that graphc does not know: the error names each such operator.
"
    );
    for (title, operators) in FAMILIES {
        let sorted = operators.iter().sorted_by_key(|row| (row.domain, row.name));
        let (plain, noted): (Vec<_>, Vec<_>) = sorted.partition(|row| row.note.is_empty());
        page += &format!("\n## {title}\n\n");
        if !plain.is_empty() {
            page += &format!("- {}\n", plain.into_iter().map(full_name).join(", "));
        }
        for (note, rows) in &noted.into_iter().chunk_by(|row| row.note) {
            page += &format!("- {}. {note}\n", rows.map(full_name).join(", "));
        }
    }
    page
}

#[test]
fn the_list_of_operators_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/operators.md");
    if std::env::var_os(SWITCH).is_some() {
        std::fs::write(&path, page()).unwrap();
    }
    let written = std::fs::read_to_string(path).unwrap().replace("\r\n", "\n");
    assert!(written == page(), "docs/operators.md is out of date: run this test with {SWITCH}=1");
}

#[test]
fn no_operator_has_two_rows() {
    let names = FAMILIES.iter().flat_map(|(_, operators)| *operators).map(full_name);
    assert_eq!(names.duplicates().next(), None);
}
