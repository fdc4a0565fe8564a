//! A KV cache's pages, which its clones share until they write to them.

use std::ptr::with_exposed_provenance_mut;

use graphc_ir::{DType, Function, Op, Result, Sizes, Tensor, Type, interpret};
use graphc_plan::{PageFormat, Side};

/// The pages of a tensor `[B, G, T, D]`. It is for their owner to know `T`.
#[derive(Clone, Debug)]
pub struct Pages {
    layout: PageLayout,
    pages: Vec<Tensor>,
    /// The address of each page, and then a 0.
    table: Vec<usize>,
}

/// Where each element lies in a cache's pages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PageLayout {
    pub format: PageFormat,
    /// `B · G`.
    pub heads: usize,
    pub width: usize,
}

impl Pages {
    /// The pages that hold `dense`.
    pub fn new(format: PageFormat, dense: &Tensor) -> Result<Self> {
        let &[batch, groups, length, width] = dense.shape() else { unreachable!("it is a cache") };
        let layout = PageLayout { format, heads: batch * groups, width };
        let rows = cast(dense, format.dtype)?;
        interpret::check_cached(rows.bytes(), format.dtype, dense.dtype())?;
        let mut own = Self { layout, pages: Vec::new(), table: vec![0] };
        let table = own.reserve(0, length)?;
        // SAFETY: the pages were just made for this length, and `rows` has it.
        unsafe { layout.write(table, [0, length], rows.bytes().as_ptr()) };
        Ok(own)
    }

    /// How they are laid out.
    pub fn format(&self) -> PageFormat {
        self.layout.format
    }

    /// The first rows, as a dense tensor of this type.
    pub fn to_tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let (layout, size) = (self.layout, self.layout.format.dtype.size());
        let held = Tensor::build(layout.format.dtype, shape, |bytes| {
            layout.for_runs([0, shape[2]], |page, Run { start, stride, dense, count }| {
                let from = self.pages[page].bytes()[start * size..].chunks(size).step_by(stride);
                let to = bytes[dense * size..][..count * size].chunks_mut(size);
                to.zip(from).for_each(|(to, from)| to.copy_from_slice(from));
            });
            Ok(())
        })?;
        cast(&held, dtype)
    }

    /// The bytes of the pages for so many rows.
    pub fn bytes_for(&self, length: usize) -> u128 {
        let PageLayout { format, heads, width } = self.layout;
        let page = heads as u128 * (format.head_elements(width) * format.dtype.size()) as u128;
        length.div_ceil(format.tokens) as u128 * page
    }

    /// Makes the rows from `length` up to `new_length` writable, and returns the table's address.
    pub fn reserve(&mut self, length: usize, new_length: usize) -> Result<usize> {
        let PageLayout { format, heads, width } = self.layout;
        self.truncate(length);
        if let Some(last) = self.pages.get_mut(length / format.tokens)
            && new_length > length
        {
            if last.bytes_mut().is_none() {
                *last = Tensor::from_bytes(format.dtype, last.shape(), last.bytes())?;
            }
            self.table[length / format.tokens] = address_of(last);
        }
        while self.pages.len() < new_length.div_ceil(format.tokens) {
            let mut page = Tensor::zeros(format.dtype, &[heads, format.head_elements(width)])?;
            self.table.insert(self.pages.len(), address_of(&mut page));
            self.pages.push(page);
        }
        Ok(self.table.as_ptr().expose_provenance())
    }

    /// Frees the pages that so many rows don't need.
    pub fn truncate(&mut self, length: usize) {
        self.pages.truncate(length.div_ceil(self.layout.format.tokens));
        self.table.truncate(self.pages.len());
        self.table.push(0);
    }
}

fn address_of(page: &mut Tensor) -> usize {
    page.bytes_mut().expect("it is not shared").as_mut_ptr().expose_provenance()
}

fn cast(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype {
        return Ok(tensor.clone());
    }
    let ty = Type { dtype, ..tensor.ty() };
    interpret::evaluate(&Op::Map(Function::Cast, dtype), &[tensor], &ty, &Sizes::new())
}

/// Elements that are adjacent in a dense tensor, and evenly spaced in a page.
struct Run {
    start: usize,
    stride: usize,
    dense: usize,
    count: usize,
}

impl PageLayout {
    /// Visits every element of `count` rows from `first` on, with the number of its page.
    fn for_runs(self, [first, count]: [usize; 2], mut visit: impl FnMut(usize, Run)) {
        let Self { format: format @ PageFormat { side, nr, lanes, tokens, .. }, heads, width } =
            self;
        for (head, index) in (0..heads).flat_map(|head| (0..count).map(move |index| (head, index)))
        {
            let (page, row) = ((first + index) / tokens, (first + index) % tokens);
            let (origin, dense) =
                (head * format.head_elements(width), (head * count + index) * width);
            if side == Side::Keys {
                let start = origin + row / nr * nr * width + row % nr;
                visit(page, Run { start, stride: nr, dense, count: width });
                continue;
            }
            for column in (0..width).step_by(nr) {
                let count = nr.min(width - column);
                let start = origin + column * tokens + row * count.next_multiple_of(lanes);
                visit(page, Run { start, stride: 1, dense: dense + column, count });
            }
        }
    }

    /// Writes `count` rows of each head, from `first` on.
    ///
    /// # Safety
    ///
    /// `table` is what [`Pages::reserve`] returned for those rows, and `rows` is that many, dense
    /// and aligned.
    pub unsafe fn write(self, table: usize, span: [usize; 2], rows: *const u8) {
        // SAFETY: the caller vouches for all of it, and the elements have this size.
        unsafe {
            match self.format.dtype.size() {
                2 => self.write_as::<u16>(table, span, rows.cast()),
                _ => self.write_as::<u32>(table, span, rows.cast()),
            }
        }
    }

    unsafe fn write_as<T: Copy>(self, table: usize, span: [usize; 2], rows: *const T) {
        // SAFETY: as for `write`. A run lies within its page.
        self.for_runs(span, |page, Run { start, stride, dense, count }| unsafe {
            let page = with_exposed_provenance_mut::<usize>(table).add(page).read();
            let (from, to) = (rows.add(dense), with_exposed_provenance_mut::<T>(page).add(start));
            match stride {
                1 => to.copy_from_nonoverlapping(from, count),
                _ => (0..count).for_each(|at| to.add(at * stride).write(from.add(at).read())),
            }
        });
    }
}
