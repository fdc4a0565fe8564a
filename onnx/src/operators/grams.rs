//! Counting n-grams. Each is looked up token by token, in sorted tables.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    as_indices, extent_of, filled, gather, integer_table, iota, pinned, remove_axis,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::Reduction::Sum;
use graphc_ir::{DType, Dim, Result, Tensor, Value, bail, ensure};
use itertools::Itertools;

use super::indexing::scatter;
use crate::call::Call;
use crate::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[one(
    "TfIdfVectorizer",
    1,
    "max_gram_length max_skip_count min_gram_length mode ngram_counts ngram_indexes \
     pool_int64s weights",
    count_grams,
)
.note("Of integers.")];

/// Distinct keys in order, of which there is at least one. A key's id is its position, and the id
/// of any other number is their count.
struct Dictionary(Vec<i64>);

impl Dictionary {
    fn new(keys: &[i64]) -> Self {
        Self(keys.iter().copied().sorted_unstable().dedup().collect())
    }

    fn ids(&self, keys: &[i64]) -> Vec<i64> {
        keys.iter().map(|key| self.0.partition_point(|other| other < key) as i64).collect()
    }

    /// The id of each element of `x`, by binary search.
    fn search(&self, b: &mut Tracer, x: Value) -> Result<Value> {
        let (table, mut left) = (integer_table(b, &self.0)?, self.0.len());
        let mut first = filled(b, DType::I64, 0.0, &b.shape(x))?;
        while left > 1 {
            let middle = compute(b, of(first) + left / 2)?;
            let keys = gather(b, table, 0, middle)?;
            first = compute(b, of(keys).at_most(x).select(middle, first))?;
            left -= left / 2;
        }
        let keys = gather(b, table, 0, first)?;
        compute(b, of(keys).equals(x).select(first, self.0.len()))
    }
}

/// How often each gram of `length` tokens in `grams` occurs in each of `rows`, as `[grams, rows]`.
/// Its tokens are from 1 to `widest` apart.
fn occurrences(
    b: &mut Tracer,
    rows: Value,
    grams: &[i64],
    [length, widest]: [usize; 2],
) -> Result<Value> {
    let (height, vocabulary) = (extent_of(b, rows, 0)?, Dictionary::new(grams));
    let (tokens, words) = (vocabulary.search(b, rows)?, vocabulary.ids(grams));

    // A prefix's key is the id of all but its last token, and then that token's.
    let radix = vocabulary.0.len() as i64 + 1;
    let mut ids = words.iter().copied().step_by(length).collect_vec();
    let mut prefixes = Vec::new();
    for place in 1..length {
        let last = words[place..].iter().step_by(length);
        let keys = ids.iter().zip(last).map(|(id, word)| id * radix + word).collect_vec();
        prefixes.push(Dictionary::new(&keys));
        ids = prefixes[place - 1].ids(&keys);
    }

    let slots = Dim::from(prefixes.last().unwrap_or(&vocabulary).0.len() + 1);
    let mut counts = filled(b, DType::F32, 0.0, &[&slots * &height])?;
    for step in 1..=widest {
        let starts = extent_of(b, rows, 1)? - (length - 1) * step;
        let starts = b.extents().max(&starts, &Dim::ZERO);
        let starts = iota(b, starts, 0, 1)?;
        let mut found = gather(b, tokens, 1, starts)?;
        for (place, prefixes) in (1..).zip(&prefixes) {
            let positions = compute(b, of(starts) + place * step)?;
            let last = gather(b, tokens, 1, positions)?;
            let keys = compute(b, of(found) * radix + last)?;
            found = prefixes.search(b, keys)?;
        }
        let cells = of(found) * &height + iota(b, &height, 0, 2)?;
        let (cells, ones) = (compute(b, cells)?, filled(b, DType::F32, 1.0, &b.shape(found))?);
        counts = scatter(b, [counts, cells, ones], Some(Sum))?;
    }
    let (counts, ids) = (b.reshape(counts, &[slots, height])?, integer_table(b, &ids)?);
    gather(b, counts, 0, ids)
}

fn count_grams(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = as_indices(b, call.input(0)?)?;
    let rows = b.with_rank(x, 2)?;
    let (pool, columns): (&[i64], &[i64]) =
        (call.require("pool_int64s")?, call.require("ngram_indexes")?);
    let lengths = call.require::<usize>("min_gram_length")?..=call.require("max_gram_length")?;
    let skips = Dim::from(call.require::<usize>("max_skip_count")?);
    let tokens = extent_of(b, rows, 1)?;
    let skips = b.extents().min(&skips, &tokens);
    let widest = pinned(b, &skips)? + 1;
    let width = Dim::from(columns.iter().copied().max().unwrap_or(-1)) + 1;
    let mut totals = filled(b, DType::F32, 0.0, &[width.clone(), extent_of(b, rows, 0)?])?;

    let bounds = call.require::<Vec<usize>>("ngram_counts")?.into_iter().chain([pool.len()]);
    let mut unused = columns;
    for (length, (start, end)) in (1..).zip(bounds.tuple_windows()) {
        let grams = pool.get(start..end);
        let Some((grams, (own, rest))) =
            grams.and_then(|x| Some((x, unused.split_at_checked(x.len() / length)?)))
        else {
            bail!(Invalid, "ngram_counts does not fit the pool")
        };
        unused = rest;
        if lengths.contains(&length) && !own.is_empty() {
            ensure!(grams.len() % length == 0, Invalid, "ngram_counts does not fit the pool");
            let counts =
                occurrences(b, rows, grams, [length, if length == 1 { 1 } else { widest }])?;
            let places = integer_table(b, own)?;
            totals = scatter(b, [totals, places, counts], Some(Sum))?;
        }
    }

    let mut counts = of(b.transpose(totals, &[1, 0])?);
    let mode = call.choice("mode", &["TF", "IDF", "TFIDF"].map(|mode| (mode, mode)))?;
    if mode == "IDF" {
        counts = counts.min(1.0);
    }
    if let Some(weights) = call.get::<&[f32]>("weights")?.filter(|_| mode != "TF") {
        counts = counts * b.constant(Tensor::from_slice(&[weights.len()], weights)?)?;
    }
    let counts = compute(b, counts)?;
    if b.rank(x) == 1 { remove_axis(b, counts, 0) } else { Ok(counts) }
}
