//! The pieces that the report and the comparison are both made of.

use hsa_stress_protocol::results::{Excuse, Verdict};
use hsa_stress_scenario::keywords;
use hsa_stress_supervisor::Conclusion;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::bug::Bug;
use crate::stack::StackRecord;
use crate::words::{self, printable};

/// Keeps the page off the network, whatever is in it.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

keywords! {
    /// How something is coloured. Its word is a class in `page.css`.
    pub(crate) enum Tone: "tone" {
        Good = "good",
        Doubtful = "doubtful",
        Bad = "bad",
        Neutral = "neutral",
    }
}

impl From<Verdict> for Tone {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Passed => Self::Good,
            Verdict::KnownFailure => Self::Doubtful,
            Verdict::Failed | Verdict::Invalid | Verdict::CouldNotTest => Self::Bad,
            Verdict::Skipped | Verdict::NotRun => Self::Neutral,
        }
    }
}

impl From<Conclusion> for Tone {
    fn from(conclusion: Conclusion) -> Self {
        match conclusion {
            Conclusion::Clean => Self::Good,
            Conclusion::CouldNotTest => Self::Doubtful,
            Conclusion::BadInput | Conclusion::Findings | Conclusion::Unhealthy => Self::Bad,
        }
    }
}

/// A whole document.
pub(crate) fn page(title: &str, body: &Markup) -> String {
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                title { "hsa-stress: " (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                (body)
                script { (PreEscaped(include_str!("page.js"))) }
            }
        }
    };
    document.into_string()
}

/// The top of a page, in the colour of its conclusion.
pub(crate) fn header(
    command: &str,
    conclusion: Conclusion,
    headline: &str,
    rest: Markup,
) -> Markup {
    html! { header.(Tone::from(conclusion)) { p.product { (command) } h1 { (headline) } (rest) } }
}

pub(crate) fn stack_name(stack: &StackRecord) -> Markup {
    html! {
        (stack.name())
        @if stack.emulated { " " span.badge.emulated { "emulated GPU, not hardware" } }
    }
}

pub(crate) fn badge(verdict: Verdict) -> Markup {
    html! { span.badge.(Tone::from(verdict)) { (words::verdict(verdict)) } }
}

/// A numbered line of a scenario.
pub(crate) fn source_line(line: u32, text: &str) -> Markup {
    html! { pre.source { span.number { (line) } (words::source_line(text)) } }
}

/// A bug and its worst finding, with `context` beside the signature and `evidence` below.
pub(super) fn bug_card(bug: &Bug, context: &Markup, evidence: &Markup) -> Markup {
    let finding = bug.lead();
    let (tone, link) = match &finding.excuse {
        None => (Tone::Bad, None),
        Some(Excuse::Baseline) => (Tone::Doubtful, None),
        Some(Excuse::Known { link, .. }) => (Tone::Doubtful, link.as_ref()),
    };
    // Known-failures files come from anyone, and other schemes can run script.
    let link = link.filter(|link| link.starts_with("https://"));
    html! {
        article.card.(tone) {
            h3 { (bug.title()) " " code { (bug.name) } }
            p { code { (finding.signature) } " in " (context) " " span.quiet { "at " (words::location(finding)) } }
            @if finding.line > 0 { (source_line(finding.line, &finding.source_line)) }
            dl {
                @for (label, text) in words::details(finding) {
                    dt { (label) }
                    dd.(if label.is_empty() { "listed" } else { label }) { (printable(&text)) }
                }
                @if let Some(link) = link { dt {} dd { a href=(link) { "The upstream report" } } }
            }
            (evidence)
        }
    }
}
