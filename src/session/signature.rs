//! Matching a call's tensors with a model's ports.

use std::collections::HashMap;

use graphc_ir::{DType, Dim, List, Port, Result, Shape, Sizes, Symbol, bail, ensure};
use itertools::Itertools;

use crate::Options;
use crate::model::Loaded;

/// The value of a symbol that the current call has not bound.
pub(super) const UNBOUND: i64 = -1;

/// The names of a model's inputs, or of its outputs.
pub(super) struct Names {
    kind: &'static str,
    pub list: Vec<String>,
    positions: HashMap<String, usize>,
}

impl Names {
    fn new(kind: &'static str, ports: &[Port]) -> Self {
        let list = ports.iter().map(|port| port.name.clone()).collect_vec();
        Self { kind, positions: list.iter().cloned().zip(0..).collect(), list }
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

    /// For each port, finds its place among the `given` names. Exactly the ports that are not
    /// carried must be there.
    pub fn locate<'a>(
        &self,
        given: impl Iterator<Item = &'a str>,
        is_carried: impl Fn(usize) -> bool,
        places: &mut Vec<Option<usize>>,
    ) -> Result<()> {
        let kind = self.kind;
        places.clear();
        places.resize(self.list.len(), None);
        for (place, name) in given.enumerate() {
            let is_in_order = self.list.get(place).is_some_and(|own| own == name);
            let position = if is_in_order { place } else { self.position(name)? };
            ensure!(!is_carried(position), Input, "{kind} {name:?} is carried by the state");
            ensure!(
                places[position].replace(place).is_none(),
                Input,
                "{kind} {name:?} is given twice"
            );
        }
        match (0..places.len())
            .find(|&position| places[position].is_none() && !is_carried(position))
        {
            Some(position) => bail!(Input, "{kind} {:?} is missing", self.list[position]),
            None => Ok(()),
        }
    }
}

struct Input {
    dtype: Option<DType>,
    /// For an input of any rank, a symbol for each axis that it may have.
    dims: Shape,
    /// For such an input, the symbol of its rank.
    rank: Option<Symbol>,
}

/// What a model accepts.
pub(super) struct Signature {
    pub input_names: Names,
    pub output_names: Names,
    inputs: Vec<Input>,
    /// Each carried input's position, with that of its output.
    pub carried: Vec<(usize, usize)>,
    /// Every symbol, unbound.
    pub symbols: Sizes,
}

impl Signature {
    pub fn new(model: &Loaded, options: &Options) -> Result<Self> {
        let input = |Port { name, dtype, shape }: &Port| match shape {
            Some(dims) => Input { dtype: *dtype, dims: dims.clone(), rank: None },
            None => Input {
                dtype: *dtype,
                dims: (0..model.limits.rank.min(256))
                    .map(|axis| Dim::symbol(format!("{name}.{axis}")))
                    .collect(),
                rank: Some(format!("rank of {name}").into()),
            },
        };
        let inputs = model.ir.inputs.iter().map(input).collect_vec();
        let of_input = |input: &Input| {
            input.dims.iter().flat_map(Dim::symbols).chain(input.rank.clone()).collect_vec()
        };
        let run = model.ir.is_random.then(|| graphc_ir::Model::RUN.into());
        let symbols: Sizes =
            inputs.iter().flat_map(of_input).chain(run).map(|symbol| (symbol, UNBOUND)).collect();
        for name in &options.open_dims {
            let known = || symbols.keys().join(", ");
            ensure!(
                symbols.contains_key(name.as_str()),
                Input,
                "the model has no dimension {name:?}; it has: {}",
                known()
            );
        }

        let (input_names, output_names) =
            (Names::new("input", &model.ir.inputs), Names::new("output", &model.ir.outputs));
        let mut carried = Vec::new();
        for (output, input) in &options.carried {
            let Some((output, input)) = output.strip_suffix('*').zip(input.strip_suffix('*'))
            else {
                carried.push((input_names.position(input)?, output_names.position(output)?));
                continue;
            };
            let rests =
                output_names.list.iter().positions(|name| name.starts_with(output)).collect_vec();
            ensure!(!rests.is_empty(), Input, "no output's name starts with {output:?}");
            for position in rests {
                let rest = &output_names.list[position][output.len()..];
                carried.push((input_names.position(&format!("{input}{rest}"))?, position));
            }
        }
        let is_one_to_one = carried.iter().map(|pair| pair.0).all_unique()
            && carried.iter().map(|pair| pair.1).all_unique();
        ensure!(is_one_to_one, Input, "an input or output is carried twice");
        Ok(Self { input_names, output_names, inputs, carried, symbols })
    }

    /// Whether `symbol` is the rank of an input, which can never be left open.
    pub fn is_rank(&self, symbol: &Symbol) -> bool {
        self.inputs.iter().any(|input| input.rank.as_ref() == Some(symbol))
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
        let fits = match &input.rank {
            Some(rank) => {
                sizes.insert(rank.clone(), shape.len() as i64).is_some()
                    && shape.len() <= input.dims.len()
            }
            None => shape.len() == input.dims.len(),
        };
        ensure!(
            fits,
            Input,
            "input {name:?} must have {} axes, not the shape {}",
            input.dims.len(),
            List(shape)
        );
        for (dim, &extent) in input.dims.iter().zip(shape) {
            if let Some(size) = dim.as_symbol().and_then(|symbol| sizes.get_mut(symbol))
                && *size == UNBOUND
            {
                *size = extent as i64;
            }
        }
        Ok(())
    }

    /// Checks the extents of input `position`, once all inputs are bound.
    pub fn check(&self, position: usize, shape: &[usize], sizes: &Sizes) -> Result<()> {
        let (dims, name) =
            (&self.inputs[position].dims[..shape.len()], &self.input_names.list[position]);
        let Some((dim, _)) = dims
            .iter()
            .zip(shape)
            .find(|&(dim, &extent)| dim.evaluate(sizes) != Some(extent as i64))
        else {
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
            List(dims)
        )
    }

    /// The declared shape of each input, with the ranks in `sizes`.
    pub fn shapes(&self, sizes: &Sizes) -> impl Iterator<Item = &[Dim]> {
        self.inputs.iter().map(|input| match &input.rank {
            Some(rank) => &input.dims[..sizes[rank] as usize],
            None => &input.dims[..],
        })
    }

    /// The type and shape of a carried input before its first run. Unbound extents are 0.
    pub fn initial(&self, position: usize, sizes: &Sizes) -> Result<(DType, Vec<usize>)> {
        let Input { dtype: Some(dtype), dims, rank: None } = &self.inputs[position] else {
            bail!(
                Input,
                "input {:?} declares no shape, so it must be set first",
                self.input_names.list[position]
            )
        };
        Ok((
            *dtype,
            dims.iter()
                .map(|dim| dim.evaluate(sizes).map_or(0, |size| size.max(0) as usize))
                .collect(),
        ))
    }
}
