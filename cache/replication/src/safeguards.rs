//! The steps of the protocol that only a fault or a race makes necessary. The simulation leaves out
//! each in turn, to show that it is needed and that the simulation would notice.

macro_rules! safeguards {
    ($($name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Safeguard {
            $($name,)*
        }

        #[cfg(test)]
        pub const ALL: &[Safeguard] = &[$(Safeguard::$name,)*];
    };
}

safeguards! {
    SaveOwnChanges,
    SaveOthersChanges,
    DropBeforeSaving,
    DropWhatIsInDoubt,
    CatchUpBeforeReading,
    CatchUpAfterPause,
    CatchUpWithCaller,
    CatchUpWithGreeter,
    CatchUpWithForgetter,
    ScreenCopies,
    ObserveClocks,
    TellOtherViews,
    TellLocalReaders,
    TellLeasedReaders,
    OutwaitLeases,
    Relay,
    ReadFromHalf,
    WriteToMajority,
    AwaitCommit,
    RecheckStrays,
    FlushBeforeRelease,
    RefillAfterLoss,
    ReportLossToEachWriter,
}

#[cfg(test)]
thread_local! {
    pub static LEFT_OUT: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}

impl Safeguard {
    #[cfg(not(test))]
    pub const fn applies(self) -> bool {
        true
    }

    #[cfg(test)]
    pub fn applies(self) -> bool {
        LEFT_OUT.get() != Some(self)
    }
}
