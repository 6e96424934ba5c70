//! Ctrl-C and the other signals that ask the command to stop.

use isobit::internal::files::{Interruption, clean_up};
use parking_lot::{Mutex, MutexGuard};

use crate::output;

pub(crate) const SIGTERM: i32 = 15;

/// What the next signal does.
#[derive(Clone, Copy)]
enum Mode {
    Stop,
    /// It shows this note, and waits to be [taken](Deferral::take).
    Defer(&'static str),
    /// This one is waiting, so another stops the command.
    Waiting(i32),
}

fn mode() -> MutexGuard<'static, Mode> {
    static MODE: Mutex<Mode> = Mutex::new(Mode::Stop);
    MODE.lock()
}

/// From now on, those signals remove unfinished files before they end the process.
#[cfg(unix)]
pub(crate) fn watch() {
    use libc::{SIGHUP, SIGINT, SIGXFSZ};

    // One that the parent ignores, as `nohup` does, stays ignored.
    let is_heeded = |&signal: &i32| {
        // SAFETY: zeros are a valid action, and with no new one the call only reads the old.
        unsafe {
            let mut old: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut old) == 0
                && old.sa_sigaction != libc::SIG_IGN
        }
    };
    // SAFETY: no handler is involved. A write past the limit on a file's size then fails, as on a full disk.
    unsafe { libc::signal(SIGXFSZ, libc::SIG_IGN) };
    let Ok(mut signals) = signal_hook::iterator::Signals::new([0; 0]) else { return };
    let handle = signals.handle();
    let watcher = std::thread::Builder::new().spawn(move || signals.forever().for_each(receive));
    // With no thread to take them, signals keep their usual effect.
    for signal in [SIGINT, SIGTERM, SIGHUP].into_iter().filter(is_heeded) {
        let _ = watcher.is_ok() && handle.add_signal(signal).is_ok();
    }
}

#[cfg(not(unix))]
pub(crate) fn watch() {}

#[cfg_attr(not(unix), allow(dead_code))]
fn receive(signal: i32) {
    let mut mode = mode();
    let Mode::Defer(note) = *mode else { stop(signal) };
    *mode = Mode::Waiting(signal);
    // Stderr may be a pipe that nobody reads, which must not hold up the next signal.
    let _ = std::thread::Builder::new().spawn(move || output::note(note));
}

/// Ends as the signal would have, so that a shell script stops too.
pub(crate) fn stop(signal: i32) -> ! {
    const SIGINT: i32 = 2;
    clean_up(if signal == SIGINT { Interruption::Cancelled } else { Interruption::Terminated });
    #[cfg(unix)]
    let _ = signal_hook::low_level::emulate_default_handler(signal);
    std::process::exit(128 + signal)
}

/// While this lasts, one signal is held back, so that work can be saved.
pub(crate) struct Deferral(());

impl Deferral {
    /// `note` is shown when the signal comes.
    pub(crate) fn new(note: &'static str) -> Self {
        *mode() = Mode::Defer(note);
        Self(())
    }

    pub(crate) fn is_waiting(&self) -> bool {
        matches!(*mode(), Mode::Waiting(_))
    }

    /// The signal, if one came. The caller must [`stop`] with it.
    pub(crate) fn take(self) -> Option<i32> {
        match std::mem::replace(&mut *mode(), Mode::Stop) {
            Mode::Waiting(signal) => Some(signal),
            _ => None,
        }
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        *mode() = Mode::Stop;
    }
}
