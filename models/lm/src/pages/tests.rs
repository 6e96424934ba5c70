use isobit_ops::host::Random;

use super::*;

const PAGE_LEN: usize = 4;

/// Stands in for the device. A slot holds what its keys would depend on: the scope, and every token up to its own.
#[derive(Default)]
struct Slots(HashMap<(u32, usize), (u64, Vec<u32>)>);

impl Slots {
    fn extend(&mut self, pool: &mut PagePool, sequence: &mut Sequence, tokens: &[u32]) {
        let whole = [sequence.tokens(), tokens].concat();
        for position in sequence.len()..whole.len() {
            let slot = (sequence.pages[position / PAGE_LEN], position % PAGE_LEN);
            self.0.insert(slot, (sequence.scope, whole[..=position].to_vec()));
        }
        pool.commit(sequence, tokens);
    }

    fn copy(&mut self, PageCopy { from, to }: PageCopy) {
        for offset in 0..PAGE_LEN {
            let contents = self.0.get(&(from, offset)).cloned().unwrap_or_default();
            self.0.insert((to, offset), contents);
        }
    }

    fn check(&self, sequence: &Sequence) {
        for position in 0..sequence.len() {
            let slot = (sequence.pages[position / PAGE_LEN], position % PAGE_LEN);
            assert_eq!(self.0[&slot], (sequence.scope, sequence.tokens[..=position].to_vec()));
        }
    }
}

#[test]
fn every_sequence_reads_its_own_keys_whatever_is_shared_copied_or_evicted() {
    let mut random = Random::new(3, 0);
    let mut pool = PagePool::new(12, PAGE_LEN, true);
    let mut slots = Slots::default();
    let mut open: Vec<Sequence> = Vec::new();
    let mut reused = 0;
    for round in 0..20_000 {
        pool.fills_with_idle = round > 5000;
        pool.shares_only_to_ends = round > 12_000;
        let len = 1 + random.below(14);
        let tokens: Vec<u32> = (0..len).map(|_| u32::from(random.below(6) == 0)).collect();
        let chosen = random.below(open.len());
        match random.below(3) {
            0 => {
                if let Some((sequence, copy)) =
                    pool.open(random.below(2) as u64, &tokens[..len - 1], len)
                {
                    assert!(tokens.starts_with(sequence.tokens()));
                    assert_eq!(sequence.pages.len(), len.div_ceil(PAGE_LEN));
                    copy.into_iter().for_each(|copy| slots.copy(copy));
                    reused += sequence.len();
                    open.push(sequence);
                }
            }
            _ if open.is_empty() => {}
            1 => {
                let sequence = &mut open[chosen];
                if pool.reserve(sequence, sequence.len() + len) {
                    slots.extend(&mut pool, sequence, &tokens);
                }
            }
            _ => pool.close(&mut open.swap_remove(chosen)),
        }
        open.iter().for_each(|sequence| slots.check(sequence));
    }
    open.iter_mut().for_each(|sequence| pool.close(sequence));
    assert_eq!(pool.in_use(), 0);
    assert!(reused > 1000 && pool.evictions() > 1000, "{reused}, {}", pool.evictions());
    pool.forget_idle();
    assert!(pool.children.is_empty());
}

#[test]
fn a_prefix_is_reused_to_the_token_and_only_in_its_scope() {
    let mut pool = PagePool::new(9, PAGE_LEN, true);
    let tokens: Vec<u32> = (0..11).collect();
    let (mut first, _) = pool.open(1, &[], 11).unwrap();
    pool.commit(&mut first, &tokens);

    let (second, copy) = pool.open(1, &tokens[..10], 11).unwrap();
    assert_eq!((second.len(), copy.map(|copy| copy.from)), (10, Some(first.pages[2])));
    assert_eq!(pool.in_use(), 4);
    assert_eq!(pool.open(2, &tokens[..10], 11).unwrap().0.len(), 0);
    assert!(pool.open(3, &[], 9).is_none());
}

#[test]
fn idle_pages_are_no_more_than_were_in_use_unless_they_may_fill_the_pool() {
    for (fills_with_idle, touched) in [(false, 4), (true, 50)] {
        let mut pool = PagePool::new(50, PAGE_LEN, true);
        pool.fills_with_idle = fills_with_idle;
        for token in 0..100 {
            let (mut sequence, _) = pool.open(0, &[], 8).unwrap();
            pool.commit(&mut sequence, &[token; 8]);
            pool.close(&mut sequence);
        }
        assert_eq!(pool.pages.len(), touched);
    }
}

#[test]
fn guesses_that_reach_no_end_see_the_same_whatever_the_secret() {
    let observe = |secret: [u32; 8], is_guarded: bool| {
        let mut pool = PagePool::new(500, 16, true);
        pool.fills_with_idle = true;
        pool.shares_only_to_ends = is_guarded;
        let mut ask = |prompt: &[u32]| {
            let (mut sequence, _) =
                pool.open(0, &prompt[..prompt.len() - 1], prompt.len()).unwrap();
            let reused = sequence.len();
            pool.commit(&mut sequence, &prompt[reused..]);
            pool.close(&mut sequence);
            (reused, pool.idle())
        };
        ask(&secret);
        let mut random = Random::new(5, 0);
        let mut guess = || Vec::from_iter((0..=random.below(6)).map(|_| random.below(3) as u32));
        Vec::from_iter((0..300).map(|_| ask(&guess())))
    };
    let secrets = [[0, 1, 2, 0, 1, 2, 0, 1], [2, 2, 1, 0, 0, 1, 1, 1]];
    assert_eq!(observe(secrets[0], true), observe(secrets[1], true));
    assert_ne!(observe(secrets[0], false), observe(secrets[1], false));
}
