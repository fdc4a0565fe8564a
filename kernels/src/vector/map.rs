//! The loop around an elementwise function.

use graphc_ir::Element;

use crate::abi::BlockArgs;
use crate::simd::Simd;

/// A tuple of operand types, of which the last is the function's subject.
pub trait Subject {
    /// The last type.
    type Type;
}

/// A tuple of `N` operand types.
pub trait Operands<const N: usize> {
    /// The size of each.
    const SIZES: [usize; N];

    /// [`Simd::load`] for each, after which each pointer takes its step.
    unsafe fn next<S: Simd>(
        s: S,
        from: &mut [*const u8; N],
        steps: [usize; N],
        count: usize,
    ) -> [S::Vector; N];
}

macro_rules! operands {
    ($arity:literal, $last:ident: $($type:ident $index:literal),*) => {
        impl<$($type),*> Subject for ($($type,)*) {
            type Type = $last;
        }

        impl<$($type: Element),*> Operands<$arity> for ($($type,)*) {
            const SIZES: [usize; $arity] = [$(size_of::<$type>()),*];

            #[inline(always)]
            unsafe fn next<S: Simd>(
                s: S,
                from: &mut [*const u8; $arity],
                steps: [usize; $arity],
                count: usize,
            ) -> [S::Vector; $arity] {
                // SAFETY: the caller vouches for each operand.
                let vectors = unsafe { [$(s.load(from[$index].cast::<$type>(), count)),*] };
                *from = [$(from[$index].wrapping_add(steps[$index])),*];
                vectors
            }
        }
    };
}

operands!(1, A: A 0);
operands!(2, B: A 0, B 1);
operands!(3, C: A 0, B 1, C 2);

/// A `Map` from operands `X` to results `Y`.
#[inline(always)]
pub unsafe fn map<S: Simd, X: Operands<N>, Y: Element, const N: usize>(
    s: S,
    arguments: &BlockArgs,
    function: impl Fn([S::Vector; N]) -> S::Vector,
) {
    if arguments.columns == 0 {
        return;
    }
    // A repeated operand is read from here with a step of 0, so that one loop serves all cases.
    let mut repeated = [s.zero(); N];
    for row in 0..arguments.rows {
        let (mut from, mut steps) = ([std::ptr::null(); N], [0; N]);
        // SAFETY: by the contract, each block has these columns, or one if its stride is 0.
        unsafe {
            unrolled!(for index in 0..N => {
                let (block, size) = (arguments.inputs[index], X::SIZES[index]);
                (from[index], steps[index]) = (block.row::<u8>(row).cast_const(), size * S::LANES);
                if block.column_stride == 0 {
                    repeated[index] = s.int_splat(repeated_bits(from[index], size));
                    (from[index], steps[index]) = ((&raw const repeated[index]).cast(), 0);
                }
            });
            let y = arguments.outputs[0].row::<Y>(row);
            for_vectors!(S, (column, count) in 0..arguments.columns => {
                s.store(y.add(column), count, function(X::next(s, &mut from, steps, count)));
            });
        }
    }
}

/// An element of up to 4 bytes, repeated to fill 4.
#[inline(always)]
unsafe fn repeated_bits(element: *const u8, size: usize) -> i32 {
    // SAFETY: the caller vouches for `size` bytes.
    unsafe {
        match size {
            1 => i32::from_ne_bytes([*element; 4]),
            2 => i32::from(*element.cast::<u16>()).wrapping_mul(0x1_0001),
            _ => *element.cast(),
        }
    }
}
