//! Reading and printing constants.

use std::sync::Arc;

use itertools::Itertools;

use super::cursor::Cursor;
use super::elements::Literal;
use crate::{
    Constant, DType, DataFile, DataFolder, Limits, Origin, Result, Tensor, byte_count, ensure,
    error,
};

/// Reads the constants of one file.
pub(super) struct ConstantReader<'a> {
    folder: Option<&'a mut DataFolder>,
    limits: Limits,
    splat_bytes: usize,
    loaded_bytes: u64,
}

impl<'a> ConstantReader<'a> {
    pub fn new(folder: Option<&'a mut DataFolder>, limits: Limits) -> Self {
        Self { folder, limits, splat_bytes: 0, loaded_bytes: 0 }
    }

    /// A type, and where its elements come from.
    pub fn read(&mut self, cursor: &mut Cursor) -> Result<Constant> {
        self.read_at_depth(cursor, 0)
    }

    fn read_at_depth(&mut self, cursor: &mut Cursor, depth: usize) -> Result<Constant> {
        const DEEPEST: usize = 8;
        let start = *cursor;
        let located = |error| start.locate(error);
        let dtype = cursor.keyword("an element type")?;
        let shape = cursor.list(Cursor::integer)?;
        let bytes = self.checked_bytes(dtype, &shape).map_err(located)?;
        if cursor.peek() == Some('[') {
            return Ok(read_list(cursor, dtype, &shape)?.into());
        }
        let kind = cursor.peek_word();
        if !matches!(kind, "splat" | "random" | "file" | "nibbles") {
            return Err(cursor.expected("a list, `splat`, `random`, `file` or `nibbles`"));
        }
        cursor.word();
        cursor.expect("(")?;
        let origin = match kind {
            "splat" => {
                let literal = cursor.literal(dtype)?;
                self.spend_on_splat(bytes).map_err(located)?;
                Origin::Memory(literal.splat(&shape).map_err(located)?)
            }
            "random" => {
                let seed = cursor.integer()?;
                let mut bound = || cursor.expect(",").and_then(|()| cursor.double());
                Origin::Random { seed, low: bound()?, high: bound()? }
            }
            "file" => {
                let at_name = *cursor;
                let file = self.open(&cursor.name()?).map_err(|error| at_name.locate(error))?;
                cursor.expect(",")?;
                Origin::File { file, offset: cursor.integer()? }
            }
            _ if depth < DEEPEST => Origin::Nibbles(self.read_at_depth(cursor, depth + 1)?),
            _ => return Err(located(error!(Limit, "nibbles are nested too deeply"))),
        };
        cursor.expect(")")?;
        Constant::new(dtype, &shape, origin).and_then(|it| self.load_if_small(it)).map_err(located)
    }

    /// Passes look into a small constant only if it is in memory, where other front ends put it.
    fn load_if_small(&mut self, constant: Constant) -> Result<Constant> {
        if constant.bytes() > Constant::SMALL || !matches!(constant.origin(), Origin::File { .. }) {
            return Ok(constant);
        }
        let most = self.limits.memory;
        self.loaded_bytes += constant.bytes() as u64;
        ensure!(self.loaded_bytes <= most, Limit, "the weights take more than {most} bytes");
        Ok(constant.load()?.into())
    }

    fn checked_bytes(&self, dtype: DType, shape: &[usize]) -> Result<usize> {
        let Limits { rank, memory, .. } = self.limits;
        ensure!(shape.len() <= rank, Limit, "the constant has more than {rank} axes");
        let bytes = byte_count(dtype, shape)?;
        ensure!(bytes as u64 <= memory, Limit, "the constant takes more than {memory} bytes");
        Ok(bytes)
    }

    /// Splats are the one way for a short text to fill much memory.
    fn spend_on_splat(&mut self, bytes: usize) -> Result<()> {
        let most = self.limits.folding;
        self.splat_bytes = self.splat_bytes.saturating_add(bytes);
        let advice = "broadcast a scalar instead";
        ensure!(self.splat_bytes <= most, Limit, "splats take more than {most} bytes; {advice}");
        Ok(())
    }

    fn open(&mut self, name: &str) -> Result<Arc<DataFile>> {
        let folder = (self.folder.as_mut())
            .ok_or_else(|| error!(Io, "there is no folder in which to look for {name:?}"))?;
        folder.open(name)
    }
}

fn read_list(cursor: &mut Cursor, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let (start, mut bytes) = (*cursor, Vec::new());
    cursor.each(["[", "]"], |cursor| cursor.literal(dtype).map(|x| bytes.extend(x.bytes())))?;
    let (needed, given) = (shape.iter().product::<usize>(), bytes.len() / dtype.size());
    if needed != given {
        return Err(start.error(format_args!("expected {needed} element(s), found {given}")));
    }
    Tensor::from_bytes(dtype, shape, &bytes).map_err(|error| start.locate(error))
}

/// Gives the name of a file and an offset at which a reader will find a constant's elements, or
/// `None` to have them printed as they are.
pub type WeightPlacer<'a> = &'a mut dyn FnMut(&Constant) -> Result<Option<(String, u64)>>;

/// A list of more elements than this takes several lines, and counts as a weight.
const PER_LINE: usize = 8;

/// Prints the constants of one file.
pub(super) struct ConstantPrinter<'a> {
    /// What a reader will still accept as splats.
    pub splat_bytes: usize,
    pub place: WeightPlacer<'a>,
}

impl ConstantPrinter<'_> {
    pub fn print(&mut self, constant: &Constant) -> Result<String> {
        let in_file = |(name, offset): (String, u64)| format!("file({name:?}, {offset})");
        let elements = match constant.origin() {
            Origin::Memory(tensor) if let Some(splat) = self.splat(tensor) => splat,
            Origin::Memory(tensor) if tensor.elements() <= PER_LINE => {
                format!("[{}]", line(tensor.dtype(), tensor.bytes()))
            }
            Origin::Memory(tensor) => {
                (self.place)(constant)?.map_or_else(|| lines(tensor), in_file)
            }
            Origin::File { file, offset } => {
                in_file((self.place)(constant)?.unwrap_or_else(|| (file.name().into(), *offset)))
            }
            Origin::Random { seed, low, high } => {
                let [low, high] =
                    [low, high].map(|x| Literal::from_bytes(DType::F64, &x.to_le_bytes()));
                format!("random({seed}, {low}, {high})")
            }
            Origin::Nibbles(pairs) => format!("nibbles({})", self.print(pairs)?),
        };
        Ok(format!("{} {elements}", constant.ty()))
    }

    fn splat(&mut self, tensor: &Tensor) -> Option<String> {
        let (dtype, bytes) = (tensor.dtype(), tensor.bytes());
        let element = bytes.chunks(dtype.size()).all_equal_value().ok();
        let element = element.filter(|_| tensor.elements() > 1)?;
        self.splat_bytes = self.splat_bytes.checked_sub(bytes.len())?;
        Some(format!("splat({})", line(dtype, element)))
    }
}

fn line(dtype: DType, bytes: &[u8]) -> String {
    bytes.chunks(dtype.size()).map(|x| Literal::from_bytes(dtype, x)).join(", ")
}

fn lines(tensor: &Tensor) -> String {
    let rows = tensor.bytes().chunks(PER_LINE * tensor.dtype().size());
    format!("[\n    {},\n]", rows.map(|row| line(tensor.dtype(), row)).join(",\n    "))
}
