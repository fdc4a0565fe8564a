//! The definitions that are looked for, and the rewrites that bring spellings to them.
//!
//! The rewrites hold for real numbers and not for floats, so no form that they make is ever
//! built. They only show that a whole region is a spelling of a definition.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::sync::LazyLock;

use egg::{Id, Pattern, Searcher, Subst};
use graphc_ir::{Function, Norm, NormPart};

use crate::algebra::{
    ENode, Expression, Forms, Head, Rule, calculated, number_in, pattern, rule, saturate, variable,
};

/// What a region computes, before any weight and bias.
#[derive(Clone, Copy)]
pub(super) enum Meaning {
    Activation(Function),
    Norm(Norm),
    Softmax,
}

/// A weight or a bias.
#[derive(Clone, Copy)]
pub(super) enum Parameter {
    Leaf(usize),
    Number(f64),
}

/// `meaning(x) · weight + bias`.
#[derive(Clone, Copy)]
pub(super) struct Recognised {
    pub(super) meaning: Meaning,
    pub(super) weight: Option<Parameter>,
    pub(super) bias: Option<Parameter>,
}

struct Definition {
    meaning: Meaning,
    form: Pattern<ENode>,
    /// The variables that must be these numbers, give or take rounding.
    numbers: Vec<(&'static str, f64)>,
}

static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
    vec![
        rule("(add ?a ?b)", "(add ?b ?a)"),
        rule("(mul ?a ?b)", "(mul ?b ?a)"),
        rule("(mul (mul ?a ?b) ?c)", "(mul ?a (mul ?b ?c))"),
        rule("(mul 1 ?a)", "?a"),
        rule("(div 1 ?a)", "(reciprocal ?a)"),
        rule("(div ?a ?b)", "(mul ?a (reciprocal ?b))"),
        rule("(mul ?a -1)", "(neg ?a)"),
        rule("(sub 0 ?a)", "(neg ?a)"),
        rule("(add ?a (neg ?b))", "(sub ?a ?b)"),
        rule("(pow ?a 2)", "(mul ?a ?a)"),
        rule("(pow ?a 3)", "(mul ?a (mul ?a ?a))"),
        rule("(pow ?a 0.5)", "(sqrt ?a)"),
        rule("(pow ?a -0.5)", "(reciprocal (sqrt ?a))"),
        rule("(pow ?a -1)", "(reciprocal ?a)"),
        rule("(sqrt (reciprocal ?a))", "(reciprocal (sqrt ?a))"),
        rule("(div (row_sum ?a) count)", "(mean ?a)"),
        rule("(mul (row_sum ?a) (reciprocal count))", "(mean ?a)"),
        rule("(reciprocal (add 1 (exp (neg ?a))))", "(sigmoid ?a)"),
        // Distribution in general would swamp the limits, so these are the cases that occur.
        rule("(add ?a (mul ?a (erf ?b)))", "(mul ?a (add 1 (erf ?b)))"),
        rule("(add ?a (mul ?a (tanh ?b)))", "(mul ?a (add 1 (tanh ?b)))"),
        rule("(tanh (mul ?a (add ?b ?c)))", "(tanh (add (mul ?a ?b) (mul ?a ?c)))"),
        rule("(add (mul x ?a) (sub ?b (mul ?c ?a)))", "(add (mul (sub x ?c) ?a) ?b)"),
        calculated("(mul ?a ?b)", "?result", ["?a", "?b"], |[a, b]| Some(a * b)),
        calculated("(reciprocal ?a)", "?result", ["?a"], |[a]| Some(1.0 / a)),
    ]
});

static DEFINITIONS: LazyLock<Vec<Definition>> = LazyLock::new(|| {
    let define = |meaning, form: &str, numbers: &[(&'static str, f64)]| Definition {
        meaning,
        form: pattern(form),
        numbers: numbers.to_vec(),
    };
    let weights = "(exp (sub x (row_max x)))";
    let polynomial = "(add (mul x ?linear) (mul (mul x (mul x x)) ?cubic))";
    let mut definitions = vec![
        define(Meaning::Softmax, &format!("(mul {weights} (reciprocal (row_sum {weights})))"), &[]),
        define(Meaning::Activation(Function::Silu), "(mul x (sigmoid x))", &[]),
        define(
            Meaning::Activation(Function::Gelu),
            "(mul (mul x 0.5) (add 1 (erf (mul x ?linear))))",
            &[("?linear", FRAC_1_SQRT_2)],
        ),
        define(
            Meaning::Activation(Function::GeluTanh),
            &format!("(mul (mul x 0.5) (add 1 (tanh {polynomial})))"),
            &[("?linear", FRAC_2_PI.sqrt()), ("?cubic", FRAC_2_PI.sqrt() * 0.044715)],
        ),
    ];
    for (centered, row) in [(true, "(sub x (mean x))"), (false, "x")] {
        let norm = Meaning::Norm(Norm { centered, epsilon: 0.0.into(), part: NormPart::Rows });
        let variance = format!("(mean (mul {row} {row}))");
        for radicand in [format!("(add {variance} ?epsilon)"), variance] {
            let plain = format!("(mul {row} (reciprocal (sqrt {radicand})))");
            let weighted = format!("(mul {plain} ?weight)");
            let biased = format!("(add {weighted} ?bias)");
            definitions.extend([plain, weighted, biased].map(|form| define(norm, &form, &[])));
        }
    }
    definitions
});

/// What `expression` is a spelling of, given the length of the rows that it reduces.
pub(super) fn recognise(expression: &Expression, count: Option<usize>) -> Option<Recognised> {
    let mut forms = Forms::default();
    let root = forms.add_expr(expression);
    if let Some(count) = count.filter(|&count| count > 0) {
        name_count(&mut forms, expression, count as f64);
    }
    let search = |forms: &Forms| DEFINITIONS.iter().find_map(|one| one.find(forms, root));
    saturate(&mut forms, &RULES, |forms| search(forms).is_some());
    search(&forms)
}

/// Makes the numbers that are the length of a row, or its rounded reciprocal, equal to those.
fn name_count(forms: &mut Forms, expression: &Expression, length: f64) {
    let count = forms.add(ENode::new(Head::Count, &[]));
    let reciprocal = forms.add(ENode::new(Head::Reciprocal, &[count]));
    for term in expression {
        let Some(number) = term.head.as_number() else { continue };
        let class = forms.add(term.clone());
        if number as f32 == length as f32 {
            forms.union(class, count);
        } else if number as f32 == (1.0 / length) as f32 {
            forms.union(class, reciprocal);
        }
    }
}

impl Definition {
    fn find(&self, forms: &Forms, root: Id) -> Option<Recognised> {
        let matches = self.form.search_eclass(forms, forms.find(root))?;
        matches.substs.iter().find_map(|bindings| self.read(forms, bindings))
    }

    fn read(&self, forms: &Forms, bindings: &Subst) -> Option<Recognised> {
        // A few roundings to f32, or a literal of six digits.
        const TOLERANCE: f64 = 1e-6;
        let class = |name| bindings.get(variable(name)).copied();
        for &(name, wanted) in &self.numbers {
            number_in(forms, class(name)?).filter(|x| (x / wanted - 1.0).abs() <= TOLERANCE)?;
        }
        let mut meaning = self.meaning;
        if let (Meaning::Norm(norm), Some(epsilon)) = (&mut meaning, class("?epsilon")) {
            norm.epsilon = (number_in(forms, epsilon)? as f32).into();
        }
        let optional = |name| class(name).map_or(Some(None), |id| operand(forms, id).map(Some));
        Some(Recognised { meaning, weight: optional("?weight")?, bias: optional("?bias")? })
    }
}

fn operand(forms: &Forms, class: Id) -> Option<Parameter> {
    forms[class].iter().find_map(|term| match term.head {
        Head::Leaf(position) => Some(Parameter::Leaf(position)),
        head => head.as_number().map(Parameter::Number),
    })
}
