//! Reading a large model without its weights.

use std::ops::Range;

use graphc_ir::{Constant, DataFile, Result, error};
use prost::encoding::{self, WireType};

use crate::proto;

/// The bytes that are read ahead, so that short fields cost no system call each.
const WINDOW: u64 = 8 << 10;

/// Decoding refuses deeper messages.
const DEEPEST: usize = 100;

/// The messages that can hold tensors.
#[derive(Clone, Copy)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    /// The `raw_data` of a tensor, which is no message but ends the descent.
    RawData,
}

impl Message {
    fn field(self, tag: u32) -> Option<Self> {
        Some(match (self, tag) {
            (Self::Model, 25) => Self::Function,
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Node, 5) => Self::Attribute,
            (Self::Graph | Self::Attribute, 5) => Self::Tensor,
            (Self::Tensor, 9) => Self::RawData,
            _ => return None,
        })
    }
}

/// The model in `file`, with the [place](proto::FileRange) of each large `raw_data` instead of its bytes.
pub fn skim(file: &DataFile) -> Result<Vec<u8>> {
    let mut skimmer = Skimmer { file, window: Vec::new(), window_start: 0, output: Vec::new() };
    skimmer.message(Message::Model, 0..file.size(), 0)?;
    Ok(skimmer.output)
}

struct Skimmer<'a> {
    file: &'a DataFile,
    window: Vec<u8>,
    window_start: u64,
    output: Vec<u8>,
}

impl Skimmer<'_> {
    fn message(&mut self, message: Message, range: Range<u64>, depth: usize) -> Result<()> {
        // What needs no change is copied in one piece. So is damage, which decoding will report.
        let (mut unchanged_from, mut next) = (range.start, range.start);
        while let Some((tag, payload)) = self.field(next..range.end)? {
            let start = std::mem::replace(&mut next, payload.end);
            let is_large = payload.end - payload.start > Constant::SMALL as u64;
            let Some(inner) = message.field(tag).filter(|_| is_large && depth < DEEPEST) else {
                continue;
            };
            self.copy(unchanged_from..start)?;
            unchanged_from = next;
            if let Message::RawData = inner {
                let place =
                    proto::FileRange { offset: payload.start, length: next - payload.start };
                encoding::message::encode(proto::FileRange::TAG, &place, &mut self.output);
            } else {
                self.delimited(tag, |this| this.message(inner, payload, depth + 1))?;
            }
        }
        self.copy(unchanged_from..range.end)
    }

    /// The tag and payload of the first field in `range`, if there is a whole one.
    fn field(&mut self, range: Range<u64>) -> Result<Option<(u32, Range<u64>)>> {
        const LONGEST_HEADER: u64 = 20;
        let end = range.end.min(range.start + LONGEST_HEADER);
        if end > self.window_start + self.window.len() as u64 {
            self.window_start = range.start;
            self.window.resize(WINDOW.min(self.file.size() - range.start) as usize, 0);
            self.file.read(range.start, &mut self.window)?;
        }
        let [from, to] = [range.start, end].map(|offset| (offset - self.window_start) as usize);
        let mut header = &self.window[from..to];
        let mut parse = || {
            let (tag, wire_type) = encoding::decode_key(&mut header).ok()?;
            let length = match wire_type {
                WireType::Varint => encoding::decode_varint(&mut header).map(|_| 0).ok()?,
                WireType::LengthDelimited => encoding::decode_varint(&mut header).ok()?,
                WireType::ThirtyTwoBit => 4,
                WireType::SixtyFourBit => 8,
                WireType::StartGroup | WireType::EndGroup => return None,
            };
            let start = end - header.len() as u64;
            (length <= range.end - start).then(|| (tag, start..start + length))
        };
        Ok(parse())
    }

    fn copy(&mut self, range: Range<u64>) -> Result<()> {
        let (start, length) = (self.output.len(), (range.end - range.start) as usize);
        (self.output.try_reserve(length))
            .map_err(|_| error!(Limit, "out of memory for {length} bytes of the file"))?;
        self.output.resize(start + length, 0);
        self.file.read(range.start, &mut self.output[start..])
    }

    /// Adds a field whose payload `fill` adds. Its length is a varint of fixed width, so that it
    /// can be written afterwards.
    fn delimited(&mut self, tag: u32, fill: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        const WIDTH: usize = 8;
        encoding::encode_key(tag, WireType::LengthDelimited, &mut self.output);
        self.output.extend([0x80; WIDTH - 1].into_iter().chain([0]));
        let start = self.output.len();
        fill(self)?;
        let length = (self.output.len() - start) as u64;
        for (index, byte) in self.output[start - WIDTH..start].iter_mut().enumerate() {
            *byte |= (length >> (7 * index)) as u8 & 0x7f;
        }
        Ok(())
    }
}
