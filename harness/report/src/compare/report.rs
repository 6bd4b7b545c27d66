//! What the comparisons of results and of timings share: the conclusion, and the frame of their
//! text and their page.

use std::fs;
use std::path::Path;

use hsa_stress_supervisor::Conclusion;
use maud::{Markup, html};

use crate::ReportError;
use crate::html::parts::{header, page};
use crate::terminal::{self, problem_line, styled_headline};
use crate::words::count;

/// A comparison, ready to show.
pub struct ComparisonReport {
    /// How many changes are for the worse, and what one is called.
    pub(crate) regressions: (usize, &'static str),
    /// Whether something was compared, and B did not fail to run anything that A ran.
    pub(crate) is_complete: bool,
    /// How many there are of each kind of change, on one line.
    pub(crate) totals: String,
    /// What was wrong with either run as a whole.
    pub(crate) problems: Vec<String>,
    /// What follows the headline in the page's title.
    pub(crate) title_suffix: String,
    /// The differences, for the terminal and for the page.
    pub(crate) text: String,
    pub(crate) html: Markup,
}

impl ComparisonReport {
    /// A regression is a finding, even if the comparison is incomplete.
    pub fn conclusion(&self) -> Conclusion {
        match self.regressions {
            (1.., _) => Conclusion::Findings,
            _ if self.is_complete => Conclusion::Clean,
            _ => Conclusion::CouldNotTest,
        }
    }

    /// Writes the page to `html_file`, if there is one, and prints the text.
    pub fn show(&self, html_file: Option<&Path>) -> Result<(), ReportError> {
        let (conclusion, (number, noun)) = (self.conclusion(), self.regressions);
        let headline = match conclusion {
            Conclusion::Clean => format!("No {noun}"),
            Conclusion::Findings => count(number, noun),
            _ => "Could not compare in full".to_owned(),
        };
        if let Some(path) = html_file {
            let summary = html! {
                p { strong { (self.totals) } }
                @for problem in &self.problems { p.problem { (problem) } }
            };
            let body = html! {
                (header("hsa-stress compare", conclusion, &headline, summary))
                main { (self.html) }
            };
            let title = format!("{headline}{}", self.title_suffix);
            fs::write(path, page(&title, &body)).map_err(ReportError::at(path))?;
        }
        let mut text = format!("{}\n", self.text);
        text.extend(self.problems.iter().map(|problem| problem_line(problem)));
        let headline = styled_headline(conclusion, &headline);
        terminal::print(&format!("{text}{headline}: {}\n", self.totals))
    }
}
