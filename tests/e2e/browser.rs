//! The HTML pages, in a real browser.

use std::process::Command;

use serde_json::{Value, json};

use crate::results::{FAILS, PASSES, mixed_set};
use crate::support::{Run, Sandbox};

/// A scenario's name that would run script if any page took it for markup.
const HOSTILE: &str = "\"><img src=x onerror=\"document.title='owned'\">";

const HELPERS: &str = "
    const all = (selector) => [...document.querySelectorAll(selector)];
    const seen = (selector) => all(selector).filter((node) => node.checkVisibility());
    const texts = (selector) => seen(selector).map((node) => node.textContent.trim());
    const box = (selector) => seen(selector)[0].getBoundingClientRect();
    const outside = () => all('img, [src], link').length + performance.getEntriesByType('resource').length;";

/// Opens a page in Chromium, and returns what `script`, the body of a function, does there.
fn evaluate(sandbox: &Sandbox, page: &str, script: &str) -> Value {
    let probe = format!(
        "<script>{HELPERS} addEventListener('pageshow', () => {{
            let answer;
            try {{ answer = (() => {{ {script} }})(); }} catch (error) {{ answer = error.stack; }}
            document.documentElement.textContent = `@@${{JSON.stringify(answer).replace(/[<>&]/g,
                (c) => '\\\\u00' + c.charCodeAt(0).toString(16))}}@@`;
        }});</script>"
    );
    let probed = sandbox.write("probed.html", sandbox.read(page) + &probe);
    let ran = Command::new("chromium")
        .args([
            "--headless",
            "--disable-gpu",
            "--no-first-run",
            "--window-size=1200,800",
        ])
        .args([
            "--disable-background-networking",
            "--disable-component-update",
        ])
        .args(["--disable-sync", "--disable-quic"])
        // Chromium refuses to start as root with its sandbox on.
        .args(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        )
        .arg(format!(
            "--user-data-dir={}",
            sandbox.path("profile").display()
        ))
        .arg("--dump-dom")
        .arg(probed)
        .exits(0);
    let answer = ran.stdout.split("@@").nth(1).unwrap_or_default();
    serde_json::from_str(answer).unwrap_or_else(|error| panic!("{error}\n{ran}"))
}

#[test]
#[ignore = "needs Chromium"]
fn the_report_opens_on_its_findings_filters_and_plots() {
    let sandbox = mixed_set();
    sandbox.write(&format!("set/{HOSTILE}.toml"), FAILS);
    sandbox.hsa_stress(["set", "--out=out"]).exits(1);
    let script = "
        const rows = () => texts('.scenario .name');
        const type = (words) => {
            const input = all('#filter [type=search]')[0];
            input.value = words;
            input.dispatchEvent(new Event('input', { bubbles: true }));
            return rows();
        };
        const answer = {
            headline: texts('h1'),
            findingOnFirstScreen: box('.card').bottom < innerHeight,
            rows: rows(),
            byName: type('PASS'),
            bySignature: type('invalid_argument fails'),
        };
        type('');
        all('label:has([value=passed])')[0].click();
        answer.byVerdict = rows();
        seen('.scenario summary')[0].click();
        answer.memoryPlotted = box('.scenario polyline.observed').height > 20 && box('.scenario polyline.allowed').width > 20;
        answer.latencyPlotted = texts('#latency figcaption').includes('hsa_amd_memory_pool_allocate') && box('#latency circle').width > 0;
        all('.card a').find((link) => link.textContent === 'fails').click();
        answer.opened = texts('.scenario[open] .name');
        return { ...answer, outside: outside() };";
    let expected = json!({
        "headline": ["New findings"],
        "findingOnFirstScreen": true,
        "rows": [HOSTILE, "fails", "passes", "skips"],
        "byName": ["passes"],
        "bySignature": ["fails"],
        "byVerdict": ["passes"],
        "memoryPlotted": true,
        "latencyPlotted": true,
        "opened": ["fails", "passes"],
        "outside": 0,
    });
    assert_eq!(evaluate(&sandbox, "out/report.html", script), expected);
}

#[test]
#[ignore = "needs Chromium"]
fn a_comparison_stands_side_by_side() {
    let sandbox = Sandbox::new();
    for (out, text, code) in [("a", PASSES, 0), ("b", FAILS, 1)] {
        sandbox.write(&format!("set/{HOSTILE}.toml"), text);
        sandbox.hsa_stress(["set", "--out", out]).exits(code);
    }
    sandbox
        .hsa_stress(["compare", "a", "b", "--html=page.html"])
        .exits(1);
    let script = "
        const [a, b] = seen('.card .sides > div').map((side) => side.getBoundingClientRect());
        return [texts('h1, .card h3, .card .badge'), a.top === b.top && a.right <= b.left, outside()];";
    let bug = "hsa_amd_memory_pool_allocate wrongly returns INVALID_ARGUMENT \
               status-memory-pool-allocate-returned-invalid-argument";
    let expected = json!([["1 regression", bug, HOSTILE, "passed", "failed"], true, 0]);
    assert_eq!(evaluate(&sandbox, "page.html", script), expected);
}
