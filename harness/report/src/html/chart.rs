//! The frame of a small SVG chart. The page's style sheet colours it, so it follows dark mode.

use maud::{Markup, html};

const WIDTH: f64 = 360.0;
const HEIGHT: f64 = 190.0;
/// The edges of the plot, inside the room for labels.
const LEFT: f64 = 62.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 24.0;

/// Labelled values, in rising order. An axis runs from the first to the last.
pub(super) struct Axis(Vec<(f64, String)>);

impl Axis {
    /// An axis that covers `low..=high`, with a tick at each multiple of `step`.
    pub fn new(low: f64, high: f64, step: f64, label: impl Fn(f64) -> String) -> Self {
        let first = (low / step).floor() as i64;
        let last = ((high / step).ceil() as i64).max(first + 1);
        let values = (first..=last).map(|multiple| multiple as f64 * step);
        Self(values.map(|value| (value, label(value))).collect())
    }

    /// Where a value lies between `from` and `to`, to a tenth of a pixel.
    fn scale(&self, value: f64, from: f64, to: f64) -> f64 {
        let (low, high) = (self.0[0].0, self.0[self.0.len() - 1].0);
        let share = ((value - low) / (high - low)).clamp(0.0, 1.0);
        ((from + share * (to - from)) * 10.0).round() / 10.0
    }
}

/// The least of 1, 2, 5, 10, 20 and so on that cuts `span` into at most four steps.
pub(super) fn round_step(span: f64) -> f64 {
    let least = (span / 4.0).max(1.0);
    let decade = 10_f64.powf(least.log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * decade);
    steps.find(|&step| step >= least).unwrap_or(10.0 * decade)
}

pub(super) struct Chart {
    pub x: Axis,
    pub y: Axis,
}

impl Chart {
    fn x_pixel(&self, x: f64) -> f64 {
        self.x.scale(x, LEFT, RIGHT)
    }

    fn y_pixel(&self, y: f64) -> f64 {
        self.y.scale(y, BOTTOM, TOP)
    }

    fn path(&self, points: impl Iterator<Item = (f64, f64)>) -> String {
        let points = points.map(|(x, y)| format!("{},{}", self.x_pixel(x), self.y_pixel(y)));
        let mut points: Vec<_> = points.collect();
        points.dedup();
        points.join(" ")
    }

    /// A line through points.
    pub fn line(&self, class: &str, points: impl Iterator<Item = (f64, f64)>) -> Markup {
        html! { polyline class=(class) points=(self.path(points)) {} }
    }

    /// The area within points.
    pub fn area(&self, class: &str, points: impl Iterator<Item = (f64, f64)>) -> Markup {
        html! { polygon class=(class) points=(self.path(points)) {} }
    }

    /// A point that shows `hint` under the pointer.
    pub fn dot(&self, class: &str, (x, y): (f64, f64), hint: &str) -> Markup {
        html! { circle class=(class) cx=(self.x_pixel(x)) cy=(self.y_pixel(y)) r="3" { title { (hint) } } }
    }

    /// The chart, with `marks` inside its axes. Each entry of `legend` is a class and its meaning.
    pub fn figure(&self, title: &str, marks: &Markup, legend: &[(&str, &str)]) -> Markup {
        html! {
            figure {
                figcaption { (title) }
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title) {
                    @for (y, label) in &self.y.0 {
                        @let top = self.y_pixel(*y);
                        line x1=(LEFT) x2=(RIGHT) y1=(top) y2=(top) {}
                        text.y x=(LEFT - 6.0) y=(top) { (label) }
                    }
                    @for (x, label) in &self.x.0 {
                        text.x x=(self.x_pixel(*x)) y=(HEIGHT - 6.0) { (label) }
                    }
                    (marks)
                }
                p.legend { @for (class, meaning) in legend { span class=(class) { (meaning) } } }
            }
        }
    }
}
