//! Regrets as an SVG chart: a panel for each question, with a bar for each contender.

use graphc_heuristics::{Machine, Regret, Topic};

const WIDTH: usize = 760;
const ROW: usize = 20;
const MARGIN: usize = 20;

/// Where the bars start, and the length of the longest. Their scale is logarithmic.
const AXIS: usize = 180;
const LONGEST: f64 = 420.0;

const JUDGED: &str = "#0b62b0";
const OTHERS: &str = "#9aa5b1";

/// The first contender of each panel is the heuristic that is being judged.
pub(super) fn draw(machine: &Machine, panels: &[(Topic, Vec<(String, Regret)>)]) -> String {
    let title = "Time lost against the best choice";
    let mut shapes = vec![
        text(MARGIN, 30, r#"font-size="17" font-weight="bold""#, title),
        text(MARGIN, 50, "", &machine.to_string()),
        text(
            MARGIN,
            68,
            "",
            "Bars are geometric means, and rings are the worst shapes. 1 is perfect.",
        ),
    ];
    let mut top = 80;
    for (topic, contenders) in panels {
        panel(&mut shapes, top, *topic, contenders);
        top += ROW * (contenders.len() + 3);
    }
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {top}" width="{WIDTH}" height="{top}" font-family="sans-serif" font-size="13" fill="#1f2933">
<title>{title}</title>
<rect width="{WIDTH}" height="{top}" fill="white"/>
{}
</svg>
"##,
        shapes.join("\n")
    )
}

fn panel(shapes: &mut Vec<String>, top: usize, topic: Topic, contenders: &[(String, Regret)]) {
    const RIGHT: &str = r#"text-anchor="end""#;
    let columns = [WIDTH - MARGIN - 60, WIDTH - MARGIN];
    shapes.push(text(MARGIN, top + ROW, r#"font-weight="bold""#, &topic.to_string()));
    shapes.extend([0, 1].map(|at| text(columns[at], top + ROW, RIGHT, ["mean", "worst"][at])));

    let most = contenders.iter().map(|(_, regret)| regret.worst).fold(1.1, f64::max);
    let place = |ratio: f64| AXIS as f64 + LONGEST * ratio.ln() / most.ln();
    let (first, last) = (top + ROW + 5, top + ROW * (contenders.len() + 1) + 5);
    let mut taken = f64::NEG_INFINITY;
    for tick in [1.0, 1.05, 1.1, 1.2, 1.5, 2.0, 3.0, 5.0, 10.0, 20.0, 50.0, 100.0] {
        let x = place(tick);
        if tick <= most && x >= taken + 45.0 {
            shapes.push(format!(r##"<path d="M{x:.1} {first}V{last}" stroke="#d9dee3"/>"##));
            shapes.push(text(
                x as usize,
                last + 14,
                r#"text-anchor="middle""#,
                &format!("{tick}×"),
            ));
            taken = x;
        }
    }
    for (index, (name, Regret { geomean, worst })) in contenders.iter().enumerate() {
        let (y, colour) = (first + ROW * index, if index == 0 { JUDGED } else { OTHERS });
        let length = (place(*geomean) - AXIS as f64).max(1.0);
        shapes.extend([
            text(AXIS - 10, y + 15, RIGHT, name),
            format!(r#"<rect x="{AXIS}" y="{}" width="{length:.1}" height="12" fill="{colour}"/>"#, y + 4),
            format!(
                r#"<circle cx="{:.1}" cy="{}" r="4" fill="white" stroke="{colour}" stroke-width="2"/>"#,
                place(*worst),
                y + 10
            ),
            text(columns[0], y + 15, RIGHT, &format!("{geomean:.3}")),
            text(columns[1], y + 15, RIGHT, &format!("{worst:.2}")),
        ]);
    }
}

/// Names come from a file, so they are escaped.
fn text(x: usize, y: usize, attributes: &str, content: &str) -> String {
    let content =
        content.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ");
    let content = content.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!(r#"<text x="{x}" y="{y}" {attributes}>{content}</text>"#)
}
