//! Reading a graph, line by line.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::VERSION;
use super::attributes::{Attributes, Bodies};
use super::constants::ConstantReader;
use super::cursor::Cursor;
use super::elements::Literal;
use crate::{
    Builder, DType, DataFolder, Extents, Graph, Leeway, Limits, Name, Op, Result, Sizes, Value,
    error,
};

/// Reads a graph. The files that its constants name are looked for in `folder`.
///
/// An error starts with its line and column.
pub fn parse(text: &str, folder: Option<&mut DataFolder>, limits: Limits) -> Result<Graph> {
    let mut cursor = Cursor::new(text);
    read_version(&mut cursor)?;
    read_graph(&mut cursor, &mut ConstantReader::new(folder, limits), limits, 0)
}

/// Reads to the end of the text, or of the body that lies this deep.
fn read_graph(
    cursor: &mut Cursor,
    constants: &mut ConstantReader,
    limits: Limits,
    depth: usize,
) -> Result<Graph> {
    let mut parser = Parser {
        builder: Builder::new(Extents::default(), limits),
        constants,
        depth,
        bodies: Bodies::new(),
        values: HashMap::new(),
        literals: HashMap::new(),
        outputs: Vec::new(),
        output_names: HashSet::new(),
    };
    while cursor.next_line() && (depth == 0 || cursor.peek() != Some('}')) {
        parser.line(cursor)?;
        cursor.end_line()?;
    }
    parser.builder.finish(parser.outputs).map_err(|error| cursor.locate(error))
}

fn read_version(cursor: &mut Cursor) -> Result<()> {
    cursor.next_line();
    if !cursor.eat_word("gir") {
        return Err(cursor.expected(format_args!("`gir {VERSION}`")));
    }
    let start = *cursor;
    match cursor.integer::<u64>()? {
        0 => Err(start.error("there is no version 0")),
        1..=VERSION => cursor.end_line(),
        newer => Err(start.locate(error!(
            Unsupported,
            "the file has version {newer}, and this graphc reads up to {VERSION}; upgrade graphc"
        ))),
    }
}

/// What follows a `%`. The input `%"0"` is not the node `%0`.
#[derive(PartialEq, Eq, Hash)]
enum ValueName<'a> {
    Numbered(&'a str),
    Named(Cow<'a, str>),
}

impl<'a> ValueName<'a> {
    fn read(cursor: &mut Cursor<'a>) -> Result<Self> {
        cursor.expect("%")?;
        if cursor.is_at_digit() {
            Ok(Self::Numbered(cursor.word()))
        } else {
            cursor.name().map(Self::Named)
        }
    }
}

impl std::fmt::Display for ValueName<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Numbered(number) => write!(f, "%{number}"),
            Self::Named(name) => write!(f, "%{}", Name(name)),
        }
    }
}

struct Parser<'a, 'reader, 'folder> {
    builder: Builder,
    constants: &'reader mut ConstantReader<'folder>,
    depth: usize,
    bodies: Bodies,
    values: HashMap<ValueName<'a>, Value>,
    literals: HashMap<Literal, Value>,
    outputs: Vec<(String, Value)>,
    output_names: HashSet<Cow<'a, str>>,
}

impl<'a> Parser<'a, '_, '_> {
    fn line(&mut self, cursor: &mut Cursor<'a>) -> Result<()> {
        let start = *cursor;
        match cursor.word() {
            "dim" => self.dim(cursor),
            "guard" => self.guard(cursor),
            "input" => self.input(cursor),
            "output" => self.output(cursor),
            "body" => self.body(cursor),
            "" if cursor.peek() == Some('%') => self.node(cursor),
            _ => Err(start.expected("`dim`, `guard`, `input`, `output`, `body` or a `%` value")),
        }
    }

    fn declared(&self) -> &Sizes {
        self.builder.graph().extents().symbols()
    }

    fn dim(&mut self, cursor: &mut Cursor<'a>) -> Result<()> {
        let (start, name) = (*cursor, cursor.name()?);
        if self.declared().contains_key(&*name) {
            return Err(start.error(format_args!("{} is declared twice", Name(&name))));
        }
        cursor.expect("=")?;
        let (at_size, hint) = (*cursor, cursor.integer()?);
        if hint < 0 {
            return Err(at_size.error("an extent is never negative"));
        }
        self.builder.extents().declare(name.into(), hint);
        Ok(())
    }

    fn guard(&mut self, cursor: &mut Cursor<'a>) -> Result<()> {
        let (start, guard) = (*cursor, cursor.guard(self.declared())?);
        let holds = self.builder.extents().assume(guard);
        if holds { Ok(()) } else { Err(start.error("this guard fails at the size hints")) }
    }

    fn input(&mut self, cursor: &mut Cursor<'a>) -> Result<()> {
        let (start, name) = (*cursor, cursor.name()?);
        cursor.expect(":")?;
        let (at_type, ty) = (*cursor, cursor.ty(self.declared())?);
        let value = self.builder.input(&name, ty).map_err(|error| at_type.locate(error))?;
        self.define(start, ValueName::Named(name), value)
    }

    fn output(&mut self, cursor: &mut Cursor<'a>) -> Result<()> {
        let (start, name) = (*cursor, cursor.name()?);
        if !self.output_names.insert(name.clone()) {
            return Err(start.error(format_args!("two outputs are named {}", Name(&name))));
        }
        cursor.expect("=")?;
        let value = self.operand(cursor)?;
        self.outputs.push((name.into_owned(), value));
        Ok(())
    }

    fn body(&mut self, cursor: &mut Cursor<'a>) -> Result<()> {
        let (start, name) = (*cursor, cursor.name()?);
        let limits = *self.builder.graph().limits();
        if self.depth >= limits.nesting {
            let error = error!(Limit, "bodies are nested more than {} deep", limits.nesting);
            return Err(start.locate(error));
        }
        cursor.expect("{")?;
        let graph = read_graph(cursor, self.constants, limits, self.depth + 1)?;
        cursor.expect("}")?;
        match self.bodies.insert(name.to_string(), graph.into()) {
            None => Ok(()),
            Some(_) => Err(start.error(format_args!("two bodies are named {}", Name(&name)))),
        }
    }

    fn node(&mut self, cursor: &mut Cursor<'a>) -> Result<()> {
        let (start, name) = (*cursor, ValueName::read(cursor)?);
        cursor.expect("=")?;
        let at_op = *cursor;
        let (op, operands) = if cursor.eat_word("constant") {
            (Op::Constant(self.constants.read(cursor)?), Vec::new())
        } else {
            self.call(cursor)?
        };
        let stated =
            if cursor.eat(":") { Some((*cursor, cursor.ty(self.declared())?)) } else { None };
        let label = if cursor.eat("@") { Some(cursor.name()?.into()) } else { None };

        self.builder.set_label(label);
        self.builder.extents().leeway = Leeway::Equalities;
        let value = self.builder.add_unified(op, &operands).map_err(|error| at_op.locate(error))?;
        self.builder.extents().leeway = Leeway::None;
        self.builder.set_label(None);
        let actual = &self.builder.graph()[value].ty;
        match stated {
            Some((at, stated)) if stated != *actual => {
                Err(at.error(format_args!("the result is {actual}, not {stated}")))
            }
            _ => self.define(start, name, value),
        }
    }

    /// `op(operand, .., attribute=value, ..)`.
    fn call(&mut self, cursor: &mut Cursor<'a>) -> Result<(Op, Vec<Value>)> {
        let op_name = *cursor;
        if cursor.word().is_empty() {
            return Err(cursor.expected("the name of an op"));
        }
        let (mut operands, mut attributes) = (Vec::new(), Vec::new());
        cursor.each(["(", ")"], |cursor| {
            let mut value = *cursor;
            if value.word().is_empty() || !value.eat("=") {
                operands.push(self.operand(cursor)?);
                return Ok(());
            }
            attributes.push([*cursor, value]);
            cursor.skip_item()
        })?;
        let graph = self.builder.graph();
        let nodes: Vec<_> = operands.iter().map(|&x| &graph[x]).collect();
        let attributes = Attributes::new(op_name, attributes, graph.extents().symbols())?;
        let op = attributes.into_op(&nodes, &mut self.bodies)?;
        Ok((op, operands))
    }

    /// A value, or a scalar: an f32 unless its type comes first.
    fn operand(&mut self, cursor: &mut Cursor<'a>) -> Result<Value> {
        let start = *cursor;
        if cursor.peek() == Some('%') {
            let name = ValueName::read(cursor)?;
            let undefined = || start.error(format_args!("{name} is not defined above"));
            return self.values.get(&name).copied().ok_or_else(undefined);
        }
        let dtype = match (cursor.peek(), cursor.peek_word()) {
            (Some('-' | '.' | '0'..='9'), _) | (_, "nan" | "inf") => DType::F32,
            _ => cursor.keyword("a `%` value or a number")?,
        };
        let literal = cursor.literal(dtype)?;
        if !self.literals.contains_key(&literal) {
            let value = self.builder.constant(literal.splat(&[])?);
            self.literals.insert(literal, value.map_err(|error| start.locate(error))?);
        }
        Ok(self.literals[&literal])
    }

    fn define(&mut self, at: Cursor, name: ValueName<'a>, value: Value) -> Result<()> {
        if self.values.contains_key(&name) {
            return Err(at.error(format_args!("{name} is defined twice")));
        }
        self.values.insert(name, value);
        Ok(())
    }
}
