//! Which tokens each page of a KV cache holds, and which sequences use it.
//!
//! Pages form a tree, in which a page's parent holds the tokens before its own. Sequences that start alike share full pages.
//! A page that is still filling has one user, so another sequence takes a copy of it. A page that nobody uses is *idle*:
//! it stays in the tree until its room is needed, and the one that has been idle longest goes first.

use std::collections::{BTreeMap, HashMap};

/// The tokens of one sequence whose keys and values are cached, and its pages.
#[derive(Default)]
pub(crate) struct Sequence {
    /// Only sequences of one scope share pages.
    scope: u64,
    tokens: Vec<u32>,
    /// The tokens that it was opened for.
    prompt_len: usize,
    /// The last ones may be reserved, and still empty.
    pages: Vec<u32>,
}

impl Sequence {
    pub(crate) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(crate) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(crate) fn pages(&self) -> &[u32] {
        &self.pages
    }

    /// The parent of its page number `index`.
    fn parent(&self, index: usize) -> Parent {
        index
            .checked_sub(1)
            .map_or(Parent::Scope(self.scope), |before| Parent::Page(self.pages[before]))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Parent {
    Scope(u64),
    Page(u32),
}

#[derive(Default)]
struct Page {
    tokens: Vec<u32>,
    /// How many of those come before the last token of a prompt, if one ends here.
    prompt_end: Option<usize>,
    /// `None` while it is empty.
    parent: Option<Parent>,
    users: usize,
    /// Its key among the idle pages, while it is one.
    idle_since: u64,
}

impl Page {
    /// Of the first `common` tokens, those up to the end of the page's contents or of its prompt, or else none. A prompt's
    /// last token is never reused, so an end may be one short.
    fn share_to_end(&self, common: usize) -> usize {
        if common + 1 >= self.tokens.len() {
            return common;
        }
        self.prompt_end.filter(|&end| common >= end).unwrap_or(0)
    }
}

/// A copy that must be made on the device before the next step.
#[derive(Clone, Copy)]
pub(crate) struct PageCopy {
    pub(crate) from: u32,
    pub(crate) to: u32,
}

pub(crate) struct PagePool {
    pub(crate) page_len: usize,
    capacity: usize,
    can_copy: bool,
    /// Whether idle pages may fill the pool. Otherwise they are at most as many as were ever in use at once, since on `cpu`
    /// a page takes memory only from its first use.
    pub(crate) fills_with_idle: bool,
    /// Whether part of a page is shared only up to [an end](Page::share_to_end). Otherwise, how much is shared would
    /// confirm a guess at another's prompt token by token.
    pub(crate) shares_only_to_ends: bool,
    /// Those that have ever been used.
    pages: Vec<Page>,
    free: Vec<u32>,
    /// A page has been idle at least as long as its parent, so the first has no children.
    idle: BTreeMap<u64, u32>,
    children: HashMap<Parent, Vec<u32>>,
    clock: u64,
    most_in_use: usize,
    evictions: u64,
}

pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl PagePool {
    pub(crate) fn new(capacity: usize, page_len: usize, can_copy: bool) -> Self {
        Self {
            page_len,
            capacity,
            can_copy,
            fills_with_idle: false,
            shares_only_to_ends: false,
            pages: Vec::new(),
            free: Vec::new(),
            idle: BTreeMap::new(),
            children: HashMap::new(),
            clock: 0,
            most_in_use: 0,
            evictions: 0,
        }
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn in_use(&self) -> usize {
        self.pages.len() - self.free.len() - self.idle.len()
    }

    pub(crate) fn idle(&self) -> usize {
        self.idle.len()
    }

    /// How many idle pages have been taken for other tokens.
    pub(crate) fn evictions(&self) -> u64 {
        self.evictions
    }

    /// A sequence with as much of `prefix` as is cached, and room for `len` tokens, which is more. `None` if there is no
    /// such room.
    pub(crate) fn open(
        &mut self,
        scope: u64,
        prefix: &[u32],
        len: usize,
    ) -> Option<(Sequence, Option<PageCopy>)> {
        let mut sequence = Sequence { scope, prompt_len: len, ..Sequence::default() };
        let mut partial = None;
        for tokens in prefix.chunks(self.page_len) {
            partial = self.closest_child(sequence.parent(sequence.pages.len()), tokens);
            let Some((page, _)) = partial.take_if(|(_, len)| *len == self.page_len) else { break };
            sequence.pages.push(page);
            sequence.tokens.extend(tokens);
        }
        let in_use = sequence.pages.iter().filter(|&&page| self.page(page).users > 0).count();
        if self.in_use() + len.div_ceil(self.page_len) - in_use > self.capacity {
            return None;
        }
        for &page in &sequence.pages {
            self.hold(page);
        }
        let copy = partial.and_then(|(page, shared)| {
            let tokens = &prefix[sequence.len()..][..shared];
            self.continue_from(&mut sequence, page, tokens)
        });
        self.reserve(&mut sequence, len);
        Some((sequence, copy))
    }

    /// How many of `tokens` a sequence could reuse, once another has read all of `prompt`.
    pub(crate) fn would_share(&self, prompt: &[u32], tokens: &[u32]) -> usize {
        let common = common_prefix(prompt, tokens);
        if self.shares_only_to_ends && common + 1 < prompt.len() {
            return common - common % self.page_len;
        }
        common
    }

    /// The child that shares the most with `tokens`, if any shares something, and how much. Of equals, the shortest.
    fn closest_child(&self, parent: Parent, tokens: &[u32]) -> Option<(u32, usize)> {
        let children = self.children.get(&parent)?.iter();
        let shares = children.map(|&child| (child, self.shared(child, tokens)));
        let closeness = |&(child, shared): &(u32, usize)| {
            (shared, std::cmp::Reverse(self.page(child).tokens.len()))
        };
        shares.max_by_key(closeness).filter(|&(_, shared)| shared > 0)
    }

    /// Adds the first `tokens` of a page to a sequence, by taking the page over or by copying it.
    fn continue_from(
        &mut self,
        sequence: &mut Sequence,
        from: u32,
        tokens: &[u32],
    ) -> Option<PageCopy> {
        let is_idle = self.page(from).users == 0;
        let loses_nothing = self.page(from).tokens.len() == tokens.len();
        if is_idle && (loses_nothing || !self.can_copy) {
            self.evict(from);
            let to = self.take_free();
            debug_assert_eq!(to, Some(from));
            sequence.pages.extend(to);
            self.commit(sequence, tokens);
            return None;
        }
        if !self.can_copy {
            return None;
        }
        if is_idle {
            // It has just been of use, so it should be the last to go.
            self.hold(from);
            self.release(from);
        }
        let to = self.allocate()?;
        sequence.pages.push(to);
        self.commit(sequence, tokens);
        (to != from).then_some(PageCopy { from, to })
    }

    /// Gives a sequence room for `len` tokens, and says whether that could be done.
    pub(crate) fn reserve(&mut self, sequence: &mut Sequence, len: usize) -> bool {
        while sequence.pages.len() * self.page_len < len {
            let Some(page) = self.allocate() else { return false };
            sequence.pages.push(page);
        }
        true
    }

    /// Records that the keys and values of `tokens` now follow those of a sequence.
    pub(crate) fn commit(&mut self, sequence: &mut Sequence, tokens: &[u32]) {
        for &token in tokens {
            let index = sequence.len() / self.page_len;
            let number = sequence.pages[index];
            let parent = sequence.parent(index);
            sequence.tokens.push(token);
            let page = &mut self.pages[number as usize];
            if sequence.len() == sequence.prompt_len {
                page.prompt_end = Some(page.tokens.len());
            }
            page.tokens.push(token);
            if page.parent.replace(parent).is_none() {
                self.children.entry(parent).or_default().push(number);
            }
            // Sequences that computed the same page at the same time go on with one of them.
            if page.tokens.len() == self.page_len
                && let Some(equal) = self.sibling_that_covers(number)
            {
                self.hold(equal);
                sequence.pages[index] = equal;
                self.discard(number);
            }
        }
    }

    /// Forgets all but the first `len` tokens of a sequence that shares no page.
    pub(crate) fn truncate(&mut self, sequence: &mut Sequence, len: usize) {
        let len = len.min(sequence.len());
        sequence.tokens.truncate(len);
        for page in sequence.pages.drain(len.div_ceil(self.page_len)..).rev() {
            self.discard(page);
        }
        if let Some(&last) = sequence.pages.last() {
            self.pages[last as usize].tokens.truncate((len - 1) % self.page_len + 1);
        }
    }

    /// Gives up a sequence's pages, and leaves it empty. They can still be found by their tokens.
    pub(crate) fn close(&mut self, sequence: &mut Sequence) {
        sequence.tokens.clear();
        for page in sequence.pages.drain(..).rev() {
            let len = self.page(page).tokens.len();
            if len == 0 || (len < self.page_len && self.sibling_that_covers(page).is_some()) {
                self.discard(page);
            } else {
                self.release(page);
            }
        }
    }

    /// Empties every page that nobody uses.
    pub(crate) fn forget_idle(&mut self) {
        while let Some((_, &page)) = self.idle.first_key_value() {
            self.evict(page);
        }
    }

    fn page(&self, page: u32) -> &Page {
        &self.pages[page as usize]
    }

    /// Another page with the same parent, which would share all of this one's tokens.
    fn sibling_that_covers(&self, number: u32) -> Option<u32> {
        let page = self.page(number);
        let mut siblings = self.children.get(&page.parent?)?.iter().copied();
        siblings
            .find(|&other| other != number && self.shared(other, &page.tokens) == page.tokens.len())
    }

    /// How many of `tokens` a page can give.
    fn shared(&self, number: u32, tokens: &[u32]) -> usize {
        let page = self.page(number);
        let common = common_prefix(&page.tokens, tokens);
        if self.shares_only_to_ends { page.share_to_end(common) } else { common }
    }

    fn hold(&mut self, number: u32) {
        let page = &mut self.pages[number as usize];
        if page.users == 0 {
            self.idle.remove(&page.idle_since);
        }
        page.users += 1;
    }

    fn release(&mut self, number: u32) {
        let page = &mut self.pages[number as usize];
        page.users -= 1;
        if page.users == 0 {
            self.clock += 1;
            page.idle_since = self.clock;
            self.idle.insert(self.clock, number);
        }
    }

    /// An empty page with one user.
    fn allocate(&mut self) -> Option<u32> {
        if self.free.is_empty() {
            let may_grow = self.fills_with_idle || self.idle.len() <= self.most_in_use;
            if self.pages.len() < self.capacity && may_grow {
                self.free.push(self.pages.len() as u32);
                self.pages.push(Page::default());
            } else {
                self.evict(*self.idle.first_key_value()?.1);
                self.evictions += 1;
            }
        }
        self.take_free()
    }

    /// The page that was freed last.
    fn take_free(&mut self) -> Option<u32> {
        let page = self.free.pop()?;
        self.pages[page as usize].users = 1;
        self.most_in_use = self.most_in_use.max(self.in_use());
        Some(page)
    }

    /// Frees an idle page, which has no children: either it is the oldest or not full, or it is a whole context.
    fn evict(&mut self, page: u32) {
        self.hold(page);
        self.discard(page);
    }

    /// Frees a page that has one user and no children.
    fn discard(&mut self, number: u32) {
        let page = std::mem::take(&mut self.pages[number as usize]);
        debug_assert!(page.users == 1 && !self.children.contains_key(&Parent::Page(number)));
        if let Some(parent) = page.parent
            && let Some(siblings) = self.children.get_mut(&parent)
        {
            siblings.retain(|&sibling| sibling != number);
            if siblings.is_empty() {
                self.children.remove(&parent);
            }
        }
        self.free.push(number);
    }
}

#[cfg(test)]
mod tests;
