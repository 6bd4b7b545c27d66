//! Choosing scenarios: files, folders and the built-in suite, by name, tag and shard.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hsa_stress_report::words::some_of;
use hsa_stress_report::{ScenarioList, Shard};
use hsa_stress_scenario::text::{UnknownWord, nearest};
use hsa_stress_scenario::{Source, Trial};
use hsa_stress_supervisor::known::KnownFailures;
use hsa_stress_trace::{Trace, is_trace};

use crate::embedded::SCENARIO_FILES;
use crate::files::stem;
pub(crate) use crate::files::{ScenarioFile, files};
use crate::note::note;
pub(crate) use hsa_stress_scenario::folder::KNOWN_FAILURES_FILE;

/// The tag of scenarios that run for minutes, and so only when they are asked for.
pub(crate) const SOAK: &str = "soak";

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct Selection {
    /// Files, folders, traces, or built-in scenarios or topics [default: the built-in suite]
    #[arg(value_name = "PATH|NAME")]
    pub(crate) scenarios: Vec<PathBuf>,

    /// Keep only scenarios with any of these tags
    #[arg(long = "tag", value_name = "TAG", value_delimiter = ',')]
    pub(crate) tags: Vec<String>,

    /// Keep only the Ith of N parts, counting from 1
    #[arg(long, value_name = "I/N", value_parser = parse_shard)]
    pub(crate) shard: Option<Shard>,
}

impl Selection {
    /// The chosen trials, each once, and each with a name of its own. For a shard, also the list
    /// that they were cut from.
    pub(crate) fn trials(&self) -> Result<(Vec<Trial>, Option<ScenarioList>)> {
        let mut trials = Vec::new();
        if self.scenarios.is_empty() {
            trials = expand(built_in_scenarios())?;
            self.take_unwanted_soaks(&mut trials);
        }
        for argument in &self.scenarios {
            if is_trace(argument) {
                let trace = Trace::read(argument)?;
                // A streamed one is reported on by its worker.
                for text in trace.notes().iter().filter(|_| !trace.is_streamed()) {
                    note(&format!("note: {text}"));
                }
                trials.push(trace.into_trial(stem(argument))?);
            } else {
                let mut named = load(argument)?;
                let soaks = self.take_unwanted_soaks(&mut named);
                if !soaks.is_empty() {
                    let names = some_of(soaks.iter().map(|soak| &soak.name), soaks.len());
                    note(&format!(
                        "note: left out {names}: a soak needs --tag {SOAK}"
                    ));
                }
                trials.extend(named);
            }
        }
        let identity = |trial: &Trial| (trial.source.argument.clone(), trial.combination);
        let mut seen = HashSet::new();
        trials.retain(|trial| seen.insert(identity(trial)));
        // Before namesakes are renamed, so that a new one does not move the other.
        let in_shard = |trial: &&Trial| self.shard.is_some_and(|shard| shard.holds(&trial.name));
        let in_shard: HashSet<_> = trials.iter().filter(in_shard).map(identity).collect();
        tell_namesakes_apart(&mut trials);

        self.keep_tagged(&mut trials)?;
        if self.shard.is_none() {
            return Ok((trials, None));
        }
        let whole = ScenarioList::new(&trials).context("cannot read a trace's temporary file")?;
        trials.retain(|trial| in_shard.contains(&identity(trial)));
        trials.sort_by(|a, b| a.name.cmp(&b.name));
        Ok((trials, Some(whole)))
    }

    /// Fails if a known failure's `scenario` is no trial at all, since it could never be seen to pass.
    /// One that was not chosen may be built in, or lie beside `list` or in a chosen folder.
    pub(crate) fn find_named_trials(
        &self,
        known: &KnownFailures,
        list: &Path,
        chosen: &[Trial],
    ) -> Result<()> {
        let mut names = HashSet::<_>::from_iter(chosen.iter().map(|trial| trial.name.clone()));
        names.extend(
            expand(built_in_scenarios())?
                .into_iter()
                .map(|trial| trial.name),
        );
        let homes = self
            .scenarios
            .iter()
            .flat_map(|path| path.ancestors().take(2));
        for failure in known.all() {
            let Some(name) = failure
                .scenario
                .as_ref()
                .filter(|name| !names.contains(*name))
            else {
                continue;
            };
            let file = name.split_once('[').map_or(&name[..], |(file, _)| file);
            let has_it = |folder: &Path| {
                let source = Source::read(file, &folder.join(format!("{file}.toml")));
                source.is_ok_and(|it| {
                    it.trials()
                        .is_ok_and(|all| all.iter().any(|it| it.name == *name))
                })
            };
            ensure!(
                homes.clone().chain(list.parent()).any(has_it),
                "the known failure `{}` in {} names the scenario `{name}`, and there is no such trial",
                failure.id,
                list.display()
            );
        }
        Ok(())
    }

    /// Soaks are asked for by their tag, or by an argument that names nothing else.
    fn take_unwanted_soaks(&self, trials: &mut Vec<Trial>) -> Vec<Trial> {
        let is_soak = |trial: &Trial| trial.scenario.has_tag(SOAK);
        let by_tag = self
            .tags
            .iter()
            .any(|tag| tag.trim().eq_ignore_ascii_case(SOAK));
        let wanted = by_tag || trials.iter().all(is_soak);
        let unwanted = trials.extract_if(.., |trial| !wanted && is_soak(trial));
        unwanted.collect()
    }

    fn keep_tagged(&self, trials: &mut Vec<Trial>) -> Result<()> {
        let wanted = || self.tags.iter().map(|tag| tag.trim());
        if let Some(tag) = wanted().find(|tag| !trials.iter().any(|t| t.scenario.has_tag(tag))) {
            let in_use: BTreeSet<_> = trials.iter().flat_map(|t| &t.scenario.tags).collect();
            bail!(UnknownWord::new("tag", tag, &Vec::from_iter(in_use)));
        }
        if !self.tags.is_empty() {
            trials.retain(|trial| wanted().any(|tag| trial.scenario.has_tag(tag)));
        }
        Ok(())
    }
}

/// The trials that one argument names: a path if there is one, else a built-in scenario or topic.
pub(crate) fn load(argument: &Path) -> Result<Vec<Trial>> {
    if argument.exists() {
        return expand(
            files(argument)?
                .iter()
                .map(ScenarioFile::read)
                .collect::<Result<Vec<_>>>()?,
        );
    }
    let text = argument.to_string_lossy();
    // One combination of a matrix, as in `sizes[order=reverse]`.
    if let Some((whole, label)) = text
        .strip_suffix(']')
        .and_then(|text| text.rsplit_once('['))
    {
        let mut trials = load(Path::new(whole))?;
        let names: Vec<_> = trials.iter().map(|trial| trial.name.clone()).collect();
        trials.retain(|trial| trial.name.ends_with(&format!("[{label}]")));
        ensure!(!trials.is_empty(), UnknownWord::new("trial", &text, &names));
        return Ok(trials);
    }

    let name = text.trim_end_matches('/').to_lowercase();
    let trials = expand(built_in_scenarios().filter(|s| Path::new(&s.name).starts_with(&name)))?;
    if trials.is_empty() || name.is_empty() {
        let names: Vec<_> = built_in_scenarios().map(|source| source.name).collect();
        let advice = match nearest(&name, &names) {
            Some(near) => format!("did you mean `{near}`?"),
            None => "`hsa-stress list` names those".to_owned(),
        };
        bail!("`{text}` is not a file, a folder or a built-in scenario; {advice}");
    }
    Ok(trials)
}

fn expand(sources: impl IntoIterator<Item = Source>) -> Result<Vec<Trial>> {
    let mut trials = Vec::new();
    for source in sources {
        trials.extend(source.trials()?);
    }
    Ok(trials)
}

/// Results are keyed by name, so files that share one go by their paths instead.
fn tell_namesakes_apart(trials: &mut [Trial]) {
    let mut uses: HashMap<String, usize> = HashMap::new();
    for trial in &*trials {
        *uses.entry(trial.name.clone()).or_default() += 1;
    }
    for trial in trials.iter_mut().filter(|trial| uses[&trial.name] > 1) {
        let Source { name, argument, .. } = &*trial.source;
        trial.name.replace_range(..name.len(), argument);
    }
}

fn built_in(is_scenario: bool) -> impl Iterator<Item = Source> {
    SCENARIO_FILES.iter().filter_map(move |&(file, text)| {
        let name = file.strip_prefix("scenarios/")?.strip_suffix(".toml")?;
        (file.ends_with(KNOWN_FAILURES_FILE) != is_scenario).then(|| Source {
            file: file.to_owned(),
            ..Source::new(name, text)
        })
    })
}

fn built_in_scenarios() -> impl Iterator<Item = Source> {
    built_in(true)
}

/// The built-in list of known failures.
pub(crate) fn built_in_known_failures() -> Source {
    let list = built_in(false).next();
    list.expect("build.rs embeds the list with the scenarios")
}

/// What `--known-failures` asks for: the built-in list, a file, or `none`.
pub(crate) fn known_failures(choice: Option<&Path>) -> Result<KnownFailures> {
    let mut known = KnownFailures::parse(&match choice {
        None => built_in_known_failures(),
        Some(word) if word.as_os_str().eq_ignore_ascii_case("none") => {
            return Ok(KnownFailures::default());
        }
        Some(path) => Source::read("known-failures", path)?,
    })?;
    if known.extends_built_in() {
        known.append(known_failures(None)?);
    }
    Ok(known)
}

fn parse_shard(text: &str) -> Result<Shard> {
    let parse = || {
        let (index, count) = text.split_once('/')?;
        let (index, count) = (index.trim().parse().ok()?, count.trim().parse().ok()?);
        (1..=count)
            .contains(&index)
            .then_some(Shard { index, count })
    };
    parse().context("expected I/N with I from 1 to N, such as 2/4")
}
