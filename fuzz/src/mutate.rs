//! Mutations that keep a file well formed, and so get past its parser.

use fastrand::Rng;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

/// Does `change`, or else one of libFuzzer's own mutations.
pub fn with(
    change: fn(&[u8], &mut Rng) -> Option<Vec<u8>>,
    (data, size, most, seed): (&mut [u8], usize, usize, u32),
) -> usize {
    let rng = &mut Rng::with_seed(seed.into());
    let changed = if rng.u8(..4) > 0 { change(&data[..size], rng) } else { None };
    match changed.filter(|changed| changed.len() <= most) {
        Some(changed) => {
            data[..changed.len()].copy_from_slice(&changed);
            changed.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(data, size, most),
    }
}

/// A small number, or one near where arithmetic overflows.
fn number(rng: &mut Rng) -> i64 {
    if rng.bool() {
        return rng.i64(-3..9);
    }
    let power = 1_i64 << rng.choice([7, 8, 16, 24, 30, 31, 32, 40, 47, 48, 61, 62, 63]).unwrap();
    power.wrapping_add(rng.i64(-1..=1)).wrapping_mul(if rng.u8(..4) == 0 { -1 } else { 1 })
}

/// Replaces a number with another, or a word with one from elsewhere in the text.
pub fn text(bytes: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_%.".contains(byte);
    let mut tokens: Vec<_> = bytes.chunk_by(|a, b| is_word(a) && is_word(b)).collect();
    let words: Vec<_> = (0..tokens.len()).filter(|&at| is_word(&tokens[at][0])).collect();
    let (at, number) = (*rng.choice(&words)?, number(rng).to_string());
    let is_number = |token: &[u8]| token[0].is_ascii_digit();
    let kind = |token: &[u8]| (token[0] == b'%', is_number(token));
    let alike = words.iter().map(|&other| tokens[other]).filter(|&x| kind(x) == kind(tokens[at]));
    let other = rng.choice(alike.collect::<Vec<_>>())?;
    tokens[at] = if is_number(tokens[at]) && rng.u8(..4) > 0 { number.as_bytes() } else { other };
    Some(tokens.concat())
}

/// A field of a protocol buffer, without its length.
#[derive(Clone)]
struct Field(u32, WireType, Vec<u8>);

fn fields(mut bytes: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let (tag, kind) = decode_key(&mut bytes).ok()?;
        let length = match kind {
            WireType::Varint => bytes.iter().position(|&byte| byte < 128)? + 1,
            WireType::LengthDelimited => decode_varint(&mut bytes).ok()? as usize,
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            _ => return None,
        };
        fields.push(Field(tag, kind, bytes.split_off(..length)?.into()));
    }
    Some(fields)
}

/// Changes, drops or repeats one field at any depth of a protocol buffer, and mends the lengths.
pub fn message(bytes: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let mut all = fields(bytes).filter(|all| !all.is_empty())?;
    // Long fields get more of the attention, and short ones still some.
    let shares = |(at, field): (_, &Field)| std::iter::repeat_n(at, field.2.len().isqrt() + 1);
    let at = rng.choice(all.iter().enumerate().flat_map(shares).collect::<Vec<_>>())?;
    match (rng.u8(..24), &mut all[at]) {
        (0, _) => drop(all.remove(at)),
        (1, field) => {
            let copy = field.clone();
            all.insert(at, copy)
        }
        (_, Field(_, WireType::Varint, body)) => {
            body.clear();
            encode_varint(number(rng) as u64, body);
        }
        (_, Field(.., body)) => *body = message(body, rng).unwrap_or_else(|| leaf(body, rng)),
    }
    let mut bytes = Vec::new();
    for Field(tag, kind, body) in all {
        encode_key(tag, kind, &mut bytes);
        if kind == WireType::LengthDelimited {
            encode_varint(body.len() as u64, &mut bytes);
        }
        bytes.extend(body);
    }
    Some(bytes)
}

/// Changes one element of what may be a tensor's data, or else any bytes.
fn leaf(bytes: &[u8], rng: &mut Rng) -> Vec<u8> {
    let (mut bytes, size) = (bytes.to_vec(), bytes.len());
    let float = [0.0, -1.0, 1e-30, 1e30, f32::NAN, f32::INFINITY, number(rng) as f32];
    let element = match rng.u8(..4) {
        0 => rng.choice(float).unwrap().to_le_bytes().to_vec(),
        _ => number(rng).to_le_bytes().to_vec(),
    };
    if size > 0 && size.is_multiple_of(element.len()) && rng.u8(..4) > 0 {
        rng.choice(bytes.chunks_mut(element.len())).unwrap().copy_from_slice(&element);
    } else {
        bytes.resize(size + 16, 0);
        let size = libfuzzer_sys::fuzzer_mutate(&mut bytes, size, size + 16);
        bytes.truncate(size);
    }
    bytes
}
