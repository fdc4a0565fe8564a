//! Matching a call's tensors with a model's ports.

use std::collections::HashMap;

use graphc_frontend::{Port, Presence, solve_extent};
use graphc_ir::{DType, Dim, List, Result, Shape, Sizes, Symbol, bail, ensure};
use itertools::Itertools;

use crate::model::Loaded;
use crate::{KvCache, Options};

/// The value of a symbol that the current call has not bound.
pub(super) const UNBOUND: i64 = -1;

/// The names of a model's inputs, or of its outputs.
pub(super) struct Names {
    kind: &'static str,
    pub list: Vec<String>,
    positions: HashMap<String, usize>,
    /// The positions of those that a call must give.
    required: Vec<usize>,
}

impl Names {
    fn new(kind: &'static str, ports: &[Port], is_required: fn(&Port) -> bool) -> Self {
        let list = ports.iter().map(|port| port.name.clone()).unique().collect_vec();
        let required = ports.iter().unique_by(|port| &port.name).positions(is_required).collect();
        Self { kind, positions: list.iter().cloned().zip(0..).collect(), list, required }
    }

    pub fn position(&self, name: &str) -> Result<usize> {
        const MOST_LISTED: usize = 12;
        let Some(&position) = self.positions.get(name) else {
            let more = if self.list.len() > MOST_LISTED { ", .." } else { "" };
            let known = self.list.iter().take(MOST_LISTED).join(", ");
            bail!(Input, "the model has no {} {name:?}; it has: {known}{more}", self.kind)
        };
        Ok(position)
    }

    /// For each port, finds its place among the `given` names. The required ports must be there,
    /// unless they are part of the state.
    pub fn locate<'a>(
        &self,
        given: impl Iterator<Item = &'a str>,
        is_state: impl Fn(usize) -> bool,
        places: &mut Vec<Option<usize>>,
    ) -> Result<()> {
        let kind = self.kind;
        places.clear();
        places.resize(self.list.len(), None);
        for (place, name) in given.enumerate() {
            let is_in_order = self.list.get(place).is_some_and(|own| own == name);
            let position = if is_in_order { place } else { self.position(name)? };
            ensure!(!is_state(position), Input, "{kind} {name:?} is carried by the state");
            ensure!(
                places[position].replace(place).is_none(),
                Input,
                "{kind} {name:?} is given twice"
            );
        }
        match self.required.iter().find(|&&x| places[x].is_none() && !is_state(x)) {
            Some(&position) => bail!(Input, "{kind} {:?} is missing", self.list[position]),
            None => Ok(()),
        }
    }
}

struct InputSpec {
    dtype: Option<DType>,
    /// The axes that it may have. For an input of any rank, each is a symbol.
    dims: Shape,
    /// How many of those it declares, if it does.
    declared_rank: Option<usize>,
    /// The symbol of its rank, which is bound if that is not the declared one.
    rank: Symbol,
    /// For each axis, a symbol that stands in for its name where another axis of that name has
    /// another extent. There are none if the model forbids that.
    aliases: Vec<Dim>,
    has_default: bool,
}

impl InputSpec {
    fn new(Port { name, dtype, shape, presence }: &Port, model: &Loaded) -> Self {
        let unnamed = |axis| Dim::symbol(format!("{name}.{axis}"));
        let dims: Shape = match shape {
            // Programs often feed a scalar as a vector of one element.
            Some(dims) if dims.is_empty() => vec![Dim::ONE],
            Some(dims) => dims.clone(),
            None => (0..model.limits.rank.min(256)).map(unnamed).collect(),
        };
        let aliased = if model.ir.source.binds_names() { 0 } else { dims.len() };
        Self {
            dtype: *dtype,
            dims,
            declared_rank: shape.as_ref().map(Vec::len),
            rank: format!("rank of {name}").into(),
            aliases: (0..aliased).map(|x| Dim::symbol(format!("axis {x} of {name}"))).collect(),
            has_default: *presence == Presence::Defaulted,
        }
    }
}

fn size_of(symbol: &Symbol, sizes: &Sizes) -> Option<i64> {
    sizes.get(symbol).copied().filter(|&size| size != UNBOUND)
}

/// What a model accepts.
pub(super) struct Signature {
    pub input_names: Names,
    pub output_names: Names,
    inputs: Vec<InputSpec>,
    /// The position of each input that is state, with that of the output which is its next value.
    pub state_pairs: Vec<(usize, usize)>,
    /// The positions of the ports that the options of these names give.
    pub padding_mask: Option<usize>,
    pub last_only: Vec<usize>,
    /// Every dimension's name, unbound. Ranks and aliases are added as calls need them.
    pub symbols: Sizes,
}

impl Signature {
    pub fn new(model: &Loaded, options: &Options) -> Result<Self> {
        let inputs = model.ir.inputs.iter().map(|port| InputSpec::new(port, model)).collect_vec();
        let names = inputs.iter().flat_map(|input| &input.dims).flat_map(Dim::symbols);
        let symbols: Sizes = names.map(|symbol| (symbol, UNBOUND)).collect();
        for name in &options.open_dims {
            let known = || symbols.keys().join(", ");
            ensure!(
                symbols.contains_key(name.as_str()),
                Input,
                "the model has no dimension {name:?}; it has: {}",
                known()
            );
        }

        let is_required = |port: &Port| port.presence == Presence::Required;
        let input_names = Names::new("input", &model.ir.inputs, is_required);
        let output_names = Names::new("output", &model.ir.outputs, |_| false);
        let mut state_pairs = Vec::new();
        for (output, input) in &options.carried {
            let Some((output, input)) = output.strip_suffix('*').zip(input.strip_suffix('*'))
            else {
                state_pairs.push((input_names.position(input)?, output_names.position(output)?));
                continue;
            };
            let rests =
                output_names.list.iter().positions(|name| name.starts_with(output)).collect_vec();
            ensure!(!rests.is_empty(), Input, "no output's name starts with {output:?}");
            for position in rests {
                let rest = &output_names.list[position][output.len()..];
                state_pairs.push((input_names.position(&format!("{input}{rest}"))?, position));
            }
        }
        let is_one_to_one = state_pairs.iter().map(|pair| pair.0).all_unique()
            && state_pairs.iter().map(|pair| pair.1).all_unique();
        ensure!(is_one_to_one, Input, "an input or output is carried twice");
        let has_effect = options.kv_cache == KvCache::Exact || !state_pairs.is_empty();
        ensure!(has_effect, Input, "kv_cache is for the tensors of a state, and none is carried");

        let padding_mask = options.padding_mask.as_ref().map(|name| input_names.position(name));
        let padding_mask = padding_mask.transpose()?;
        let last_only = options.last_only.iter().map(|name| output_names.position(name));
        let last_only = last_only.collect::<Result<Vec<_>>>()?;
        if let Some(&(_, output)) = state_pairs.iter().find(|pair| last_only.contains(&pair.1)) {
            bail!(
                Input,
                "output {:?} is carried, and so must stay whole",
                output_names.list[output]
            );
        }
        Ok(Self {
            input_names,
            output_names,
            inputs,
            state_pairs,
            padding_mask,
            last_only,
            symbols,
        })
    }

    /// Whether `symbol` is the length of the padding mask.
    pub fn is_mask_length(&self, symbol: &str) -> bool {
        let length = self.padding_mask.and_then(|mask| self.inputs[mask].dims.get(1)?.as_symbol());
        length.is_some_and(|length| **length == *symbol)
    }

    /// Whether `symbol` is the rank of an input, which is never symbolic.
    pub fn is_rank(&self, symbol: &Symbol) -> bool {
        self.inputs.iter().any(|input| input.rank == *symbol)
    }

    /// Checks a tensor against input `position`, and binds the symbols that are its extents.
    pub fn bind(
        &self,
        position: usize,
        dtype: DType,
        shape: &[usize],
        sizes: &mut Sizes,
    ) -> Result<()> {
        let (input, name) = (&self.inputs[position], &self.input_names.list[position]);
        if let Some(wanted) = input.dtype {
            ensure!(dtype == wanted, Input, "input {name:?} must be {wanted}, not {dtype}");
        }
        if input.declared_rank != Some(shape.len()) {
            let (most, is_flexible) =
                (input.dims.len(), matches!(input.declared_rank, None | Some(0)));
            ensure!(
                is_flexible && shape.len() <= most,
                Input,
                "input {name:?} must have {} axes, not the shape {}",
                input.declared_rank.unwrap_or(most),
                List(shape)
            );
            sizes.insert(input.rank.clone(), shape.len() as i64);
        }
        for (axis, (dim, &extent)) in input.dims.iter().zip(shape).enumerate() {
            let Some(size) = dim.as_symbol().and_then(|symbol| sizes.get_mut(symbol)) else {
                continue;
            };
            if *size == UNBOUND {
                *size = extent as i64;
            } else if *size != extent as i64
                && let Some(alias) = input.aliases.get(axis).and_then(Dim::as_symbol)
            {
                sizes.insert(alias.clone(), extent as i64);
            }
        }
        Ok(())
    }

    /// Binds a symbol that no axis is, such as `past` in `[past + new]`, from the `shape` of input
    /// `position`. It says whether there was one.
    pub fn solve(&self, position: usize, shape: &[usize], sizes: &mut Sizes) -> bool {
        let is_open = |dim: &Dim| dim.mentions(&|symbol| sizes.get(symbol) == Some(&UNBOUND));
        let known = |symbol: &Symbol| size_of(symbol, sizes).map(Dim::from);
        let solved = (self.dims(position, sizes).zip(shape).filter(|(dim, _)| is_open(dim)))
            .find_map(|(dim, &extent)| solve_extent(dim, &extent.into(), known));
        solved.map(|(symbol, size)| sizes.insert(symbol, size.constant_term())).is_some()
    }

    /// Checks the extents of input `position`, once all inputs are bound.
    pub fn check(&self, position: usize, shape: &[usize], sizes: &Sizes) -> Result<()> {
        let name = &self.input_names.list[position];
        let differs = |&(dim, &extent): &(&Dim, &usize)| dim.evaluate(sizes) != Some(extent as i64);
        let Some((dim, _)) = self.dims(position, sizes).zip(shape).find(differs) else {
            return Ok(());
        };
        let describe = |symbol: Symbol| match sizes[&symbol] {
            UNBOUND => format!(", where no input gives {symbol}"),
            size => format!(", where {symbol} is {size}"),
        };
        let context = dim.symbols().into_iter().map(describe).join("");
        bail!(
            Input,
            "input {name:?} has the shape {}, but must have {}{context}",
            List(shape),
            List(&self.inputs[position].dims[..shape.len()])
        )
    }

    /// The shape of input `position`, in the symbols that `sizes` binds for it.
    pub fn dims<'a>(&'a self, position: usize, sizes: &Sizes) -> impl Iterator<Item = &'a Dim> {
        let InputSpec { dims, declared_rank, rank, aliases, .. } = &self.inputs[position];
        let rank = size_of(rank, sizes).map(|rank| rank as usize).or(*declared_rank);
        let is_bound = |alias: &&Dim| alias.as_symbol().and_then(|x| size_of(x, sizes)).is_some();
        (0..rank.unwrap_or(0)).map(move |x| aliases.get(x).filter(is_bound).unwrap_or(&dims[x]))
    }

    /// The axes of input `position` whose extents are symbols, with those.
    pub fn symbolic_axes<'a>(
        &'a self,
        position: usize,
        sizes: &Sizes,
    ) -> impl Iterator<Item = (usize, &'a Symbol)> {
        let axes = self.dims(position, sizes).enumerate();
        axes.filter_map(|(axis, dim)| Some((axis, dim.as_symbol()?)))
    }

    /// Describes an axis of input `position` whose name has another size, if there is one.
    pub fn clash(&self, position: usize, sizes: &Sizes) -> Option<String> {
        let (declared, name) = (&self.inputs[position].dims, &self.input_names.list[position]);
        self.symbolic_axes(position, sizes).find_map(|(axis, own)| {
            let shared = declared[axis].as_symbol().filter(|&shared| shared != own)?;
            let [own, other] = [sizes[own], sizes[shared]];
            Some(format!(
                "input {name:?} has the size {own} along axis {axis}, where {shared} is {other}"
            ))
        })
    }

    /// The one axis of a state tensor that may grow, going by its declaration: one that is not the
    /// first, and whose name no input outside the state has.
    pub fn growing_axis(&self, position: usize) -> Option<usize> {
        let is_state = |other: usize| self.state_pairs.iter().any(|&(input, _)| input == other);
        let is_given = |dim: &Dim| {
            (self.inputs.iter().zip(0..))
                .any(|(other, at)| !is_state(at) && other.dims.contains(dim))
        };
        let dims = self.declared(position).ok()?.1;
        let own = dims.iter().positions(|dim| dim.as_constant().is_none() && !is_given(dim));
        own.filter(|&axis| axis > 0 || dims.len() == 1).exactly_one().ok()
    }

    /// The type and shape of a state tensor that starts as zeros.
    pub fn declared(&self, position: usize) -> Result<(DType, &[Dim])> {
        let (input, name) = (&self.inputs[position], &self.input_names.list[position]);
        ensure!(!input.has_default, Input, "input {name:?} has an initialiser, so set it first");
        let Some((dtype, rank)) = input.dtype.zip(input.declared_rank) else {
            bail!(Input, "input {name:?} declares no shape, so it must be set first")
        };
        Ok((dtype, &input.dims[..rank]))
    }
}
