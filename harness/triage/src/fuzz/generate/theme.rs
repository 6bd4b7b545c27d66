//! What a case is mainly about. Themes differ tenfold in cost, so each gets a fixed share of cases.

/// What a case has, beside the moves that any may make.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Theme {
    /// Nothing: it tries many different steps, each once or a few times.
    Plain,
    /// Several styles in turn, each followed by loops that take allocators through many states. It
    /// has no restart, no failing driver and no racing retains or imports, whose known defects would
    /// have it run again.
    Long,
    /// Calls on objects and ranges that they are not meant for.
    WrongArguments,
    /// Other processes.
    Processes,
    /// IPC handles, often with other processes.
    Ipc,
}

/// Each theme, and how many of every [`PERIOD`] seeds have it.
const SHARES: [(Theme, u64); 5] = [
    (Theme::Plain, 5),
    (Theme::Long, 10),
    (Theme::WrongArguments, 2),
    (Theme::Processes, 1),
    (Theme::Ipc, 2),
];
const PERIOD: u64 = 20;

impl Theme {
    pub fn of(seed: u64) -> Self {
        let each = |&(theme, share)| (0..share).map(move |_| theme);
        let mut all = SHARES.iter().flat_map(each);
        all.nth((seed % PERIOD) as usize)
            .expect("the shares add up to the period")
    }

    /// A seed near `seed` that has this theme.
    pub fn near(self, seed: u64) -> u64 {
        let mut all = seed - seed % PERIOD..;
        all.find(|&it| Self::of(it) == self)
            .expect("every theme has a share")
    }
}
