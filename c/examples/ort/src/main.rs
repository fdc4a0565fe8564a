//! Embeds a sentence with MiniLM: `ORT_DYLIB_PATH=libgraphc_c.so embed MODEL TOKEN...`

use ort::session::Session;
use ort::value::Tensor;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let model = arguments.next().ok_or("usage: embed MODEL TOKEN...")?;
    let ids = arguments.map(|id| id.parse()).collect::<Result<Vec<i64>, _>>()?;
    let length = ids.len();

    let environment = ort::init().build()?;
    let mut session = Session::builder(&environment)?.commit_from_file(model)?;
    let outputs = session.run(ort::inputs![
        "input_ids" => Tensor::from_array(([1, length], ids))?,
        "attention_mask" => Tensor::from_array(([1, length], vec![1_i64; length]))?,
        "token_type_ids" => Tensor::from_array(([1, length], vec![0_i64; length]))?,
    ])?;

    // The sentence's vector is the mean of its tokens'.
    let (shape, states) = outputs["last_hidden_state"].try_extract_tensor::<f32>()?;
    let width = shape[2] as usize;
    for column in 0..width {
        println!("{}", states[column..].iter().step_by(width).sum::<f32>() / length as f32);
    }
    Ok(())
}
