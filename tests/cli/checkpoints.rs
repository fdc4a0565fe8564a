//! A checkpoint's folder as the model. The Python package's tests cover the settings.

use crate::{Folder, assert_has};

/// A Llama of one layer, whose tied table is large enough to stay in its file.
fn llama() -> Folder {
    let folder = Folder::with_model("");
    let config = r#"{"model_type": "llama", "vocab_size": 600, "hidden_size": 16,
        "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
        "tie_word_embeddings": true}"#;
    folder.write("config.json", config);
    let mut tensors = vec![("embed_tokens".to_owned(), "600, 16"), ("norm".to_owned(), "16")];
    let norms =
        ["input", "post_attention"].map(|name| (format!("layers.0.{name}_layernorm"), "16"));
    let modules = "self_attn.q self_attn.k self_attn.v self_attn.o mlp.gate mlp.up mlp.down";
    tensors.extend(modules.split(' ').map(|name| (format!("layers.0.{name}_proj"), "16, 16")));
    let constant = |(seed, (name, shape))| {
        (format!("model.{name}.weight"), format!("bf16[{shape}] random({seed}, -1, 1)"))
    };
    let tensors = Vec::from_iter(tensors.into_iter().chain(norms).enumerate().map(constant));
    let tensors = Vec::from_iter(tensors.iter().map(|(name, value)| (&name[..], &value[..])));
    folder.write_tensors("model.safetensors", &tensors);
    folder
}

#[test]
fn every_command_takes_a_checkpoint() {
    let folder = llama();
    assert_has(&folder.succeed("info ."), &["past_key_values.0.key", "bf16 11"]);
    assert_has(&folder.succeed("run config.json --dim sequence_length=3"), &["f32[1, 3, 600]"]);
    assert_has(&folder.succeed("explain . --part decoder"), &["model.layers.0.self_attn"]);
    folder.succeed("check . --dim past_sequence_length=5");
    folder.succeed("bench . --seconds 0.1");
    Folder::finish(&mut folder.command("tune collect . --seconds 0.1 --output timings.csv"), 0);

    let printed = folder.succeed("opt .");
    assert_has(&printed, &["file(\"model.safetensors\""]);
    folder.write("model.gir", printed);
    folder.succeed("check model.gir");

    folder.fail("run . --output model.safetensors", 1, &["would be overwritten"]);
    folder.fail("run . --part encoder", 1, &["\"encoder\", and not \"decoder\""]);
}
