//! Writing rewrite rules.

use egg::{Applier, Id, Pattern, PatternAst, Subst, Symbol, Var};

use super::{ENode, Forms, Head, number_in};

/// A statement that one form equals another.
pub(crate) type Rule = egg::Rewrite<ENode, ()>;

/// Parses an s-expression that is part of the program.
pub(crate) fn pattern(text: &str) -> Pattern<ENode> {
    text.parse().expect("the patterns in the source are well formed")
}

/// Parses a name such as `?a`.
pub(crate) fn variable(name: &str) -> Var {
    name.parse().expect("the variables in the source are well formed")
}

/// `from` equals `to`.
pub(crate) fn rule(from: &str, to: &str) -> Rule {
    Rule::new(from, pattern(from), pattern(to)).expect("a rule binds the variables that it uses")
}

/// `from` equals `to` if the variables `inputs` are numbers from which `calculate` gets a `?result`.
pub(crate) fn calculated<const N: usize>(
    from: &str,
    to: &str,
    inputs: [&str; N],
    calculate: fn([f64; N]) -> Option<f64>,
) -> Rule {
    let (inputs, result) = (inputs.map(variable), variable("?result"));
    let applier = Calculation { inputs, calculate, result, to: pattern(to) };
    Rule::new(from, pattern(from), applier).expect("a rule binds the variables that it uses")
}

struct Calculation<const N: usize> {
    inputs: [Var; N],
    calculate: fn([f64; N]) -> Option<f64>,
    result: Var,
    to: Pattern<ENode>,
}

impl<const N: usize> Calculation<N> {
    fn result(&self, forms: &Forms, bindings: &Subst) -> Option<f64> {
        let mut numbers = [0.0; N];
        for (number, &input) in numbers.iter_mut().zip(&self.inputs) {
            *number = number_in(forms, bindings[input])?;
        }
        (self.calculate)(numbers)
    }
}

impl<const N: usize> Applier<ENode, ()> for Calculation<N> {
    fn apply_one(
        &self,
        forms: &mut Forms,
        class: Id,
        bindings: &Subst,
        from: Option<&PatternAst<ENode>>,
        name: Symbol,
    ) -> Vec<Id> {
        let Some(result) = self.result(forms, bindings) else { return Vec::new() };
        let mut bindings = bindings.clone();
        bindings.insert(self.result, forms.add(ENode::new(Head::number(result), &[])));
        self.to.apply_one(forms, class, &bindings, from, name)
    }

    fn vars(&self) -> Vec<Var> {
        self.inputs.to_vec()
    }
}
