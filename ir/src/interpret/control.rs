//! Loops and branches.

use super::movement::concat;
use crate::{Control, Flow, Result, Sizes, Tensor, Type, check_cancelled, ensure, uneven_trips};

/// What passes through a loop or a branch: a tensor, perhaps with more that is known of it.
pub trait Datum: Clone + From<Tensor> {
    /// Its elements.
    fn tensor(&self) -> &Tensor;

    /// One or more of the same shape, along a new first axis.
    fn stack(parts: &[Self]) -> Result<Self>;
}

impl Datum for Tensor {
    fn tensor(&self) -> &Tensor {
        self
    }

    fn stack(parts: &[Self]) -> Result<Self> {
        let shape = [&[parts.len()], parts[0].shape()].concat();
        if shape.contains(&0) {
            return Tensor::zeros(parts[0].dtype(), &shape);
        }
        let row = [&[1], parts[0].shape()].concat();
        let rows = parts.iter().map(|part| part.reshaped(&row)).collect::<Result<Vec<_>>>()?;
        concat(&rows.iter().collect::<Vec<_>>(), 0, &shape)
    }
}

/// The value of `control` and its results. `run_body` is given a body's position, its inputs and
/// its sizes. The symbols that `control` defines are set in `sizes`.
pub fn run_control<T: Datum>(
    control: &Control,
    operands: &[&T],
    sizes: &mut Sizes,
    mut run_body: impl FnMut(usize, Vec<T>, &mut Sizes) -> Result<Vec<T>>,
) -> Result<(Tensor, Vec<T>)> {
    let mut given = Sizes::new();
    control.enter(sizes, &mut given)?;
    let mut call = |position: usize, inputs: Vec<T>| {
        check_cancelled()?;
        let (body, mut inner) = (&control.bodies[position], given.clone());
        let types = body.inputs().iter().map(|&(_, input)| &body[input].ty);
        control.bind_inputs(types, inputs.iter().map(|x| x.tensor().shape()), &mut inner)?;
        run_body(position, inputs, &mut inner)
    };
    let first = operands[0].tensor().to_integers()?[0];
    let mut rest: Vec<T> = operands[1..].iter().map(|&operand| operand.clone()).collect();

    let (value, results) = match control.flow {
        Flow::If => (i64::from(first == 0), call(usize::from(first == 0), rest)?),
        Flow::Loop { carried, is_while } => {
            let mut collected = vec![Vec::<T>::new(); control.results.len() - carried];
            let (mut trips, mut goes_on, mut bytes) = (0, true, 0);
            while goes_on && trips < first {
                let index = Tensor::from_slice(&[], &[trips])?;
                let mut outputs = call(0, [&[index.into()], &rest[..]].concat())?;
                if let Some(condition) = outputs.pop_if(|_| is_while) {
                    goes_on = condition.tensor().bytes() != [0];
                }
                for (list, output) in collected.iter_mut().zip(outputs.drain(carried..)) {
                    let shape = output.tensor().shape();
                    let first = list.first().map_or(shape, |first| first.tensor().shape());
                    if first != shape {
                        return Err(uneven_trips(first, shape));
                    }
                    bytes += (output.tensor().bytes().len() + size_of::<T>()) as u64;
                    list.push(output);
                }
                let most = control.bodies[0].limits().memory;
                ensure!(bytes <= most, Limit, "it collects more than {most} bytes");
                rest.splice(..carried, outputs);
                trips += 1;
            }
            rest.truncate(carried);
            for (list, ty) in collected.iter().zip(&control.results[carried..]) {
                let none = || nothing_collected(control, ty, sizes).map(T::from);
                rest.push(if list.is_empty() { none()? } else { T::stack(list)? });
            }
            (trips, rest)
        }
    };
    control.bind_results(results.iter().map(|result| result.tensor().shape()), sizes)?;
    Ok((Tensor::from_slice(&[], &[value])?, results))
}

fn nothing_collected(control: &Control, ty: &Type, sizes: &Sizes) -> Result<Tensor> {
    Tensor::zeros(ty.dtype, &control.empty_collection(ty, sizes).collect::<Vec<_>>())
}
