//! What a run has overwritten in a tensor of the state, so that it can be taken back.

/// Rows of equal length, as they were.
#[derive(Clone, Debug, Default)]
pub struct Journal {
    offsets: Vec<usize>,
    rows: Vec<u8>,
}

impl Journal {
    /// Notes the rows of `bytes`, of which there are `count`, that valid `indices` name.
    pub(crate) fn record(&mut self, bytes: &[u8], count: usize, indices: &[i64]) {
        let length = bytes.len() / count;
        for &index in indices {
            let index = if index < 0 { index + count as i64 } else { index };
            if let Some(index) = usize::try_from(index).ok().filter(|&index| index < count) {
                self.offsets.push(index * length);
                self.rows.extend_from_slice(&bytes[index * length..][..length]);
            }
        }
    }

    /// Whether nothing has been overwritten.
    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty()
    }

    /// Puts the rows back.
    pub fn restore(&self, bytes: &mut [u8]) {
        let length = self.rows.len().checked_div(self.offsets.len()).unwrap_or(1);
        for (&offset, row) in self.offsets.iter().zip(self.rows.chunks(length)) {
            bytes[offset..][..length].copy_from_slice(row);
        }
    }

    /// Forgets them.
    pub fn clear(&mut self) {
        self.offsets.clear();
        self.rows.clear();
    }
}
