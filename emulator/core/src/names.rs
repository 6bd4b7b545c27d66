//! Looking up names as people type them.

/// A name that is not among the valid ones.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("unknown {what} `{}`; the nearest is `{nearest}`", given.escape_debug())]
pub struct UnknownName {
    what: &'static str,
    given: String,
    nearest: &'static str,
}

/// Folds away letter case, surrounding space, and the choice between `_` and `-`.
pub(crate) fn fold(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace('_', "-")
}

/// Finds `given` among `choices`, which are each a `what`.
pub(crate) fn choose<T>(
    what: &'static str,
    given: &str,
    choices: impl IntoIterator<Item = (&'static str, T)>,
) -> Result<T, UnknownName> {
    let given: String = given.chars().take(64).collect();
    let folded = fold(&given);
    let mut nearest = ("", -1.0);
    for (name, value) in choices {
        let candidate = fold(name);
        if candidate == folded {
            return Ok(value);
        }
        let likeness = strsim::jaro_winkler(&candidate, &folded);
        if likeness > nearest.1 {
            nearest = (name, likeness);
        }
    }
    Err(UnknownName {
        what,
        given,
        nearest: nearest.0,
    })
}
