//! Text files, as editors and spreadsheets save them.

use std::path::Path;

use graphc_ir::{Result, error};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Encoding {
    #[default]
    Utf8,
    Utf16 {
        is_big_endian: bool,
    },
}

impl Encoding {
    pub fn encode(self, text: &str) -> Vec<u8> {
        match self {
            Self::Utf8 => text.into(),
            Self::Utf16 { is_big_endian } => {
                let bytes = if is_big_endian { u16::to_be_bytes } else { u16::to_le_bytes };
                text.encode_utf16().flat_map(bytes).collect()
            }
        }
    }
}

/// A file's text, without any byte order mark. All that matters in these files is ASCII, so
/// other bytes of a legacy code page are merely replaced.
pub(crate) fn read(path: &Path) -> Result<(String, Encoding)> {
    let bytes = std::fs::read(path)
        .map_err(|cause| error!(Io, "can't read {}: {cause}", path.display()))?;
    let (text, encoding) = match bytes[..] {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] | [1..=0x7f, 0, ..] => {
            let is_big_endian = matches!(bytes[0], 0 | 0xfe);
            let unit = if is_big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
            let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
            (String::from_utf16_lossy(&units), Encoding::Utf16 { is_big_endian })
        }
        _ => (String::from_utf8_lossy(&bytes).into_owned(), Encoding::Utf8),
    };
    Ok((text.trim_start_matches('\u{feff}').to_owned(), encoding))
}
