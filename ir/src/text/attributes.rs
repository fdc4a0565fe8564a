//! Each op's attributes, read and printed. Those at their default are left out.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::cursor::Cursor;
use super::elements::Literal;
use crate::{
    Attention, Body, Causal, Control, DType, Dim, Flow, Function, List, Name, Node, Norm, NormPart,
    Op, QuantizedMatMul, Real, Result, RoiAlign, RowQuantization, Sizes, Span, Symbol, Window,
};

/// The bodies that are written above and that no node has taken yet, by name.
pub(super) type Bodies = BTreeMap<String, Body>;

/// The attributes written in one node, which are read once the op says what they are.
pub(super) struct Attributes<'a, 'g> {
    op_name: Cursor<'a>,
    declared: &'g Sizes,
    /// Where each one's name and value are.
    unread: BTreeMap<&'a str, [Cursor<'a>; 2]>,
}

impl<'a, 'g> Attributes<'a, 'g> {
    pub fn new(
        op_name: Cursor<'a>,
        written: Vec<[Cursor<'a>; 2]>,
        declared: &'g Sizes,
    ) -> Result<Self> {
        let mut unread = BTreeMap::new();
        for [name, value] in written {
            if unread.insert(name.peek_word(), [name, value]).is_some() {
                return Err(name.error(format_args!("`{}` is given twice", name.peek_word())));
            }
        }
        Ok(Self { op_name, declared, unread })
    }

    /// The op, for these operands.
    pub fn into_op(mut self, operands: &[&Node], bodies: &mut Bodies) -> Result<Op> {
        let op = self.op(operands, bodies)?;
        match self.unread.into_iter().next() {
            None => Ok(op),
            Some((name, [at, _])) => {
                Err(at.error(format_args!("{} has no attribute `{name}`", op.name())))
            }
        }
    }

    fn op(&mut self, operands: &[&Node], bodies: &mut Bodies) -> Result<Op> {
        let (name, declared) = (self.op_name.peek_word(), self.declared);
        let rank = operands.first().map_or(0, |x| x.ty.rank());
        if let Ok(function) = name.parse::<Function>() {
            let dtype = match operands.last() {
                _ if function.is_conversion() => self.dtype()?,
                Some(subject) => function.result_type(subject.ty.dtype),
                None => return Err(self.op_name.error(format_args!("{name} needs an operand"))),
            };
            return Ok(Op::Map(function, dtype));
        }
        let reducing = name.split_once('_').and_then(|(op, by)| Some((op, Some(by.parse().ok()?))));
        Ok(match reducing.unwrap_or((name, None)) {
            ("reduce", Some(reduction)) => Op::Reduce { reduction, axes: self.integers("axes")? },
            ("scan", Some(reduction)) => Op::Scan { reduction, axis: self.axis()? },
            ("pool", Some(reduction)) => {
                Op::Pool { reduction, kernel: self.integers("kernel")?, window: self.window(rank)? }
            }
            ("range", Some(reduction)) => Op::RangeEnd(reduction),
            ("scatter", combine) => Op::Scatter { combine },
            _ => match name {
                "iota" => Op::Iota(self.get("length", None, |cursor| cursor.dim(declared))?),
                "extents" => Op::Extents(self.dims("dims")?),
                "sort" => Op::Sort {
                    axis: self.axis()?,
                    descending: self.flag("descending")?,
                    count: self.get("count", Some(None), |at| at.dim(declared).map(Some))?,
                },
                "matmul" => Op::MatMul,
                "quantized_matmul" => Op::QuantizedMatMul(QuantizedMatMul {
                    bits: self.get("bits", None, Cursor::integer)?,
                    group: self.get("group", None, Cursor::integer)?,
                    int8_activations: self.flag("int8_activations")?,
                }),
                "conv" => Op::Conv {
                    window: self.window(rank)?,
                    groups: self.get("groups", Some(1), Cursor::integer)?,
                },
                "reshape" => Op::Reshape(self.dims("shape")?),
                "transpose" => Op::Transpose(self.integers("axes")?),
                "broadcast" => Op::Broadcast(self.dims("shape")?),
                "slice" => Op::Slice(self.spans(rank)?),
                "pad" => Op::Pad(self.widths(rank)?),
                "concat" => Op::Concat { axis: self.axis()? },
                "gather" => Op::Gather { axis: self.axis()? },
                "suppress" => Op::Suppress,
                "non_max_suppression" => Op::NonMaxSuppression {
                    centered: self.flag("centered")?,
                    count: self.get("count", None, |cursor| cursor.dim(declared))?,
                },
                "roi_align" => Op::RoiAlign(RoiAlign {
                    bins: self
                        .per_axis("bins", 2, None, Cursor::integer)
                        .map(|it| [it[0], it[1]])?,
                    samples: self.get("samples", Some(0), Cursor::integer)?,
                    max: self.flag("max")?,
                }),
                "fft" => {
                    Op::Fft { inverse: self.flag("inverse")?, one_sided: self.flag("one_sided")? }
                }
                "bind" => Op::Bind(self.get("dim", None, |cursor| cursor.symbol(declared))?),
                "loop" => {
                    let carried = self.get("carried", Some(0), Cursor::integer)?;
                    let flow = Flow::Loop { carried, is_while: self.flag("while")? };
                    self.control(flow, bodies)?
                }
                "if" => self.control(Flow::If, bodies)?,
                "result" => self.get("position", None, |cursor| {
                    let (start, position) = (*cursor, cursor.integer::<usize>()?);
                    match operands.first().map(|source| &source.op) {
                        Some(Op::Control(control)) if position < control.results.len() => {
                            Ok(Op::Result(position, control.results[position].clone()))
                        }
                        _ => Err(start.error("the operand has no such result")),
                    }
                })?,
                "layer_norm" | "rms_norm" => Op::Norm(Norm {
                    centered: name == "layer_norm",
                    epsilon: self.get("epsilon", None, Cursor::real)?,
                    part: self.get("part", Some(NormPart::Rows), |cursor| {
                        cursor.keyword("`rows`, `mean` or `inverse_deviation`")
                    })?,
                }),
                "attention" => Op::Attention(Attention {
                    scale: self.get("scale", None, Cursor::real)?,
                    mask_replaces: self.flag("mask_replaces")?,
                    zero_nan: self.flag("zero_nan")?,
                    causal: self.causal()?,
                }),
                "append" => Op::Append,
                "row_scale" => Op::RowScale(self.row_quantization()?),
                "quantize_rows" => Op::QuantizeRows(self.row_quantization()?, self.dtype()?),
                _ => Op::Row(name.parse().map_err(|_| self.op_name.expected("the name of an op"))?),
            },
        })
    }

    fn causal(&mut self) -> Result<Option<Causal>> {
        let declared = self.declared;
        let Some(offset) = self.get("causal", Some(None), |at| at.dim(declared).map(Some))? else {
            return Ok(None);
        };
        let window = self.get("window", Some(None), |at| at.integer().map(Some))?;
        let fill = self.get("fill", Some(f32::NEG_INFINITY.into()), Cursor::real)?;
        Ok(Some(Causal { offset, window, fill }))
    }

    fn control(&mut self, flow: Flow, written: &mut Bodies) -> Result<Op> {
        let declared = self.declared;
        let mut body = |cursor: &mut Cursor<'a>| {
            let (start, name) = (*cursor, cursor.name()?);
            let missing = || start.error(format_args!("no unused body is named {}", Name(&name)));
            written.remove(&*name).ok_or_else(missing)
        };
        let bodies = body_names(flow).iter().map(|name| self.get(name, None, &mut body));
        let bodies = bodies.collect::<Result<Vec<_>>>()?;
        let size = |cursor: &mut Cursor<'a>| {
            let symbol = Symbol::from(cursor.name()?);
            cursor.expect("=")?;
            Ok((symbol, cursor.dim(declared)?))
        };
        let sizes = self.get("sizes", Some(Vec::new()), |cursor| cursor.list(size))?;
        let results = self.get("results", None, |cursor| cursor.list(|at| at.ty(declared)))?;
        let binds = |cursor: &mut Cursor<'a>| cursor.list(|at| at.symbol(declared));
        let binds = self.get("binds", Some(Vec::new()), binds)?;
        let sizes = sizes.into_iter().collect();
        Ok(Op::Control(Box::new(Control { flow, bodies, sizes, results, binds })))
    }

    fn get<T>(
        &mut self,
        name: &str,
        default: Option<T>,
        read: impl FnOnce(&mut Cursor<'a>) -> Result<T>,
    ) -> Result<T> {
        let Some([_, mut cursor]) = self.unread.remove(name) else {
            let op = self.op_name.peek_word();
            return default.ok_or_else(|| self.op_name.error(format_args!("{op} needs `{name}`")));
        };
        let value = read(&mut cursor)?;
        if cursor.ends_item() { Ok(value) } else { Err(cursor.expected("`,` or `)`")) }
    }

    /// A list of exactly `count` items.
    fn per_axis<T: Clone>(
        &mut self,
        name: &str,
        count: usize,
        default: Option<T>,
        item: impl FnMut(&mut Cursor<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.get(name, default.map(|item| vec![item; count]), |cursor| {
            let (start, items) = (*cursor, cursor.list(item)?);
            match items.len() {
                given if given == count => Ok(items),
                given => Err(start.error(format_args!("expected {count} item(s), found {given}"))),
            }
        })
    }

    fn axis(&mut self) -> Result<usize> {
        self.get("axis", None, Cursor::integer)
    }

    fn dtype(&mut self) -> Result<DType> {
        self.get("to", None, |cursor| cursor.keyword("an element type"))
    }

    fn flag(&mut self, name: &str) -> Result<bool> {
        self.get(name, Some(false), |cursor| cursor.keyword("`true` or `false`"))
    }

    fn integers(&mut self, name: &str) -> Result<Vec<usize>> {
        self.get(name, None, |cursor| cursor.list(Cursor::integer))
    }

    fn dims(&mut self, name: &str) -> Result<Vec<Dim>> {
        let declared = self.declared;
        self.get(name, None, |cursor| cursor.list(|cursor| cursor.dim(declared)))
    }

    fn widths(&mut self, count: usize) -> Result<Vec<(Dim, Dim)>> {
        let declared = self.declared;
        let mut side = |name| self.per_axis(name, count, Some(Dim::ZERO), |at| at.dim(declared));
        Ok(side("before")?.into_iter().zip(side("after")?).collect())
    }

    fn spans(&mut self, rank: usize) -> Result<Vec<Span>> {
        let declared = self.declared;
        let starts = self.per_axis("starts", rank, Some(Dim::ZERO), |at| at.dim(declared))?;
        let counts = self.per_axis("counts", rank, None, |at| at.dim(declared))?;
        let steps = self.per_axis("steps", rank, Some(1), Cursor::integer)?;
        let spans = itertools::izip!(starts, counts, steps);
        Ok(spans.map(|(start, count, step)| Span { start, count, step }).collect())
    }

    fn window(&mut self, rank: usize) -> Result<Window> {
        let spatial = rank.saturating_sub(2);
        Ok(Window {
            strides: self.per_axis("strides", spatial, Some(1), Cursor::integer)?,
            dilations: self.per_axis("dilations", spatial, Some(1), Cursor::integer)?,
            padding: self.widths(spatial)?,
        })
    }

    fn row_quantization(&mut self) -> Result<RowQuantization> {
        Ok(RowQuantization {
            levels: self.get("levels", None, Cursor::real)?,
            least_peak: self.get("least_peak", Some(0.0.into()), Cursor::real)?,
            low: self.get("low", None, Cursor::integer)?,
            high: self.get("high", None, Cursor::integer)?,
            shift: self.get("shift", Some(0), Cursor::integer)?,
            nan: self.get("nan", Some(0), Cursor::integer)?,
        })
    }
}

/// The attributes that name the bodies.
pub(super) fn body_names(flow: Flow) -> &'static [&'static str] {
    if flow == Flow::If { &["then", "else"] } else { &["body"] }
}

/// Each attribute of `op` but its bodies, as `name=value`.
pub(super) fn print_attributes(op: &Op) -> Vec<String> {
    let mut printed = Printed(Vec::new());
    printed.op(op);
    printed.0
}

struct Printed(Vec<String>);

impl Printed {
    fn op(&mut self, op: &Op) {
        match op {
            Op::Iota(length) => self.put("length", length),
            Op::Extents(dims) => self.put("dims", List(dims)),
            Op::Map(function, dtype) if function.is_conversion() => self.put("to", dtype),
            Op::Reduce { axes, .. } | Op::Transpose(axes) => self.put("axes", List(axes)),
            Op::Scan { axis, .. } | Op::Concat { axis } | Op::Gather { axis } => {
                self.put("axis", axis);
            }
            &Op::Sort { axis, descending, ref count } => {
                self.put("axis", axis);
                self.unless("descending", descending, false);
                count.iter().for_each(|count| self.put("count", count));
            }
            &Op::Fft { inverse, one_sided } => {
                self.unless("inverse", inverse, false);
                self.unless("one_sided", one_sided, false);
            }
            Op::NonMaxSuppression { centered, count } => {
                self.unless("centered", *centered, false);
                self.put("count", count);
            }
            &Op::RoiAlign(RoiAlign { bins, samples, max }) => {
                self.put("bins", List(&bins));
                self.unless("samples", samples, 0);
                self.unless("max", max, false);
            }
            Op::Conv { window, groups } => {
                self.window(window);
                self.unless("groups", *groups, 1);
            }
            Op::Pool { kernel, window, .. } => {
                self.put("kernel", List(kernel));
                self.window(window);
            }
            Op::Reshape(shape) | Op::Broadcast(shape) => self.put("shape", List(shape)),
            Op::Slice(spans) => {
                self.unless_all("starts", spans.iter().map(|span| &span.start), &Dim::ZERO);
                self.put("counts", List(&Vec::from_iter(spans.iter().map(|span| &span.count))));
                self.unless_all("steps", spans.iter().map(|span| span.step), 1);
            }
            Op::Pad(widths) => self.widths(widths),
            &Op::Norm(Norm { epsilon, part, .. }) => {
                self.real("epsilon", epsilon);
                self.unless("part", part, NormPart::Rows);
            }
            &Op::Attention(Attention { scale, mask_replaces, zero_nan, ref causal }) => {
                self.real("scale", scale);
                self.unless("mask_replaces", mask_replaces, false);
                self.unless("zero_nan", zero_nan, false);
                if let Some(Causal { offset, window, fill }) = causal {
                    self.put("causal", offset);
                    window.iter().for_each(|window| self.put("window", window));
                    fill.is_finite().then(|| self.real("fill", *fill));
                }
            }
            &Op::QuantizedMatMul(QuantizedMatMul { bits, group, int8_activations }) => {
                self.put("bits", bits);
                self.put("group", group);
                self.unless("int8_activations", int8_activations, false);
            }
            Op::RowScale(quantization) => self.row_quantization(quantization),
            Op::QuantizeRows(quantization, dtype) => {
                self.row_quantization(quantization);
                self.put("to", dtype);
            }
            Op::Bind(symbol) => self.put("dim", Name(symbol)),
            Op::Control(control) => self.control(control),
            Op::Result(position, _) => self.put("position", position),
            Op::Input(..) | Op::Constant(_) | Op::Map(..) | Op::MatMul => {}
            Op::Scatter { .. } | Op::Suppress | Op::Row(_) | Op::RangeEnd(_) | Op::Append => {}
        }
    }

    fn control(&mut self, Control { flow, sizes, results, binds, .. }: &Control) {
        if let &Flow::Loop { carried, is_while } = flow {
            self.unless("carried", carried, 0);
            self.unless("while", is_while, false);
        }
        let sizes = sizes.iter().map(|(symbol, dim)| format!("{} = {dim}", Name(symbol)));
        self.unless_all("sizes", sizes, String::new());
        self.put("results", List(results));
        self.unless_all("binds", binds.iter().map(|own| Name(own).to_string()), String::new());
    }

    fn put(&mut self, name: &str, value: impl Display) {
        self.0.push(format!("{name}={value}"));
    }

    fn real(&mut self, name: &str, value: Real) {
        self.put(name, Literal::from_f32(value.0));
    }

    fn unless<T: Display + PartialEq>(&mut self, name: &str, value: T, default: T) {
        if value != default {
            self.put(name, value);
        }
    }

    fn unless_all<T: Display + PartialEq>(
        &mut self,
        name: &str,
        items: impl IntoIterator<Item = T>,
        default: T,
    ) {
        let items = Vec::from_iter(items);
        if items.iter().any(|item| *item != default) {
            self.put(name, List(&items));
        }
    }

    fn widths(&mut self, widths: &[(Dim, Dim)]) {
        self.unless_all("before", widths.iter().map(|(before, _)| before), &Dim::ZERO);
        self.unless_all("after", widths.iter().map(|(_, after)| after), &Dim::ZERO);
    }

    fn window(&mut self, window: &Window) {
        self.unless_all("strides", &window.strides, &1);
        self.unless_all("dilations", &window.dilations, &1);
        self.widths(&window.padding);
    }

    fn row_quantization(&mut self, quantization: &RowQuantization) {
        let RowQuantization { levels, least_peak, low, high, shift, nan } = *quantization;
        self.real("levels", levels);
        if least_peak != 0.0 {
            self.real("least_peak", least_peak);
        }
        self.put("low", low);
        self.put("high", high);
        self.unless("shift", shift, 0);
        self.unless("nan", nan, 0);
    }
}
