//! The two file formats. The samples are frozen: every later release must still read them.

use std::fs;

use graphc_heuristics::{Heuristic, Learned, Machine, Timings, TimingsWriter, evaluate};
use itertools::Itertools;

const TIMINGS: &str = include_str!("samples/timings-1.csv");
const HEURISTIC: &str = include_str!("samples/heuristic-1.json");

fn timings() -> Timings {
    Timings::parse(TIMINGS).unwrap()
}

fn complaint(text: &str) -> String {
    Timings::parse(text).unwrap_err().to_string()
}

/// With a title, semicolons, decimal commas, reversed columns, a new column and blank rows.
fn from_a_spreadsheet() -> String {
    let row = |line: &str| line.split(',').collect_vec().iter().rev().join(";").replace('.', ",");
    let (header, rows) = TIMINGS.split_once('\n').unwrap();
    let rows = rows.lines().rev().map(row).join(";\r\n;;;;;;;\r\n\r\n");
    format!("\u{feff}My timings;;\r\n{};note\r\n{rows};fast", row(header).to_uppercase())
}

#[test]
fn version_1_of_the_timings_reads() {
    let Timings { machine, samples } = timings();
    assert_eq!(machine.to_string(), "Example CPU (family 26 model 2) with avx512");
    let best = samples.iter().map(|sample| sample.best()).collect_vec();
    assert_eq!(best, [("along-row", 12500.0), ("across-rows", 750.0), ("all", 57400.1)]);
    assert_eq!(samples[2].question().feature("cycles"), Some(400_000));
}

#[test]
fn a_spreadsheet_changes_nothing() {
    assert_eq!(Timings::parse(&from_a_spreadsheet()).unwrap(), timings());
    for spelling in ["\"212,000.2\"", "\"212.000,2\"", "212 000.2", "2.120002E+05"] {
        assert_eq!(Timings::parse(&TIMINGS.replace("212000.2", spelling)).unwrap(), timings());
    }
}

#[test]
fn a_broken_row_is_named_by_its_line() {
    for (old, new, expected) in [
        ("750.0", "fast", "line 4: \"fast\" is not a positive number"),
        ("750.0", "0", "line 4: \"0\" is not a positive number"),
        ("750.0", "NaN", "line 4: \"NaN\" is not a positive number"),
        ("750.0", "\"1,500\"", "line 4: the time \"1,500\" could have thousands or decimals"),
        ("750.0", "750,5", "line 4: it has 8 cells, and the header 7"),
        (",750.0", "", "line 4: the nanoseconds cell is empty"),
        ("width=768", "width=wide", "line 5: \"width=wide\" is not NAME=INTEGER"),
        ("avx512,threads", "avx512,cores", "line 8: \"cores\" is none of the questions"),
        ("avx512,threads", "avx2,threads", "line 8: it was timed on Example CPU"),
        (",scalar,", ",scalar.,", "line 2: \"scalar.\" is not the name of a choice"),
        (",scalar,", &format!(",{},", "s".repeat(70_000)), "line 2: \"sss"),
        (",choice,", ",pick,", "line 1: there is no column named choice"),
    ] {
        let message = complaint(&TIMINGS.replacen(old, new, 1));
        assert!(message.starts_with(expected), "{message}");
    }
    assert!(complaint(&from_a_spreadsheet().replace("110250,7", "?")).starts_with("line 6:"));
}

#[test]
fn newer_versions_ask_for_an_upgrade() {
    let newer = TIMINGS.replace("\n1,", "\n2,");
    let learned = Learned::parse(r#"{"version": 2, "forest": []}"#).unwrap_err().to_string();
    for message in [complaint(&newer), complaint(&newer.replace("features", "shape")), learned] {
        assert!(message.contains("version 2, and this graphc reads up to 1"), "{message}");
    }
}

#[test]
fn adding_to_a_file_keeps_its_layout_and_its_rows() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("timings.csv");
    let Timings { machine, samples } = timings();
    let without_threads =
        from_a_spreadsheet().lines().filter(|x| !x.contains("threads")).join("\r\n");
    for (old, new) in [(Vec::new(), 0), (without_threads.into_bytes(), 2)] {
        fs::write(&path, &old).unwrap();
        for sample in &samples[new..] {
            TimingsWriter::open(&path, machine.clone()).unwrap().add(sample).unwrap();
        }
        assert!(fs::read(&path).unwrap().starts_with(&old));
        assert_eq!(Timings::load(&path).unwrap(), timings());
    }

    for other in [TIMINGS.replace("avx512", "neon"), "a shopping list".to_owned()] {
        fs::write(&path, &other).unwrap();
        assert!(TimingsWriter::open(&path, machine.clone()).is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), other);
    }
}

#[test]
fn utf16_is_read_and_is_not_added_to() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("timings.csv");
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let utf16 = from_a_spreadsheet().encode_utf16().flat_map(unit).collect_vec();
        fs::write(&path, &utf16).unwrap();
        assert_eq!(Timings::load(&path).unwrap(), timings());
        let error = TimingsWriter::open(&path, timings().machine).err().unwrap();
        assert!(error.to_string().ends_with("save it as UTF-8"));
        assert_eq!(fs::read(&path).unwrap(), utf16);
    }
}

#[test]
fn a_processors_name_stays_one_cell() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut expected) = (folder.path().join("timings.csv"), timings());
    expected.machine.cpu = "Odd, \"CPU\"; 1|2".to_owned();
    let mut writer = TimingsWriter::open(&path, expected.machine.clone()).unwrap();
    expected.samples.iter().for_each(|sample| writer.add(sample).unwrap());
    assert_eq!(Timings::load(&path).unwrap(), expected);
}

#[test]
fn version_1_of_the_heuristic_reads_and_is_judged() {
    let learned = Learned::parse(HEURISTIC).unwrap();
    assert_eq!(learned.to_json().lines().collect_vec(), HEURISTIC.lines().collect_vec());
    let answer = learned.choose(timings().samples[1].question()).unwrap();
    assert_eq!(answer.reason, "it did best on 14 shapes with width <= 12");

    let norms = evaluate(&timings(), &learned).into_values().next().unwrap();
    assert_eq!((norms.correct, norms.wrong, norms.unsure), (0, 1, 1));
    assert_eq!(norms.confusion["across-rows"]["along-row"], 1);
    assert_eq!((norms.regret.worst, norms.fixed["across-rows"].worst), (2.0, 4.0));
    assert!((norms.regret.geomean - 2_f64.sqrt()).abs() < 1e-12);
}

#[test]
fn a_choice_that_no_candidate_could_be_is_refused() {
    for choice in ["Along-Row", " along-row", "along-row.", ""] {
        let error = Learned::parse(&HEURISTIC.replace("along-row", choice)).unwrap_err();
        assert_eq!(error.to_string(), format!("{choice:?} is not the name of a choice"));
    }
}

#[test]
fn a_feature_that_no_question_could_have_is_refused() {
    for feature in ["Width", " width", "width.", ""] {
        let error = Learned::parse(&HEURISTIC.replace("width", feature)).unwrap_err();
        assert_eq!(error.to_string(), format!("{feature:?} is not the name of a feature"));
    }
}

#[test]
fn a_heuristic_for_another_machine_is_set_aside() {
    let path = std::path::Path::new("tests/samples/heuristic-1.json");
    let own = timings().machine;
    assert!(Learned::load_for(path, &own).unwrap().is_some());
    let other_cpu = Machine { cpu: "Another".into(), ..own.clone() };
    for machine in [other_cpu, Machine { isa: "avx2".into(), ..own }] {
        assert_eq!(Learned::load_for(path, &machine).unwrap(), None);
    }
}

#[test]
fn a_tree_of_any_depth_is_no_danger() {
    let branch = r#"{"if": {"feature": "m", "at_most": 1, "otherwise": "unsure", "then": "#;
    let tree = branch.repeat(50_000) + "\"unsure\"" + &"}}".repeat(50_000);
    let deep = HEURISTIC.replace("\"threads\": \"unsure\"", &format!("\"threads\": {tree}"));
    assert!(Learned::parse(&deep).unwrap_err().to_string().contains("recursion limit"));
}
