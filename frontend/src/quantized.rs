//! Matmuls by weights of a few bits, as files store them.

use graphc_ir::{DType, Op, QuantizedMatMul, Result, Value, ensure};

use crate::Tracer;
use crate::emit::{axis_in, extent_of, shape_of, swap_last};

/// Weights that stand for `(code − zero) · scale`, with a row for each output.
#[derive(Clone, Copy, Debug)]
pub struct QuantizedWeights {
    /// `[N, K]`, as `u8` or `i8`. Any constant arithmetic may unpack them: it runs once, on loading.
    pub codes: Value,
    /// The bits that hold a code, with its sign if it has one. At most 8.
    pub bits: usize,
    /// How many codes along K share a scale. The last group may be shorter.
    pub group: usize,
    /// Floats that broadcast to `[N, groups]`.
    pub scales: Value,
    /// Likewise, of the codes' type. Beside `u8` codes they may be floats.
    pub zeros: Value,
}

impl QuantizedWeights {
    /// Floats `x [.., K]` times the weights, as f32 `[.., N]`. The weights stay narrow in memory. If
    /// the model `allows_int8` activations, they are used where the weights suit them.
    pub fn multiply(self, b: &mut Tracer, x: Value, allows_int8: bool) -> Result<Value> {
        let ([n, k], own) = (shape_of(b, self.codes)?, extent_of(b, x, -1)?);
        ensure!(b.extents().equal(&own, &k), Invalid, "its input has {own} columns, but K is {k}");
        let (bits, group) = (self.bits.next_power_of_two().max(2), self.group);
        let exact = QuantizedMatMul { bits, group, int8_activations: false };
        let rounded = exact.with_int8_activations(&k, b.dtype(self.zeros));
        let op = rounded.ok().filter(|_| allows_int8).unwrap_or(exact);

        let mut by_columns = |part: Value| {
            let part = b.with_rank(part, 2)?;
            let part = swap_last(b, part)?;
            if b.dtype(part).is_float() { b.cast(part, DType::F32) } else { Ok(part) }
        };
        let [codes, scales, zeros] = [self.codes, self.scales, self.zeros].map(&mut by_columns);
        let leading = b.shape(x)[..axis_in(-1, b.rank(x))?].to_vec();
        let rows = b.reshape(x, &[&leading[..], &[k]].concat())?;
        let rows = b.with_rank(rows, b.rank(x).max(2))?;
        let rows = b.cast(rows, DType::F32)?;
        let y = b.add(Op::QuantizedMatMul(op), &[rows, codes?, scales?, zeros?])?;
        b.reshape(y, &[leading, vec![n]].concat())
    }
}
