//! The manual's snippets. Doc tests and the Python package's tests cover those in Rust and Python.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Folder, TRANSFORMER};

/// Stands in for the reader's `model.onnx`, and has the dimensions that the manual names.
const MODEL: &str = "gir 1
dim batch = 2
dim length = 3
input x : f32[batch, length, 4]
%w = constant f32[4, 8] random(1, -1, 1)
%y = matmul(%x, %w)
output y = %y
";

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn pages() -> impl Iterator<Item = PathBuf> {
    let docs = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    docs.chain([root().join("README.md")])
}

/// Each snippet of a page in this language, after the prose that leads to it.
fn snippets(page: &Path, language: &str) -> Vec<(String, String)> {
    let text = fs::read_to_string(page).unwrap();
    let parts: Vec<_> = text.split("```").collect();
    let snippet = |pair: &[&str]| {
        let code = pair[1].strip_prefix(language)?.strip_prefix('\n')?;
        Some((pair[0].to_owned(), code.to_owned()))
    };
    parts.as_chunks::<2>().0.iter().filter_map(|pair| snippet(pair)).collect()
}

/// Where the links of some prose lead, without their fragments.
fn links(prose: &str) -> impl Iterator<Item = &str> {
    prose.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next())
}

#[test]
fn the_commands_run() {
    let folder = Folder::with_model(MODEL);
    folder.write("transformer.gir", TRANSFORMER);
    folder.write_tensors("inputs.npz", &[("x", "f32[1, 2, 4] random(2, -1, 1)")]);
    let mut count = 0;
    for (_, script) in pages().flat_map(|page| snippets(&page, "sh")) {
        for line in script.lines() {
            let prefixes = ["graphc ", "cargo run --release -- "];
            let Some(rest) = prefixes.iter().find_map(|p| line.strip_prefix(p)) else { continue };
            let arguments = rest.split(['|', '#']).next().unwrap();
            let mut arguments =
                arguments.replace("model.onnx", "model.gir").replace("examples/", "");
            if arguments.contains("bench") || arguments.contains("collect") {
                let untimed = arguments.split("--seconds").next().unwrap();
                arguments = format!("{untimed} --seconds 0.2");
            }
            Folder::finish(&mut folder.command(&arguments), 0);
            count += 1;
        }
    }
    assert!(count > 10);
}

/// A transcript is a command and what it prints, with `...` for lines that are left out.
#[test]
fn transcripts_are_real_output() {
    let folder = Folder::with_model(MODEL);
    folder.write("dense.gir", include_str!("../../examples/dense.gir"));
    let transcripts: Vec<_> = pages().flat_map(|page| snippets(&page, "console")).collect();
    assert!(!transcripts.is_empty());
    for (_, transcript) in transcripts {
        let (command, shown) = transcript.split_once('\n').unwrap();
        let printed = folder.succeed(&command.replace("$ graphc ", "").replace("examples/", ""));
        let printed: String = printed.split_inclusive('\n').filter(|&line| line != "\n").collect();
        shown.split("...\n").fold(&printed[..], |rest, excerpt| {
            rest.split_once(excerpt).unwrap_or_else(|| panic!("{command} lacks:\n{excerpt}")).1
        });
    }
}

#[test]
fn the_sample_of_the_text_form_runs() {
    let folder = Folder::with_model(&snippets(&root().join("docs/ir.md"), "")[0].1);
    folder.write("weights.bin", [0; 32 * 4]);
    folder.succeed("check model.gir");
}

#[test]
fn quoted_code_is_in_the_file_that_is_named() {
    let quotations = snippets(&root().join("docs/extending.md"), "rust");
    assert!(!quotations.is_empty());
    for (prose, code) in quotations {
        let file = root().join("docs").join(links(&prose).last().unwrap());
        assert!(fs::read_to_string(&file).unwrap().contains(&code), "{file:?} lacks:\n{code}");
    }
}

#[test]
fn links_lead_to_files() {
    for page in pages() {
        for link in links(&fs::read_to_string(&page).unwrap()).filter(|link| !link.contains("://"))
        {
            assert!(page.parent().unwrap().join(link).exists(), "{page:?} links to {link}");
        }
    }
}
