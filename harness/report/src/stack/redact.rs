//! Takes the user's and the host's names out of text that is meant to be published.

/// Names that identify nobody, and that mean something else in a kernel's command line.
const COMMON: [&str; 3] = ["", "root", "localhost"];

/// The names to hide, each with what stands in for it.
pub(crate) struct Redactor(Vec<(String, &'static str)>);

impl Redactor {
    /// For this user on this host.
    pub fn current() -> Self {
        let variable = |name| std::env::var(name).unwrap_or_default();
        let system = rustix::system::uname();
        let users = [variable("USER"), variable("LOGNAME"), account_name()];
        let host = system.nodename().to_string_lossy();
        Self::new(&variable("HOME"), &users, &host)
    }

    pub(super) fn new(home: &str, users: &[String], host: &str) -> Self {
        let short_host = host.split('.').next().unwrap_or(host);
        let mut names = vec![(home.trim_end_matches('/').to_owned(), "~")];
        // A volume group named after the host doubles its hyphens in `root=/dev/mapper/...`.
        let doubled = short_host.replace('-', "--");
        names.extend([host, short_host, &doubled].map(|host| (host.to_owned(), "HOST")));
        names.extend(users.iter().map(|user| (user.clone(), "USER")));
        names.retain(|(name, _)| !COMMON.contains(&name.as_str()));
        Self(names)
    }

    /// Redacts a word only if it is a path, so that a host called `radeon` renames no profile.
    pub fn redact_path(&self, word: &str) -> String {
        if word.contains('/') {
            self.redact(word)
        } else {
            word.to_owned()
        }
    }

    /// Replaces each name wherever it is not part of a longer word.
    pub fn redact(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for (name, placeholder) in &self.0 {
            let (mut redacted, mut copied) = (String::new(), 0);
            for (start, _) in text.match_indices(name.as_str()) {
                let end = start + name.len();
                if !text[..start].ends_with(char::is_alphanumeric)
                    && !text[end..].starts_with(char::is_alphanumeric)
                {
                    redacted.extend([&text[copied..start], placeholder]);
                    copied = end;
                }
            }
            text = redacted + &text[copied..];
        }
        text
    }
}

/// The name of this process's account, which batch jobs often leave out of the environment.
fn account_name() -> String {
    let id = rustix::process::getuid().as_raw().to_string();
    let accounts = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let is_own = |line: &&str| line.split(':').nth(2) == Some(&id);
    let own = accounts.lines().find(is_own).unwrap_or_default();
    own.split(':').next().unwrap_or_default().to_owned()
}
