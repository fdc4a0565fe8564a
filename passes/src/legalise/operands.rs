//! The two operands of a matmul or conv, and the ways to pad and repeat them that change no result.

use graphc_ir::{Builder, DType, Dim, Op, Result, Span, Value};

use super::without_padding;

/// The operands of a matmul or conv on their way to being legal.
pub(super) struct GemmOperands {
    pub op: Op,
    pub x: Value,
    pub w: Value,
}

impl GemmOperands {
    pub fn build(&self, b: &mut Builder, x_zero: Option<Value>) -> Result<Value> {
        let mut operands = vec![self.x, self.w];
        if let Some(x_zero) = x_zero {
            operands.extend([x_zero, b.scalar(DType::I32, 0.0)?]);
        }
        b.add(self.op.clone(), &operands)
    }

    fn groups(&self) -> usize {
        if let Op::Conv { groups, .. } = self.op { groups } else { 1 }
    }

    /// The size of the kernel, if this is a conv whose groups each have one input channel.
    pub fn depthwise_taps(&self, b: &Builder) -> Option<usize> {
        let shape = b.shape(self.w);
        let is_depthwise = self.groups() > 1 && shape[shape.len() - 1] == 1 && shape[0] != 0;
        shape[1..].iter().product::<Dim>().as_usize().filter(|_| is_depthwise)
    }

    /// Gives each output of a depthwise conv an input channel of its own.
    pub fn repeat_channels(&mut self, b: &mut Builder) -> Result<()> {
        let outputs = b.shape(self.w)[0].clone();
        self.x = repeat_last(b, self.x, &outputs)?;
        if let (Op::Conv { groups, .. }, Some(outputs)) = (&mut self.op, outputs.as_usize()) {
            *groups = outputs;
        }
        Ok(())
    }

    /// Pads both operands with zeros, so that K (for a conv, that of each tap) is a multiple of
    /// `multiple`.
    pub fn pad_k(&mut self, b: &mut Builder, multiple: usize) -> Result<()> {
        let axis = b.rank(self.w) - if self.op == Op::MatMul { 2 } else { 1 };
        let k = b.shape(self.w)[axis].clone();
        let missing = k.div_ceil(multiple as i64) * multiple - &k;
        if missing == 0 {
            return Ok(());
        }
        self.w = pad_end(b, self.w, axis, &missing)?;
        let mut shape = b.shape(self.x);
        shape.pop();
        if self.groups() == 1 {
            self.x = pad_end(b, self.x, shape.len(), &missing)?;
            return Ok(());
        }
        let split =
            b.reshape(self.x, &[&shape[..], &[self.groups().into(), k.clone()]].concat())?;
        let padded = pad_end(b, split, shape.len() + 1, &missing)?;
        shape.push((k + missing) * self.groups());
        self.x = b.reshape(padded, &shape)?;
        Ok(())
    }

    /// Adds taps of 0 to each row of an integer conv's kernel, until the row's part of K is a
    /// multiple of `multiple`, if that takes no more multiply-adds than padding each tap's few
    /// channels would.
    pub fn widen_kernel(&mut self, b: &mut Builder, multiple: usize) -> Result<bool> {
        let (Op::Conv { window, groups: 1 }, [_, .., taps, channels]) =
            (&mut self.op, &b.shape(self.w)[..])
        else {
            return Ok(false);
        };
        let (Some(taps @ 2..), Some(channels), Some(1), Some((_, after))) = (
            taps.as_usize(),
            channels.as_usize(),
            window.dilations.last(),
            window.padding.last_mut(),
        ) else {
            return Ok(false);
        };
        let added =
            (0..multiple).find(|added| ((taps + added) * channels).is_multiple_of(multiple));
        let helps = |added: &usize| {
            !channels.is_multiple_of(multiple)
                && (taps + added) * channels <= taps * channels.next_multiple_of(multiple)
        };
        let Some(added) = added.filter(helps) else { return Ok(false) };
        *after = &*after + added;
        self.w = pad_end(b, self.w, b.rank(self.w) - 2, &added.into())?;
        Ok(true)
    }

    pub fn has_borders(&self) -> bool {
        matches!(&self.op, Op::Conv { window, .. } if window.is_padded())
    }

    pub fn pad_borders(&mut self, b: &mut Builder, fill: Value) -> Result<()> {
        if let Op::Conv { window, .. } = &mut self.op {
            (self.x, *window) = without_padding(b, self.x, window, fill)?;
        }
        Ok(())
    }

    /// Convs that add up to this unpadded one, each with at most `most` of its taps along `axis`.
    pub fn cut(self, b: &mut Builder, axis: usize, most: usize) -> Result<Vec<Self>> {
        let (Op::Conv { window, .. }, Some(taps)) =
            (&self.op, b.shape(self.w)[axis].as_usize().filter(|&taps| taps > most))
        else {
            return Ok(vec![self]);
        };
        let (dilation, length) = (window.dilations[axis - 1], b.shape(self.x)[axis].clone());
        let part = |first: usize| {
            let count = most.min(taps - first);
            let reach = Span::new(first * dilation, &length - (taps - count) * dilation);
            let x = b.slice_axis(self.x, axis, reach)?;
            let w = b.slice_axis(self.w, axis, Span::new(first, count))?;
            Ok(Self { op: self.op.clone(), x, w })
        };
        (0..taps).step_by(most).map(part).collect()
    }

    /// The same GEMM with one column of ones for each group, in place of the weights.
    pub fn with_ones(&self, b: &mut Builder) -> Result<Self> {
        let mut shape = b.shape(self.w);
        if self.op == Op::MatMul {
            shape = vec![shape[shape.len() - 2].clone(), Dim::ONE];
        } else {
            shape[0] = self.groups().into();
        }
        let one = b.scalar(DType::I8, 1.0)?;
        Ok(Self { op: self.op.clone(), x: self.x, w: b.broadcast(one, &shape)? })
    }

    /// The result of `with_ones` and the weights' zero point, as they broadcast to the
    /// accumulators.
    pub fn per_output(
        &self,
        b: &mut Builder,
        row_sums: Value,
        w_zero: Value,
    ) -> Result<(Value, Value)> {
        if self.op == Op::MatMul {
            return Ok((row_sums, w_zero));
        }
        let w_zero = b.reshape(w_zero, &[b.graph()[w_zero].ty.elements()])?;
        let outputs = b.shape(self.w)[0].clone();
        Ok((
            if self.groups() == 1 { row_sums } else { repeat_last(b, row_sums, &outputs)? },
            w_zero,
        ))
    }
}

fn pad_end(b: &mut Builder, x: Value, axis: usize, count: &Dim) -> Result<Value> {
    let mut widths = vec![(Dim::ZERO, Dim::ZERO); b.rank(x)];
    widths[axis].1 = count.clone();
    let zero = b.scalar(b.dtype(x), 0.0)?;
    b.pad(x, widths, zero)
}

/// Repeats each element of the last axis, until that has `extent`.
fn repeat_last(b: &mut Builder, x: Value, extent: &Dim) -> Result<Value> {
    let mut shape = b.shape(x);
    let last = shape.len() - 1;
    let repeats = b.extents().divide(extent, &shape[last])?;
    let column = b.reshape(x, &[&shape[..], &[Dim::ONE]].concat())?;
    let repeated = b.broadcast(column, &[&shape[..], &[repeats]].concat())?;
    shape[last] = extent.clone();
    b.reshape(repeated, &shape)
}
