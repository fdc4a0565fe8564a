//! The typing rule of each op.

use crate::{
    Attention, Causal, DType, Dim, Extents, Function, Guard, List, NormPart, Op, Reduction, Result,
    RoiAlign, RowQuantization, Shape, Span, Type, Window, bail, ensure,
};

/// The type of `op`'s result. What must hold of symbolic dimensions is recorded in `extents`.
pub(crate) fn infer(op: &Op, operands: &[&Type], extents: &mut Extents) -> Result<Type> {
    let with_shape = |x: &Type, shape: Shape| Type { dtype: x.dtype, shape };
    Ok(match (op, operands) {
        (Op::Input(_, ty), []) => ty.clone(),
        (Op::Constant(constant), []) => constant.ty(),
        (Op::Iota(length), []) => Type::new(DType::I64, [length]),
        (Op::Extents(dims), []) => Type::new(DType::I64, [dims.len()]),
        (&Op::Map(function, dtype), _) => map(function, dtype, operands)?,
        (Op::Reduce { reduction, axes }, [x]) => reduce(*reduction, axes, x)?,
        (&Op::Scan { reduction, axis }, [x]) => {
            ensure!(reduction.function().is_some(), Invalid, "positions can't be scanned");
            reduce(reduction, &[axis], x)?;
            (*x).clone()
        }
        (&Op::Sort { axis, ref count, .. }, [x]) => {
            let mut positions = reduce(Reduction::ArgMax, &[axis], x)?;
            positions.shape[axis] = count.as_ref().unwrap_or(&x.shape[axis]).clone();
            let fits = count.is_none() || extents.at_most(&positions.shape[axis], &x.shape[axis]);
            ensure!(fits, Invalid, "the count is more than the axis holds");
            positions
        }
        (Op::MatMul, [a, b, zeros @ ..]) => matmul(a, b, zeros)?,
        (Op::QuantizedMatMul(attributes), &[x, codes, scales, zeros]) => {
            attributes.infer([x, codes, scales, zeros])?
        }
        (Op::QuantizedMatMul(_), _) => bail!(Invalid, "it takes four operands"),
        (Op::Conv { window, groups }, [x, w, zeros @ ..]) => {
            check_widths(&window.padding, extents)?;
            conv(window, *groups, x, w, zeros)?
        }
        (Op::Pool { reduction, kernel, window }, [x]) => {
            let is_defined = matches!(reduction, Reduction::Max | Reduction::Sum);
            ensure!(is_defined && x.dtype != DType::Bool, Invalid, "there is no such pool");
            check_widths(&window.padding, extents)?;
            with_shape(x, slide(x, kernel, window)?)
        }
        (Op::Reshape(shape), [x]) => {
            let result = with_shape(x, shape.clone());
            let fits = extents.equal(&result.elements(), &x.elements());
            ensure!(fits, Invalid, "{} has another number of elements", List(shape));
            result
        }
        (Op::Transpose(permutation), [x]) => {
            let is_permutation = itertools::sorted(permutation).copied().eq(0..x.rank());
            ensure!(is_permutation, Invalid, "{} does not permute the axes", List(permutation));
            with_shape(x, permutation.iter().map(|&axis| x.shape[axis].clone()).collect())
        }
        (Op::Broadcast(shape), [x]) => {
            ensure!(broadcasts_to(x, shape), Invalid, "it does not broadcast to {}", List(shape));
            with_shape(x, shape.clone())
        }
        (Op::Slice(spans), [x]) => with_shape(x, slice(spans, x, extents)?),
        (Op::Pad(widths), [x, fill]) => {
            ensure!(widths.len() == x.rank(), Invalid, "each axis needs its widths");
            ensure!(**fill == with_shape(x, vec![]), Invalid, "the fill must be a like scalar");
            check_widths(widths, extents)?;
            let padded = x.shape.iter().zip(widths).map(|(dim, (a, b))| dim + a + b);
            with_shape(x, padded.collect())
        }
        (&Op::Concat { axis }, [first, ..]) => {
            check_axis(axis, first)?;
            let joined: Dim = operands.iter().filter_map(|x| x.shape.get(axis)).sum();
            let widen = |x: &Type| with_extent(x, axis, joined.clone());
            let fits = |x: &&Type| x.rank() == first.rank() && widen(x) == widen(first);
            ensure!(operands.iter().all(fits), Invalid, "they differ outside axis {axis}");
            widen(first)
        }
        (&Op::Gather { axis }, [x, indices]) => {
            check_axis(axis, x)?;
            ensure!(indices.dtype == DType::I64, Invalid, "indices must be i64");
            with_shape(x, [&x.shape[..axis], &indices.shape, &x.shape[axis + 1..]].concat())
        }
        (Op::Scatter { combine }, [x, indices, updates]) => {
            check_axis(0, x)?;
            let is_vector = indices.dtype == DType::I64 && indices.rank() == 1;
            ensure!(is_vector, Invalid, "indices must be an i64 vector");
            let expected = with_extent(x, 0, indices.shape[0].clone());
            ensure!(**updates == expected, Invalid, "the updates must be {expected}");
            let can_combine = |by: Reduction| by.function().is_some() && x.dtype != DType::Bool;
            ensure!(combine.is_none_or(can_combine), Invalid, "they can't be combined so");
            (*x).clone()
        }
        (Op::Suppress, [overlaps, wanted]) => {
            check_axis(0, wanted)?;
            let square = Type::new(DType::Bool, wanted.shape.iter().chain(wanted.shape.last()));
            let fits = wanted.dtype == DType::Bool && **overlaps == square;
            ensure!(fits, Invalid, "it takes bool[.., n, n] and bool[.., n]");
            (*wanted).clone()
        }
        (Op::NonMaxSuppression { count, .. }, [boxes, scores, thresholds]) => {
            non_max_suppression(count, [boxes, scores, thresholds], extents)?
        }
        (&Op::RoiAlign(attributes), [x, boxes, images]) => roi_align(attributes, x, boxes, images)?,
        (&Op::Fft { one_sided, .. }, [x]) => fft(one_sided, x)?,
        (Op::Bind(_), [x]) => {
            ensure!(x.dtype == DType::I64 && x.rank() == 0, Invalid, "it takes an i64[]");
            (*x).clone()
        }
        (Op::Control(control), _) => {
            control.check(operands, extents)?;
            Type { dtype: DType::I64, shape: Shape::new() }
        }
        (Op::Result(_, ty), [_]) => ty.clone(),
        (Op::Append, [cache, rows]) => {
            let fits = (cache.rank(), rows.rank()) == (4, 4)
                && [0, 1, 3].iter().all(|&axis| cache.shape[axis] == rows.shape[axis])
                && matches!(cache.dtype, DType::F32 | DType::F16 | DType::BF16)
                && matches!(rows.dtype, DType::F32 | DType::F16);
            ensure!(fits, Invalid, "the rows do not fit the cache");
            with_extent(cache, 2, &cache.shape[2] + &rows.shape[2])
        }
        (Op::Attention(attributes), [q, k, v, rest @ ..]) if rest.len() <= 2 => {
            attention(attributes, [q, k, v], rest, extents)?
        }
        _ if op.is_composite() => composite(op, operands)?,
        _ => bail!(Invalid, "that is the wrong number of operands"),
    })
}

fn composite(op: &Op, operands: &[&Type]) -> Result<Type> {
    let is_f32 = operands.iter().all(|x| x.dtype == DType::F32 && x.rank() > 0);
    ensure!(is_f32, Invalid, "it takes f32 operands with at least one axis");
    let per_row = |x: &Type| with_extent(x, x.rank() - 1, Dim::ONE);
    Ok(match (op, operands) {
        (Op::Norm(norm), [x]) => {
            let has_part = norm.centered || norm.part != NormPart::Mean;
            ensure!(has_part, Invalid, "an RMS norm has no mean");
            if norm.part == NormPart::Rows { (*x).clone() } else { per_row(x) }
        }
        (Op::Row(function), [x, others @ ..]) if operands.len() == function.arity() => {
            let width = &x.shape[x.rank() - 1];
            let fits = |y: &&Type| broadcasts_to(y, &x.shape) && y.shape.last() == Some(width);
            ensure!(function.takes_width(width), Invalid, "it takes no rows of width {width}");
            ensure!(
                others.iter().all(fits),
                Invalid,
                "the others must broadcast to the first's rows"
            );
            (*x).clone()
        }
        (Op::RangeEnd(Reduction::Min | Reduction::Max), [_]) => {
            Type { dtype: DType::F32, shape: Shape::new() }
        }
        (Op::RowScale(_), [x]) => per_row(x),
        (&Op::QuantizeRows(RowQuantization { low, high, shift, nan, .. }, dtype), [x]) => {
            let (least, most) = dtype.range().unwrap_or_default();
            let fits = [(low, shift), (high, shift), (nan, 0)]
                .iter()
                .all(|&(q, shift)| (least..=most).contains(&(i128::from(q) + i128::from(shift))));
            let is_byte = matches!(dtype, DType::U8 | DType::I8) && shift.unsigned_abs() < 256;
            ensure!(is_byte && fits && low <= high, Invalid, "its values must fit u8 or i8");
            Type { dtype, shape: x.shape.clone() }
        }
        _ => bail!(Invalid, "that is the wrong number of operands"),
    })
}

fn check_axis(axis: usize, x: &Type) -> Result<()> {
    ensure!(axis < x.rank(), Invalid, "{x} has no axis {axis}");
    Ok(())
}

fn check_widths(widths: &[(Dim, Dim)], extents: &mut Extents) -> Result<()> {
    let mut all = widths.iter().flat_map(|(before, after)| [before, after]);
    ensure!(all.all(|width| extents.at_most(&Dim::ZERO, width)), Invalid, "a width is negative");
    Ok(())
}

fn with_extent(x: &Type, axis: usize, extent: Dim) -> Type {
    let mut result = x.clone();
    result.shape[axis] = extent;
    result
}

pub(crate) fn broadcasts_to(x: &Type, shape: &[Dim]) -> bool {
    let fits = |(own, wanted): (&Dim, &Dim)| own == wanted || *own == 1;
    x.rank() == 0 || (x.rank() == shape.len() && x.shape.iter().zip(shape).all(fits))
}

fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Shape> {
    if a.is_empty() || b.is_empty() {
        return Ok([a, b].concat());
    }
    let fits = a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b || *a == 1 || *b == 1);
    ensure!(fits, Invalid, "{} and {} do not broadcast", List(a), List(b));
    Ok(a.iter().zip(b).map(|(a, b)| if *a == 1 { b } else { a }.clone()).collect())
}

fn map(function: Function, dtype: DType, operands: &[&Type]) -> Result<Type> {
    let subject = function.subject(&operands.iter().map(|x| x.dtype).collect::<Vec<_>>())?;
    let fits = match function {
        Function::Cast => true,
        Function::Bitcast => dtype.size() == subject.size() && dtype != DType::Bool,
        _ => dtype == function.result_type(subject),
    };
    ensure!(fits, Invalid, "it can't give {dtype}");
    let shape = operands.iter().try_fold(Shape::new(), |shape, x| broadcast(&shape, &x.shape))?;
    Ok(Type { dtype, shape })
}

fn reduce(reduction: Reduction, axes: &[usize], x: &Type) -> Result<Type> {
    let gives_position = reduction.function().is_none();
    ensure!(x.dtype != DType::Bool, Invalid, "it is not defined for bool");
    ensure!(axes.is_sorted_by(|a, b| a < b), Invalid, "the axes must ascend");
    ensure!(!gives_position || axes.len() == 1, Invalid, "it takes one axis");
    let mut result = Type::new(if gives_position { DType::I64 } else { x.dtype }, &x.shape);
    for &axis in axes {
        check_axis(axis, x)?;
        result.shape[axis] = Dim::ONE;
    }
    Ok(result)
}

/// The accumulator type of a matmul or conv, given the shapes that its zero points may have.
fn accumulator_type(
    inputs: [&Type; 2],
    zeros: &[&Type],
    zero_shapes: [&[Dim]; 2],
) -> Result<DType> {
    let dtype = inputs[0].dtype.accumulator();
    let is_alike = dtype == inputs[1].dtype.accumulator() && dtype != DType::Bool;
    ensure!(is_alike, Invalid, "these types can't be multiplied");
    let fits = |i: usize| {
        [inputs[i].dtype, dtype].contains(&zeros[i].dtype)
            && broadcasts_to(zeros[i], zero_shapes[i])
    };
    let are_fit =
        zeros.is_empty() || (zeros.len() == 2 && dtype.is_integer() && fits(0) && fits(1));
    ensure!(are_fit, Invalid, "the zero points do not fit");
    Ok(dtype)
}

fn matmul(a: &Type, b: &Type, zeros: &[&Type]) -> Result<Type> {
    let ([a_batch @ .., m, k], [b_batch @ .., b_k, n]) = (&a.shape[..], &b.shape[..]) else {
        bail!(Invalid, "it takes matrices")
    };
    ensure!(b.rank() == 2 || b.rank() == a.rank(), Invalid, "the ranks differ");
    ensure!(k == b_k, Invalid, "the inner extents {k} and {b_k} differ");
    let zero_shapes =
        [with_extent(a, a.rank() - 1, Dim::ONE), with_extent(b, b.rank() - 2, Dim::ONE)];
    let dtype = accumulator_type([a, b], zeros, [&zero_shapes[0].shape, &zero_shapes[1].shape])?;
    Ok(Type::new(dtype, broadcast(a_batch, b_batch)?.iter().chain([m, n])))
}

fn conv(window: &Window, groups: usize, x: &Type, w: &Type, zeros: &[&Type]) -> Result<Type> {
    let extents: Option<Vec<_>> = w.shape.iter().map(Dim::as_usize).collect();
    let Some([outputs, kernel @ .., inputs]) = extents.as_deref() else {
        bail!(Invalid, "the weights need a constant shape of at least two axes")
    };
    let mut shape = slide(x, kernel, window)?;
    let channels = std::mem::replace(&mut shape[x.rank() - 1], (*outputs).into());
    let divides = groups > 0 && outputs % groups == 0 && channels == Dim::from(*inputs) * groups;
    ensure!(divides, Invalid, "the channels do not make {groups} group(s)");
    let mut per_output = vec![Dim::ONE; w.rank()];
    per_output[0] = (*outputs).into();
    Ok(Type { dtype: accumulator_type([x, w], zeros, [&[], &per_output])?, shape })
}

/// The shape of `x` with each spatial extent replaced by the kernel's positions along it.
fn slide(x: &Type, kernel: &[usize], window: &Window) -> Result<Shape> {
    const LARGEST: usize = 1 << 30;
    let Window { strides, dilations, padding } = window;
    let lengths = [x.rank().wrapping_sub(2), strides.len(), dilations.len(), padding.len()];
    ensure!(lengths == [kernel.len(); 4], Invalid, "the window's rank does not fit");
    let are_sane = [kernel, strides, dilations].concat().iter().all(|n| (1..LARGEST).contains(n));
    ensure!(are_sane, Invalid, "kernel sizes, strides and dilations must be from 1 to 2^30");
    let mut shape = x.shape.clone();
    for (axis, (before, after)) in padding.iter().enumerate() {
        let window_size = Dim::from(kernel[axis] - 1) * dilations[axis] + 1;
        let last_start = &x.shape[axis + 1] + before + after - window_size;
        shape[axis + 1] = last_start.div_floor(strides[axis] as i64) + 1;
    }
    Ok(shape)
}

fn slice(spans: &[Span], x: &Type, extents: &mut Extents) -> Result<Shape> {
    ensure!(spans.len() == x.rank(), Invalid, "each axis needs a span");
    for (axis, (Span { start, count, step }, extent)) in spans.iter().zip(&x.shape).enumerate() {
        let last = start + (count - 1) * *step;
        let (low, high) = if *step > 0 { (start, &last) } else { (&last, start) };
        let margins = [low.clone(), extent - 1 - high];
        let may_fit = extents.leeway == crate::Leeway::All
            || margins.iter().all(|margin| extents.hint(margin) >= 0);
        let fits = may_fit && margins.into_iter().all(|x| extents.assume(Guard::NonNegative(x)));
        let is_inside = fits || extents.assume(Guard::Zero(count.clone()));
        let is_sane = *step != 0 && step.unsigned_abs() <= Type::MAX_ELEMENTS as u64;
        ensure!(is_inside && is_sane, Invalid, "the span of axis {axis} is out of range");
    }
    Ok(spans.iter().map(|span| span.count.clone()).collect())
}

fn fft(one_sided: bool, x: &Type) -> Result<Type> {
    match &x.shape[..] {
        [rows @ .., n, parts] if x.dtype.is_float() && (*parts == 1 || *parts == 2) => {
            let count = if one_sided { n.div_floor(2) + 1 } else { n.clone() };
            Ok(Type::new(x.dtype, rows.iter().chain([&count, &2.into()])))
        }
        _ => bail!(Invalid, "it takes floats [.., n, 1] or [.., n, 2]"),
    }
}

fn non_max_suppression(count: &Dim, operands: [&Type; 3], extents: &mut Extents) -> Result<Type> {
    let [batch, classes, n] = &operands[1].shape[..] else {
        bail!(Invalid, "the scores must have three axes")
    };
    let shapes: [&[&Dim]; 3] = [&[batch, n, &4.into()], &[batch, classes, n], &[&2.into()]];
    for (given, shape) in operands.into_iter().zip(shapes) {
        let expected = Type::new(DType::F32, shape.iter().copied());
        ensure!(*given == expected, Invalid, "{given} must be {expected}");
    }
    ensure!(extents.at_most(n, &i32::MAX.into()), Limit, "there are too many boxes");
    ensure!(extents.at_most(&Dim::ZERO, count), Invalid, "the count is negative");
    Ok(Type::new(DType::I32, [batch, classes, &(count + 1)]))
}

fn roi_align(attributes: RoiAlign, x: &Type, boxes: &Type, images: &Type) -> Result<Type> {
    let ([_, _, _, channels], [count]) = (&x.shape[..], &images.shape[..]) else {
        bail!(Invalid, "it takes images with four axes, and a vector of indices")
    };
    let expected = Type::new(x.dtype, [count, &4.into()]);
    ensure!(x.dtype.is_float(), Invalid, "it takes floats");
    ensure!(*boxes == expected, Invalid, "the boxes must be {expected}");
    ensure!(images.dtype == DType::I64, Invalid, "indices must be i64");
    let RoiAlign { bins: [down, across], samples, .. } = attributes;
    let are_sane = down.max(across).max(samples) <= RoiAlign::MOST_SAMPLES;
    ensure!(are_sane, Limit, "a side has more than 2^24 bins or samples");
    Ok(Type::new(x.dtype, [count, &down.into(), &across.into(), channels]))
}

fn attention(
    Attention { causal, .. }: &Attention,
    [q, k, v]: [&Type; 3],
    rest: &[&Type],
    extents: &mut Extents,
) -> Result<Type> {
    let is_f32 = |x: &&Type| x.dtype == DType::F32 && x.rank() > 0;
    ensure!([q].iter().chain(rest.first()).all(is_f32), Invalid, "it takes f32 operands with axes");
    if let Some(Causal { offset, window, fill }) = causal {
        ensure!(fill.0 <= Attention::MASKED, Invalid, "the fill must be at most -1e38");
        let most = Type::MAX_ELEMENTS as u64;
        let is_sane = offset.constant_term().unsigned_abs() <= most
            && window.is_none_or(|window| window as u64 <= most);
        ensure!(is_sane, Limit, "the offset or the window is too large");
    }
    let ([batch, heads, queries, head_size], [_, groups, keys, _], [.., width]) =
        (&q.shape[..], &k.shape[..], &v.shape[..])
    else {
        bail!(Invalid, "its operands have four axes")
    };
    let divides = heads.as_usize().zip(groups.as_usize()).is_some_and(|(h, g)| g > 0 && h % g == 0);
    ensure!(divides, Invalid, "the key heads must be a constant that divides the query heads");
    let per_key = |last: &Dim| Type::new(DType::F32, [batch, groups, keys, last]);
    ensure!(
        *k == per_key(head_size) && *v == per_key(width),
        Invalid,
        "keys and values do not fit"
    );
    let mut scores = [batch, heads, queries, keys];
    if let [mask, spans] = rest {
        let (sequences, positions) = (spans.shape.first(), &mask.shape[mask.rank() - 1]);
        let sequences = sequences.unwrap_or(batch);
        let fits = **spans == Type::new(DType::I64, [sequences, &2.into()])
            && (*batch == 1 && queries == keys)
            && extents.at_most(keys, &(sequences * positions));
        ensure!(fits, Invalid, "the spans do not fit");
        scores = [sequences, heads, positions, positions];
    }
    let fits = rest.first().is_none_or(|mask| broadcasts_to(mask, &scores.map(Dim::clone)));
    ensure!(fits, Invalid, "the mask does not fit");
    Ok(Type::new(DType::F32, [batch, heads, queries, width]))
}
