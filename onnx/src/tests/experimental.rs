//! The experimental operators of early opsets, and what else old converters leave in a file.

use super::support::*;
use crate::proto::{Attribute, AttributeKind};

#[test]
fn an_image_scaler_has_a_bias_for_each_channel() {
    let bias = Attribute { floats: vec![10.0, 20.0], ..Default::default() };
    let scaler = node("y = ImageScaler x").float("scale", 0.5);
    let scaler = scaler.with("bias", AttributeKind::Floats, bias);
    let y = try_apply(8, scaler.clone(), &[counting(&[1, 2, 1, 2])]).unwrap();
    assert_eq!(y, [floats(&[1, 2, 1, 2], &[10.0, 10.5, 21.0, 21.5])]);
    assert_refused(try_apply(8, scaler, &[counting(&[1, 1, 1, 2])]), &["2 biases for 1 channels"]);
}

#[test]
fn a_crop_takes_borders_or_a_corner_and_a_size() {
    let (crop, x) = (node("y = Crop x").ints("border", &[1, 0, 0, 2]), [counting(&[1, 1, 3, 3])]);
    assert_eq!(try_apply(8, crop.clone(), &x).unwrap(), [floats(&[1, 1, 1, 2], &[1.0, 2.0])]);
    let sized = try_apply(8, crop.ints("scale", &[2, 1]), &x).unwrap();
    assert_eq!(sized, [floats(&[1, 1, 2, 1], &[1.0, 4.0])]);
}

#[test]
fn an_attribute_that_starts_with_two_underscores_is_ignored() {
    let (relu, x) = (node("y = Relu x"), [floats(&[2], &[-1.0, 2.0])]);
    assert_eq!(apply(relu.clone().int("__note", 1), &x), floats(&[2], &[0.0, 2.0]));
    assert_refused(try_apply(23, relu.int("_note", 1), &x), &["unknown attribute _note"]);
}
