//! Known failures: findings that a range of runtime versions is known to have.

use std::collections::BTreeSet;
use std::str::FromStr;

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::release::ReleaseRange;
use hsa_stress_model::signature::{
    MemoryKind, Mismatch, Signature, SignatureError, optional, parts,
};
use hsa_stress_protocol::results::{Excuse, Finding, Outcome};
use hsa_stress_scenario::{Call, Check, InputError, OneOrMore, Problem, Source, Trial, read_table};
use serde::{Deserialize, Deserializer};

use crate::control::{Controls, Rerun};
use crate::{Target, TrialOptions};

/// The version of the known-failures format that this release reads.
const FORMAT_VERSION: u32 = 1;

/// A known-failures file.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownFailures {
    version: Option<toml::Spanned<u32>>,
    extends: Option<Base>,
    #[serde(default, rename = "failure")]
    failures: Vec<KnownFailure>,
}

/// A list that another can add to.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Base {
    BuiltIn,
}

/// One defect of the runtime.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownFailure {
    /// A short name.
    pub id: String,
    /// The findings that it causes.
    signature: OneOrMore<Pattern>,
    /// The releases that have it.
    #[serde(deserialize_with = "non_empty_ranges")]
    versions: OneOrMore<ReleaseRange>,
    /// The circumstances that a finding must have, for it to be this defect.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    only: OneOrMore<Circumstance>,
    /// What is wrong.
    reason: String,
    /// The upstream report or fix.
    link: Option<String>,
    /// The only scenarios in which it is excused: trials, files or folders.
    scenarios: Option<OneOrMore<String>>,
    /// A trial that shows it every time. If that passes, the defect may have been fixed.
    pub scenario: Option<String>,
}

fn non_empty_ranges<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<OneOrMore<ReleaseRange>, D::Error> {
    let ranges = OneOrMore::deserialize(from)?;
    if ranges.is_empty() {
        let message = "`versions` is empty, so it holds no release";
        return Err(serde::de::Error::custom(message));
    }
    Ok(ranges)
}

/// A signature in which any part but the check may be `*`.
#[derive(Debug, Clone, Copy)]
pub struct Pattern {
    check: Check,
    call: Option<Option<Call>>,
    memory: Option<Option<MemoryKind>>,
    mismatch: Option<Mismatch>,
}

impl FromStr for Pattern {
    type Err = SignatureError;

    fn from_str(text: &str) -> Result<Self, SignatureError> {
        let [check, call, memory, mismatch] = parts(text)?;
        Ok(Self {
            check: check.parse()?,
            call: (call != "*").then(|| optional(call)).transpose()?,
            memory: (memory != "*").then(|| optional(memory)).transpose()?,
            mismatch: (mismatch != "*").then(|| mismatch.parse()).transpose()?,
        })
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        hsa_stress_scenario::text::deserialize_text(from, "a signature")
    }
}

impl Pattern {
    /// The check that it is about.
    pub fn check(&self) -> Check {
        self.check
    }

    /// Whether a signature fits.
    pub fn matches(&self, signature: Signature) -> bool {
        self.check == signature.check
            && self.call.is_none_or(|call| call == signature.call)
            && self.memory.is_none_or(|memory| memory == signature.memory)
            && self.mismatch.is_none_or(|own| own == signature.mismatch)
    }
}

impl KnownFailure {
    fn matches(&self, signature: Signature) -> bool {
        self.signature.iter().any(|it| it.matches(signature))
    }

    /// Whether a finding could be this defect, whatever the runtime's version.
    fn explains(&self, finding: &Finding) -> bool {
        let applies = |only| finding.circumstances.contains(only);
        self.matches(finding.signature) && self.only.iter().all(applies)
    }

    /// Whether it may be excused in a trial, on the runtime that this ran on.
    fn is_in_force(&self, outcome: &Outcome) -> bool {
        let holds = |range: &ReleaseRange| {
            let machine = outcome.machine.as_ref();
            machine.is_some_and(|it| range.holds(it.identity(), &it.version))
        };
        let covers = |name: &String| {
            let rest = outcome.name.strip_prefix(name.trim_end_matches('/'));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['[', '/']))
        };
        self.versions.iter().any(holds)
            && self
                .scenarios
                .as_ref()
                .is_none_or(|all| all.iter().any(covers))
    }

    /// The circumstances that it insists on, of which a control run must show each to be a cause.
    pub(crate) fn suspects(&self) -> impl Iterator<Item = Circumstance> {
        (self.only.iter().copied()).filter(|only| only.control().is_some())
    }

    /// Whether it excuses what `check` finds at any call, on no evidence. Leaks and crashes of one
    /// kind are too much alike for that to be one bug.
    pub fn waives(&self, check: Check) -> bool {
        let is_blanket = |it: &Pattern| {
            let any_kind = it.mismatch.is_none() || check == Check::Leak || check.is_fatal();
            (it.check, it.call, it.memory) == (check, None, None) && any_kind
        };
        self.only.is_empty() && self.signature.iter().any(is_blanket)
    }

    /// Whether a trial was to show it, had every chance to, and did not.
    fn is_missing_from(&self, outcome: &Outcome) -> bool {
        // After a call has failed, the steps that would have shown a defect may never have run.
        let is_doubt = |it: &Finding| it.signature.check == Check::Status || self.explains(it);
        let unchecked = |it: &Pattern| outcome.not_checked.contains_key(&it.check);
        self.scenario.as_ref() == Some(&outcome.name)
            && outcome.is_complete
            && outcome.reason.is_none()
            && !outcome.findings.iter().any(is_doubt)
            && !self.signature.iter().any(unchecked)
    }

    fn excuse(&self) -> Excuse {
        Excuse::Known {
            id: self.id.clone(),
            reason: self.reason.clone(),
            link: self.link.clone(),
        }
    }
}

/// The entries that may be excused in one trial.
pub(crate) struct InForce<'k>(Vec<&'k KnownFailure>);

impl<'k> InForce<'k> {
    /// The entries that fit a finding, from the one that needs the fewest control runs.
    pub fn fitting(&self, finding: &Finding) -> Vec<&'k KnownFailure> {
        let mut entries = Vec::from_iter(self.0.iter().copied().filter(|it| it.explains(finding)));
        entries.sort_by_key(|it| it.suspects().count());
        entries
    }

    /// The first of those.
    pub fn best(&self, finding: &Finding) -> Option<&'k KnownFailure> {
        self.fitting(finding).first().copied()
    }

    /// The entry for a finding, if it has one that needs no control run.
    pub fn plain(&self, finding: &Finding) -> Option<&KnownFailure> {
        self.best(finding).filter(|it| it.suspects().count() == 0)
    }

    /// The circumstances that entries blame for these findings, and that a control run must test.
    pub fn suspects<'f>(
        &self,
        findings: impl Iterator<Item = &'f Finding>,
    ) -> BTreeSet<Circumstance> {
        let met = findings.flat_map(|it| self.0.iter().filter(move |known| known.explains(it)));
        met.flat_map(|known| known.suspects()).collect()
    }
}

impl KnownFailures {
    /// Reads a file's text.
    pub fn parse(source: &Source) -> Result<Self, InputError> {
        let checked = read_table::<Self>(&source.text).and_then(|known| match &known.version {
            Some(version) if *version.get_ref() != FORMAT_VERSION => {
                let message = format!("this hsa-stress reads format version {FORMAT_VERSION}");
                Err(Problem::new(version.span(), message))
            }
            _ => Ok(known),
        });
        checked.map_err(|problem| problem.in_file(&source.file, &source.text))
    }

    /// Whether it is meant to be used together with the built-in list.
    pub fn extends_built_in(&self) -> bool {
        matches!(self.extends, Some(Base::BuiltIn))
    }

    /// Adds the entries of another list after its own.
    pub fn append(&mut self, other: Self) {
        self.failures.extend(other.failures);
    }

    /// Whether a finding is a defect that some later release no longer has.
    pub fn is_fixed_later(&self, finding: &Finding) -> bool {
        let entries = || self.failures.iter().filter(|it| it.explains(finding));
        let is_open = |it: &KnownFailure| it.versions.iter().any(ReleaseRange::is_open);
        entries().any(|known| !entries().any(|it| it.id == known.id && is_open(it)))
    }

    /// Every entry.
    pub fn all(&self) -> &[KnownFailure] {
        &self.failures
    }

    fn in_force(&self, outcome: &Outcome) -> InForce<'_> {
        let entries = self.failures.iter();
        InForce(entries.filter(|it| it.is_in_force(outcome)).collect())
    }

    /// The excuse for a finding of a trial, if it has one that needs no control run.
    pub(crate) fn plain_excuse(&self, outcome: &Outcome, finding: &Finding) -> Option<Excuse> {
        self.in_force(outcome).plain(finding).map(|it| it.excuse())
    }

    /// Excuses the findings that are known for the runtime that a trial ran on, notes the entries
    /// that it should have shown, and judges it again. This may run the trial again, as a control.
    pub fn apply(
        &self,
        outcome: &mut Outcome,
        target: &Target,
        trial: &Trial,
        options: &TrialOptions,
    ) {
        let in_force = self.in_force(outcome);
        let missing = in_force.0.iter().filter(|it| it.is_missing_from(outcome));
        outcome.unexpected_passes = missing.map(|it| it.id.clone()).collect();

        let mut findings = std::mem::take(&mut outcome.findings);
        let rerun = Rerun::new(&in_force, target, trial, options);
        let mut controls = Controls::run(&findings, rerun);
        for finding in &mut findings {
            let Some(known) = controls.choose_entry(finding) else {
                continue;
            };
            let found = finding.signature;
            let is_cleared = |&it: &_| !controls.supports(it, &known.id, found, outcome);
            match known.suspects().find(is_cleared) {
                Some(suspect) => _ = finding.circumstances.remove(&suspect),
                None => finding.excuse = Some(known.excuse()),
            }
        }
        outcome.findings = findings;
        controls.report_fatal(outcome);

        for known in &in_force.0 {
            for &check in Check::ALL.iter().filter(|&&check| known.waives(check)) {
                let why = format!("the known failure `{}` excuses it at any call", known.id);
                outcome.waive(check, why);
            }
        }
        outcome.judge();
    }
}
