//! The table of kernels, and the macro that declares its rows.

use std::sync::LazyLock;

use graphc_plan::machine::{Caches, Isa, Kernel, Target};

use crate::abi::Entry;
use crate::{aarch64, host, reference, x86};

/// Each kernel, with its entry point if it was compiled for this architecture.
pub type Table = Vec<(Kernel, Option<Entry>)>;

static ROWS: LazyLock<Table> = LazyLock::new(|| {
    let mut rows = Table::with_capacity(1024);
    reference::declare(&mut rows);
    x86::declare(&mut rows);
    aarch64::declare(&mut rows);
    rows
});

/// Every kernel, whether or not this CPU can run it.
pub fn table() -> impl Iterator<Item = Kernel> {
    ROWS.iter().map(|&(kernel, _)| kernel)
}

/// A CPU with these instruction sets and caches.
pub fn target(isas: &[Isa], caches: Caches) -> Target {
    Target::new(table().filter(|kernel| isas.contains(&kernel.isa)), caches)
}

/// The code of a kernel, if it is in the table and this CPU can run it.
pub fn entry(kernel: Kernel) -> Option<Entry> {
    let &(_, entry) = ROWS.iter().find(|(row, _)| *row == kernel)?;
    entry.filter(|_| host::has(kernel.isa))
}

/// Declares kernels, one `routine => function;` each.
///
/// The bracket holds the table, the instruction set, the type of its token, and the condition
/// under which its code compiles. A function is given a token and the kernel's arguments.
macro_rules! rows {
    ([$table:ident, $isa:ident, $token:ty, $compiled:meta] $($routine:expr => $function:expr;)*) => {$({
        #[cfg($compiled)]
        let entry: Option<$crate::abi::Entry> = {
            unsafe extern "C" fn entry(arguments: *const u8) {
                use $crate::simd::Token;
                // SAFETY: `table::entry` hands this out only on a CPU that has the instruction
                // set, and the caller passes arguments as `abi` describes them.
                unsafe {
                    <$token>::new().enabled(
                        #[inline(always)]
                        move || $function(<$token>::new(), &*arguments.cast()),
                    )
                }
            }
            Some(entry)
        };
        #[cfg(not($compiled))]
        let entry = None;
        let isa = graphc_plan::machine::Isa::$isa;
        $table.push((graphc_plan::machine::Kernel { isa, routine: $routine }, entry));
    })*};
}

/// The [`Routine`](graphc_plan::machine::Routine) of a function at two Rust types.
macro_rules! map_routine {
    ($function:ident, $subject:ty, $result:ty) => {
        graphc_plan::machine::Routine::Map {
            function: graphc_ir::Function::$function,
            subject: <$subject as graphc_ir::Element>::DTYPE,
            result: <$result as graphc_ir::Element>::DTYPE,
        }
    };
}
