//! The loop around an elementwise function.

use graphc_ir::Element;

use crate::abi::{Block, BlockArgs};
use crate::simd::Simd;

/// A tuple of operand types, of which the last is the function's subject.
pub trait Subject {
    /// The last type.
    type Type;
}

/// A tuple of `N` operand types.
pub trait OperandTypes<const N: usize> {
    /// The size of each.
    const SIZES: [usize; N];

    /// [`Simd::load`] for the type at `index`.
    unsafe fn load<S: Simd>(s: S, index: usize, from: *const u8, count: usize) -> S::Vector;
}

macro_rules! operands {
    ($arity:literal, $last:ident: $($type:ident $index:literal),*) => {
        impl<$($type),*> Subject for ($($type,)*) {
            type Type = $last;
        }

        impl<$($type: Element),*> OperandTypes<$arity> for ($($type,)*) {
            const SIZES: [usize; $arity] = [$(size_of::<$type>()),*];

            #[inline(always)]
            unsafe fn load<S: Simd>(s: S, index: usize, from: *const u8, count: usize) -> S::Vector {
                match index {
                    // SAFETY: the caller vouches for the operand.
                    $($index => unsafe { s.load(from.cast::<$type>(), count) },)*
                    _ => s.zero(),
                }
            }
        }
    };
}

operands!(1, A: A 0);
operands!(2, B: A 0, B 1);
operands!(3, C: A 0, B 1, C 2);

/// A `Map` from operands `X` to results `Y`.
#[inline(always)]
pub unsafe fn map<S: Simd, X: OperandTypes<N>, Y: Element, const N: usize>(
    s: S,
    arguments: &BlockArgs,
    function: impl Fn([S::Vector; N]) -> S::Vector,
) {
    // Copies, since a store through a raw pointer would make the compiler load them again.
    let &BlockArgs { rows, columns, inputs, outputs: [y, ..], .. } = arguments;
    if rows == 0 || columns == 0 {
        return;
    }
    let is_scalar = |block: &Block| block.row_stride == 0 && block.column_stride == 0;
    // SAFETY: by the contract, each block has these columns, or one if its stride is 0.
    unsafe {
        // Scales, zero points and bounds stay in registers, with all that is derived from them.
        if N > 1 && inputs[0].column_stride != 0 && inputs[1..N].iter().all(is_scalar) {
            let mut operands = [s.zero(); N];
            unrolled!(for index in 0..N => {
                let repeated = s.int_splat(repeated_bits(inputs[index].data, X::SIZES[index]));
                operands[index] = X::load(s, index, (&raw const repeated).cast(), S::LANES);
            });
            for row in 0..rows {
                let (x, y) = (inputs[0].row::<u8>(row), y.row::<Y>(row));
                for_vectors!(S, (column, count) in 0..columns => {
                    operands[0] = X::load(s, 0, x.add(column * X::SIZES[0]), count);
                    s.store(y.add(column), count, function(operands));
                });
            }
            return;
        }

        // A repeated operand is read from here with a step of 0, so one loop serves the rest.
        let mut repeated = [s.zero(); N];
        for row in 0..rows {
            let (mut from, mut steps) = ([std::ptr::null::<u8>(); N], [0; N]);
            unrolled!(for index in 0..N => {
                let (block, size) = (inputs[index], X::SIZES[index]);
                (from[index], steps[index]) = (block.row::<u8>(row).cast_const(), size);
                if block.column_stride == 0 {
                    repeated[index] = s.int_splat(repeated_bits(from[index], size));
                    (from[index], steps[index]) = ((&raw const repeated[index]).cast(), 0);
                }
            });
            let y = y.row::<Y>(row);
            for_vectors!(S, (column, count) in 0..columns => {
                let mut operands = [s.zero(); N];
                unrolled!(for index in 0..N => {
                    operands[index] = X::load(s, index, from[index].add(column * steps[index]), count);
                });
                s.store(y.add(column), count, function(operands));
            });
        }
    }
}

/// Defines the `Clamped` kernel of a function.
macro_rules! clamped {
    ($(#[$doc:meta])* $name:ident($($operand:ident: $type:ty),*) = |$s:ident| $body:expr) => {
        $(#[$doc])*
        #[inline(always)]
        pub unsafe fn $name<S: Simd>($s: S, arguments: &BlockArgs) {
            let (low, high) = (arguments.float(0), arguments.float(1));
            // SAFETY: the contract is the same.
            unsafe {
                map::<S, ($($type,)*), f32, _>(
                    $s,
                    arguments,
                    #[inline(always)] |[$($operand),*]| $s.clamp($body, low, high),
                )
            }
        }
    };
}

clamped! {
    /// A residual and its ReLU.
    clamped_sum(a: f32, b: f32) = |s| s.add(a, b)
}
clamped! {
    /// A batch norm and its ReLU, or a hard sigmoid.
    clamped_mul_add(a: f32, b: f32, c: f32) = |s| s.mul_add(a, b, c)
}
clamped! {
    /// Two bounds.
    clamped_max(a: f32, b: f32) = |s| s.max(a, b)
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
