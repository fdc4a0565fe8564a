//! Plugs in a heuristic of one's own. It settles one kind of question, and passes on the others.

use graphc::{Answer, Builder, DType, Heuristic, Options, Question, Session, TensorView, Topic};

/// Puts one row in each lane whenever a norm has many narrow rows.
struct NarrowRows;

impl Heuristic for NarrowRows {
    fn name(&self) -> &str {
        "narrow rows"
    }

    fn choose(&self, question: &Question) -> Option<Answer> {
        println!("asked {question}, among {:?}", question.candidates().collect::<Vec<_>>());
        if question.topic() != Topic::NormStrategy {
            return None;
        }
        let (width, rows) = (question.feature("width")?, question.feature("rows")?);
        (width <= 16 && rows >= 16).then(|| Answer::new("across-rows", "the rows are narrow"))
    }
}

fn main() -> graphc::Result<()> {
    let mut graph = Builder::new();
    let x = graph.input("x", DType::F32, &["rows".into(), 4.into()])?;
    let y = graph.layer_norm(x, 1e-5)?;
    let model = graph.finish(&[("y", y)])?;

    let session = Session::new(&model, &Options::new().heuristic(NarrowRows))?;
    let rows = [1.0_f32, 2.0, 3.0, 4.0].repeat(64);
    let outputs = session.run(&[("x", TensorView::new(&[64, 4], &rows)?)])?;
    println!("the first row is {:?}", &outputs["y"].as_slice::<f32>()?[..4]);
    Ok(())
}
