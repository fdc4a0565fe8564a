//! The memory that inputs may take.

use graphc_ir::{DType, Result, byte_count, ensure};

pub struct Budget {
    limit: u64,
    spent: u64,
}

impl Budget {
    pub fn new(limit: u64) -> Self {
        Self { limit, spent: 0 }
    }

    /// Accounts for a tensor before it is allocated, and returns its bytes.
    pub fn spend(&mut self, dtype: DType, shape: &[usize]) -> Result<usize> {
        let bytes = byte_count(dtype, shape)?;
        self.spent = self.spent.saturating_add(bytes as u64);
        let Self { limit, spent } = self;
        ensure!(spent <= limit, Limit, "the inputs need {spent} bytes, and the limit is {limit}");
        Ok(bytes)
    }
}
