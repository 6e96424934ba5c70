//! Whether a launch writes what it loads with `ld.global.nc`.

/// Each entry of a page covers 64 words.
const PAGE_ENTRIES: usize = 512;

#[derive(Clone, Copy)]
pub(super) enum Use {
    NonCoherentLoad,
    Store,
}

/// A bit for each [`Use`] of each word of an allocation. It is paged because a small launch may
/// touch a little of a huge allocation.
#[derive(Default)]
pub(super) struct Footprint {
    pages: Vec<Option<Box<[[u64; 2]; PAGE_ENTRIES]>>>,
}

impl Footprint {
    /// Records the use of 1 to 64 words, and gives whether one of them has had the other use.
    #[inline(always)]
    pub(super) fn conflicts(&mut self, kind: Use, first: usize, count: usize) -> bool {
        let (bits, shift) = (u64::MAX >> (64 - count), first % 64);
        self.mark(kind, first / 64, bits << shift)
            || shift + count > 64 && self.mark(kind, first / 64 + 1, bits >> (64 - shift))
    }

    #[inline(always)]
    fn mark(&mut self, kind: Use, entry: usize, bits: u64) -> bool {
        let page = match self.pages.get_mut(entry / PAGE_ENTRIES) {
            Some(Some(page)) => page,
            _ => self.add_page(entry / PAGE_ENTRIES),
        };
        let uses = &mut page[entry % PAGE_ENTRIES];
        uses[kind as usize] |= bits;
        uses[1 - kind as usize] & bits != 0
    }

    #[cold]
    fn add_page(&mut self, index: usize) -> &mut Box<[[u64; 2]; PAGE_ENTRIES]> {
        self.pages.resize_with(self.pages.len().max(index + 1), || None);
        self.pages[index].insert(Box::new([[0; 2]; PAGE_ENTRIES]))
    }
}
