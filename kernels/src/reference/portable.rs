//! Vectors as plain arrays.

use graphc_ir::{DType, Element};
use half::{bf16, f16};

use crate::gemm::blocks::quad_dot;
use crate::gemm::doubles::Doubles;
use crate::gemm::inner_loop::dot_product;
use crate::simd::{MAX_LANES, Simd, Token};

/// Vectors of `N` lanes, on any CPU.
#[derive(Clone, Copy)]
pub struct Portable<const N: usize>;

impl<const N: usize> Token for Portable<N> {
    #[inline(always)]
    unsafe fn new() -> Self {
        Self
    }

    #[inline(never)]
    fn enabled(self, body: impl FnOnce()) {
        body()
    }
}

#[inline(always)]
fn int(lane: f32) -> i32 {
    lane.to_bits() as i32
}

#[inline(always)]
fn float(lane: i32) -> f32 {
    f32::from_bits(lane as u32)
}

/// Defines methods by what they do to one lane of each operand before the semicolon.
macro_rules! lanewise {
    ($(fn $name:ident($($operand:ident: $type:ty),* $(; $plain:ident: $plain_type:ty)?) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($operand: [$type; N]),* $(, $plain: $plain_type)?) -> [$result; N] {
            let mut lanes = [<$result>::default(); N];
            for (index, lane) in lanes.iter_mut().enumerate() {
                $(let $operand = $operand[index];)*
                *lane = $body;
            }
            lanes
        }
    )*};
}

impl<const N: usize> Simd for Portable<N> {
    const LANES: usize = N;
    type Vector = [f32; N];
    type Mask = [bool; N];

    #[inline(always)]
    unsafe fn load<T: Element>(self, from: *const T, count: usize) -> [f32; N] {
        // SAFETY: only the caller's elements are read, and zero is a value of every element type.
        unsafe {
            let elements = match count == N {
                true => from.cast::<[T; N]>().read_unaligned(),
                false => padded(from, count),
            };
            let mut lanes = [0.0; N];
            for (lane, element) in lanes.iter_mut().zip(&elements) {
                let element = std::ptr::from_ref(element);
                *lane = match T::DTYPE {
                    DType::Bool | DType::U8 => float((*element.cast::<u8>()).into()),
                    DType::I8 => float((*element.cast::<i8>()).into()),
                    DType::U16 => float((*element.cast::<u16>()).into()),
                    DType::I16 => float((*element.cast::<i16>()).into()),
                    DType::BF16 => float(i32::from(*element.cast::<u16>()) << 16),
                    DType::F16 => from_f16(*element.cast()),
                    _ => *element.cast(),
                };
            }
            lanes
        }
    }

    #[inline(always)]
    unsafe fn store<T: Element>(self, to: *mut T, count: usize, x: [f32; N]) {
        // SAFETY: only the caller's elements are written, and zero is a value of every element
        // type.
        unsafe {
            let mut elements: [T; N] = std::mem::zeroed();
            for (element, &lane) in elements.iter_mut().zip(&x) {
                let element = std::ptr::from_mut(element);
                match T::DTYPE {
                    DType::Bool | DType::U8 | DType::I8 => *element.cast() = int(lane) as u8,
                    DType::U16 | DType::I16 => *element.cast() = int(lane) as u16,
                    DType::BF16 => *element.cast() = bf16::from_f32(lane),
                    DType::F16 => *element.cast() = to_f16(lane),
                    _ => *element.cast() = lane,
                }
            }
            match count == N {
                true => to.cast::<[T; N]>().write_unaligned(elements),
                false => write_first(to, count, elements),
            }
        }
    }

    lanewise! {
        fn add(a: f32, b: f32) -> f32 = a + b;
        fn sub(a: f32, b: f32) -> f32 = a - b;
        fn mul(a: f32, b: f32) -> f32 = a * b;
        fn div(a: f32, b: f32) -> f32 = a / b;
        fn mul_add(a: f32, b: f32, c: f32) -> f32 = a * b + c;
        fn sqrt(x: f32) -> f32 = x.sqrt();
        fn floor(x: f32) -> f32 = x.floor();
        fn round(x: f32) -> f32 = x.round_ties_even();
        fn at_least(x: f32, low: f32) -> f32 = if low > x { low } else { x };
        fn at_most(x: f32, high: f32) -> f32 = if high < x { high } else { x };
        fn and(a: f32, b: f32) -> f32 = float(int(a) & int(b));
        fn or(a: f32, b: f32) -> f32 = float(int(a) | int(b));
        fn xor(a: f32, b: f32) -> f32 = float(int(a) ^ int(b));
        fn int_add(a: f32, b: f32) -> f32 = float(int(a).wrapping_add(int(b)));
        fn int_sub(a: f32, b: f32) -> f32 = float(int(a).wrapping_sub(int(b)));
        fn int_mul(a: f32, b: f32) -> f32 = float(int(a).wrapping_mul(int(b)));
        fn int_max(a: f32, b: f32) -> f32 = float(int(a).max(int(b)));
        fn shift_left(x: f32; bits: i32) -> f32 = float(int(x) << bits);
        fn shift_right(x: f32; bits: i32) -> f32 = float(int(x) >> bits);
        fn int_to_float(x: f32) -> f32 = int(x) as f32;
        fn truncate_to_int(x: f32) -> f32 = float(x as i32);
        fn less(a: f32, b: f32) -> bool = a < b;
        fn less_equal(a: f32, b: f32) -> bool = a <= b;
        fn equal(a: f32, b: f32) -> bool = a == b;
        fn is_nan(x: f32) -> bool = x.is_nan();
        fn select(mask: bool, a: f32, b: f32) -> f32 = if mask { a } else { b };
    }

    #[inline(always)]
    fn splat(self, x: f32) -> [f32; N] {
        [x; N]
    }

    #[inline(always)]
    fn first(self, count: usize) -> [bool; N] {
        std::array::from_fn(|lane| lane < count)
    }

    #[inline(always)]
    fn bits(self, mask: [bool; N]) -> u32 {
        mask.iter().rfold(0, |bits, &truth| bits << 1 | u32::from(truth))
    }

    #[inline(always)]
    fn total(self, x: [f32; N]) -> f32 {
        x.iter().sum()
    }

    #[inline(always)]
    fn totals(self, x: [[f32; N]; 4]) -> [f32; 4] {
        [self.total(x[0]), self.total(x[1]), self.total(x[2]), self.total(x[3])]
    }

    #[inline(always)]
    fn greatest(self, x: [f32; N]) -> f32 {
        x.into_iter().fold(x[0], f32::max)
    }

    #[inline(always)]
    fn transpose(self, square: &mut [[f32; N]; MAX_LANES]) {
        let before = *square;
        for (row, vector) in square.iter_mut().enumerate().take(N) {
            *vector = std::array::from_fn(|lane| before[lane][row]);
        }
    }
}

// These four are rare or long, and inlining them everywhere would only slow the build.

#[inline(never)]
unsafe fn padded<T: Element, const N: usize>(from: *const T, count: usize) -> [T; N] {
    // SAFETY: the caller vouches for `count` elements, and zero is a value of every element type.
    std::array::from_fn(|index| unsafe {
        if index < count { from.add(index).read_unaligned() } else { std::mem::zeroed() }
    })
}

#[inline(never)]
unsafe fn write_first<T, const N: usize>(to: *mut T, count: usize, elements: [T; N]) {
    for (index, element) in elements.into_iter().enumerate().take(count) {
        // SAFETY: the caller vouches for `count` elements.
        unsafe { to.add(index).write_unaligned(element) };
    }
}

#[inline(never)]
fn from_f16(x: f16) -> f32 {
    x.to_f32()
}

#[inline(never)]
fn to_f16(x: f32) -> f16 {
    f16::from_f32(x)
}

dot_product! {
    /// bf16 times bf16.
    Bf16Singles: Portable<8>, Portable<8>, [bf16; 1] * bf16 {
        activations: |row| (*row).to_f32(),
        weights: |s, columns| s.load(columns, 8),
        add: |sum, a, b| s.scale_add(b, a, sum),
    }
}

macro_rules! byte_loops {
    ($($name:ident: $activation:ty),*) => {$(
        dot_product! {
            #[doc = concat!("`", stringify!($activation), "` times `i8`.")]
            $name: Portable<8>, Portable<8>, [$activation; 1] * i8 {
                activations: |row| Portable.int_splat((*row).into()),
                weights: |s, columns| s.load(columns, 8),
                add: |sum, a, b| s.int_add(sum, s.int_mul(a, b)),
            }
        }
    )*};
}

byte_loops!(UnsignedBytes: u8, SignedBytes: i8);

#[inline(never)]
fn add_quads(sums: [i32; 8], codes: [[u8; 4]; 8], a: [[i8; 4]; 8]) -> [i32; 8] {
    let product = |lane: usize, at: usize| i32::from(codes[lane][at]) * i32::from(a[lane][at]);
    std::array::from_fn(|lane| sums[lane] + (0..4).map(|at| product(lane, at)).sum::<i32>())
}

quad_dot! {
    /// One product at a time.
    PlainDot: Portable<8>, Portable<8>, signed: false {
        add: |sums, codes, a| add_quads(sums, codes, a),
    }
}

// SAFETY: a row is eight f64.
unsafe impl Doubles for Portable<1> {
    type Row = [f64; 8];

    #[inline(always)]
    fn add_products(self, a: f64, weights: Self::Row, sums: Self::Row) -> Self::Row {
        std::array::from_fn(|at| a * weights[at] + sums[at])
    }
}
