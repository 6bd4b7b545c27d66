//! Known failures: findings that a range of runtime versions is known to have.

use std::str::FromStr;

use hsa_stress_model::release::ReleaseRange;
use hsa_stress_model::signature::{
    Circumstance, MemoryKind, Mismatch, Signature, SignatureError, optional, parts,
};
use hsa_stress_protocol::results::{Excuse, Finding, Outcome};
use hsa_stress_scenario::{Call, Check, InputError, OneOrMore, Problem, Source, read_table};
use serde::{Deserialize, Deserializer};

/// The version of the known-failures format that this release reads.
const FORMAT_VERSION: u32 = 1;

/// A known-failures file.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownFailures {
    version: Option<toml::Spanned<u32>>,
    #[serde(default, rename = "failure")]
    failures: Vec<KnownFailure>,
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
    /// The circumstance that a finding must have, for it to be this defect.
    only: Option<Circumstance>,
    /// What is wrong.
    reason: String,
    /// The upstream report or fix.
    link: Option<String>,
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
    /// Whether a finding is this defect, whatever the runtime's version.
    fn explains(&self, finding: &Finding) -> bool {
        let matches = |pattern: &Pattern| pattern.matches(finding.signature);
        let applies = |only| finding.circumstances.contains(&only);
        self.signature.iter().any(matches) && self.only.is_none_or(applies)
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

    /// Whether a finding is a defect that some later release no longer has.
    pub fn is_fixed_later(&self, finding: &Finding) -> bool {
        self.failures.iter().any(|known| {
            known.explains(finding) && !known.versions.iter().any(ReleaseRange::is_open)
        })
    }

    /// Every entry.
    pub fn all(&self) -> &[KnownFailure] {
        &self.failures
    }

    /// Excuses the findings that are known for the runtime that a trial ran on, notes the
    /// entries that it should have shown, and judges it again.
    pub fn apply(&self, outcome: &mut Outcome) {
        let Some(machine) = &outcome.machine else {
            return;
        };
        let holds = |range: &ReleaseRange| range.holds(machine.identity(), &machine.version);
        // After a call has failed, the steps that would have shown a defect may never have run.
        let call_failed = |finding: &Finding| {
            [Check::Status, Check::Crash, Check::Timeout].contains(&finding.signature.check)
        };
        let complete = outcome.reason.is_none()
            && !outcome.steps.is_empty()
            && !outcome.findings.iter().any(call_failed);
        for known in &self.failures {
            if !known.versions.iter().any(holds) {
                continue;
            }
            let mut seen = false;
            for finding in outcome.findings.iter_mut().filter(|f| known.explains(f)) {
                finding.excuse.get_or_insert_with(|| Excuse::Known {
                    id: known.id.clone(),
                    reason: known.reason.clone(),
                    link: known.link.clone(),
                });
                seen = true;
            }
            let unchecked = |pattern: &Pattern| outcome.not_checked.contains_key(&pattern.check);
            let checked = !known.signature.iter().any(unchecked);
            if !seen && complete && checked && known.scenario.as_ref() == Some(&outcome.name) {
                outcome.unexpected_passes.push(known.id.clone());
            }
        }
        outcome.judge();
    }
}
