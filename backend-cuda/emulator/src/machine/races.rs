//! Races in global memory within one launch.
//!
//! Nothing orders two blocks, and only a barrier orders two threads of a block. So two accesses of a word race if one
//! of them writes, and they are by different blocks, or by different threads in one [phase](super::shared).

const PAGE_WORDS: usize = 256;
/// Stands for two or more threads.
const SEVERAL: u16 = u16::MAX;

/// Where a launch has got to. Phases count from 1, on across blocks.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    pub(super) phase: u32,
    pub(super) first_phase_of_block: u32,
}

/// The latest access of one kind to a word, unless an earlier block made one.
#[derive(Clone, Copy, Default)]
struct Access {
    /// 0 if there has been none.
    phase: u32,
    thread: u16,
}

impl Access {
    #[inline(always)]
    fn is_by_another_block(self, now: Clock) -> bool {
        self.phase != 0 && self.phase < now.first_phase_of_block
    }

    /// Who made this access, if nothing orders it before one by `thread`.
    #[inline(always)]
    fn rival(self, thread: u16, now: Clock) -> Option<&'static str> {
        if self.is_by_another_block(now) {
            return Some("another block");
        }
        (self.phase == now.phase && self.thread != thread)
            .then_some("another thread, with no barrier between")
    }
}

#[derive(Clone, Copy, Default)]
struct Word {
    read: Access,
    write: Access,
}

/// The kind of a race, and who made the earlier access.
pub(super) type Race = (&'static str, &'static str);

/// The accesses of each word of an allocation. It is paged because a small launch may touch a little of a huge one.
#[derive(Default)]
pub(super) struct Races {
    pages: Vec<Option<Box<[Word; PAGE_WORDS]>>>,
}

impl Races {
    #[inline(always)]
    pub(super) fn read(&mut self, index: usize, thread: u16, now: Clock) -> Result<(), Race> {
        let word = self.word(index);
        if let Some(rival) = word.write.rival(thread, now) {
            return Err(("read after a write", rival));
        }
        if !word.read.is_by_another_block(now) {
            let thread = if word.read.rival(thread, now).is_some() { SEVERAL } else { thread };
            word.read = Access { phase: now.phase, thread };
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn write(&mut self, index: usize, thread: u16, now: Clock) -> Result<(), Race> {
        let word = self.word(index);
        if let Some(rival) = word.write.rival(thread, now) {
            return Err(("write after a write", rival));
        }
        if let Some(rival) = word.read.rival(thread, now) {
            return Err(("write after a read", rival));
        }
        word.write = Access { phase: now.phase, thread };
        Ok(())
    }

    #[inline(always)]
    fn word(&mut self, index: usize) -> &mut Word {
        let page = index / PAGE_WORDS;
        if page >= self.pages.len() {
            self.pages.resize_with(page + 1, || None);
        }
        let page = self.pages[page].get_or_insert_with(|| Box::new([Word::default(); PAGE_WORDS]));
        &mut page[index % PAGE_WORDS]
    }
}
