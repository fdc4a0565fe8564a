//! Writing small ONNX files.

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 128 {
        bytes.push(number as u8 | 128);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

/// An integer field of a protocol buffer.
pub fn integer(number: u64, value: u64) -> Vec<u8> {
    [varint(number << 3), varint(value)].concat()
}

/// A length-delimited field.
pub fn field(number: u64, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [varint(number << 3 | 2), varint(body.len() as u64), body].concat()
}

/// A node that reads `x`, and whose output has its name. `more` holds other fields.
pub fn node(op: &str, name: &str, more: &[u8]) -> Vec<u8> {
    let [op, output, name] =
        [(4, op), (2, name), (3, name)].map(|(at, it)| field(at, &[it.as_ref()]));
    field(1, &[&field(1, &[b"x"]), &output, &name, &op, more])
}

/// `y = op(x, w)`, where the initialiser `w` has these fields besides its name.
pub fn with_weight(op: &str, fields: &[&[u8]]) -> Vec<u8> {
    let weight = field(5, &[&field(8, &[b"w"]), &fields.concat()]);
    onnx(&[node(op, "y", &field(1, &[b"w"])), weight])
}

/// A model of opset 17, from `x: f32[batch]` to `y`, whose graph has these fields.
pub fn onnx(nodes: &[Vec<u8>]) -> Vec<u8> {
    let shape = field(2, &[&field(1, &[&field(2, &[b"batch"])])]);
    let ty = field(2, &[&field(1, &[&[0x08, 1], &shape])]);
    let [input, output] =
        [(11, b"x"), (12, b"y")].map(|(at, name)| field(at, &[&field(1, &[name]), &ty]));
    [vec![0x08, 8], field(8, &[&[0x10, 17]]), field(7, &[&nodes.concat(), &input, &output])]
        .concat()
}
