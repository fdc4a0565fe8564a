//! Reductions and scans along rows.

use super::{Portable, Primitive};
use crate::abi::BlockArgs;

/// A reduction of elements `T`, one at a time.
pub trait Fold<T> {
    /// What it remembers.
    type State: Copy;
    /// What it gives.
    type Outcome;
    /// Its state before any element.
    const START: Self::State;

    /// Its state after the element at `position`.
    fn next(state: Self::State, x: T, position: usize) -> Self::State;
    /// Its outcome so far.
    fn outcome(state: Self::State) -> Self::Outcome;
}

macro_rules! totals {
    ($($(#[$doc:meta])* $name:ident = $empty:literal, $next:ident;)*) => {$(
        $(#[$doc])*
        pub struct $name;

        impl<T: Primitive> Fold<T> for $name {
            type State = T::Total;
            type Outcome = T;
            const START: T::Total = T::EMPTY[$empty];

            fn next(total: T::Total, x: T, _: usize) -> T::Total {
                x.$next(total)
            }

            fn outcome(total: T::Total) -> T {
                T::from_total(total)
            }
        }
    )*};
}

totals! {
    /// `Sum`.
    Sum = 0, added_to;
    /// `Product`.
    Product = 1, multiplied_into;
}

/// `Max` or `Min`.
pub struct Extreme<const MAX: bool>;

impl<T: Primitive, const MAX: bool> Fold<T> for Extreme<MAX> {
    type State = T;
    type Outcome = T;
    const START: T = if MAX { T::LEAST } else { T::GREATEST };

    fn next(best: T, x: T, _: usize) -> T {
        if MAX { best.greater(x) } else { best.lesser(x) }
    }

    fn outcome(best: T) -> T {
        best
    }
}

/// `ArgMax` or `ArgMin`.
pub struct Position<const MAX: bool>;

impl<T: Primitive, const MAX: bool> Fold<T> for Position<MAX> {
    type State = (T, usize);
    type Outcome = i64;
    const START: (T, usize) = (<Extreme<MAX> as Fold<T>>::START, 0);

    fn next((best, at): (T, usize), x: T, position: usize) -> (T, usize) {
        let is_no_better = if MAX { x <= best } else { x >= best };
        if is_no_better || best.is_unordered() { (best, at) } else { (x, position) }
    }

    fn outcome((_, at): (T, usize)) -> i64 {
        at as i64
    }
}

/// `Scan` if `RUNNING`, and otherwise `Reduce`.
pub unsafe fn reduce<T: Primitive, F: Fold<T>, const RUNNING: bool>(
    _: Portable<1>,
    arguments: &BlockArgs,
) {
    for row in 0..arguments.rows {
        let (x, y) =
            (arguments.inputs[0].row::<T>(row), arguments.outputs[0].row::<F::Outcome>(row));
        let mut state = F::START;
        // SAFETY: by the contract, the row has these columns and room for its outcomes.
        unsafe {
            for column in 0..arguments.columns {
                state = F::next(state, *x.add(column), column);
                if RUNNING {
                    y.add(column).write(F::outcome(state));
                }
            }
            if !RUNNING {
                y.write(F::outcome(state));
            }
        }
    }
}
