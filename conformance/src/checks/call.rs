//! One kernel on a call of a user's graph: one program, stepped through the call's series of examples.

use std::cell::{OnceCell, RefCell};

use isobit_core::{FloatFormat, Grade, Kernel, Precision, Result, Tensor};
use isobit_runtime::{Device, Guards, Instance};

use super::kernel::{FIRST_RUN, SECOND_RUN, audited, compile, step};
use super::layouts::Layouts;
use super::{Miss, Trial, Verdict, expect_bits, expect_elements_within};
use crate::Failure;
use crate::example::sole_call;
use crate::oracle::Excerpt;
use crate::user_call::{Round, UserCall};

/// Up to this many operations, every element's interval is computed.
const WHOLE_INTERVALS: f64 = (1 << 24) as f64;

/// A user's call, and its examples once they are needed. Several kernels can share the reference's answers.
pub(crate) struct CallTrial<'a> {
    pub(crate) user_call: &'a UserCall,
    reference: &'a Device,
    seed: u64,
    every_kind: bool,
    series: OnceCell<Result<Vec<RoundTrial<'a>>>>,
    sparse: OnceCell<Result<Vec<RoundTrial<'a>>>>,
    /// The name of the round that ran last.
    latest: RefCell<String>,
}

struct RoundTrial<'a> {
    name: String,
    is_essential: bool,
    trial: Trial<'a>,
}

impl<'a> CallTrial<'a> {
    pub(crate) fn new(
        user_call: &'a UserCall,
        reference: &'a Device,
        seed: u64,
        every_kind: bool,
    ) -> Self {
        Self {
            user_call,
            reference,
            seed,
            every_kind,
            series: OnceCell::new(),
            sparse: OnceCell::new(),
            latest: RefCell::default(),
        }
    }

    /// Checks a kernel on `device`.
    ///
    /// `shortcut` is a fast exact device. Where a kernel has its bits, the reference is not asked.
    pub(crate) fn check(
        &self,
        kernel: &dyn Kernel,
        device: &Device,
        shortcut: Option<&Device>,
        layouts: &mut Layouts,
    ) -> Verdict {
        let series = self
            .series
            .get_or_init(|| self.trials(self.user_call.series(self.seed, self.every_kind)?));
        let series = series.as_ref().map_err(Clone::clone)?;
        let Grade::Bounded(precision) = kernel.grade() else {
            return self.run(kernel, device, shortcut, series.iter().collect(), layouts);
        };
        // Intervals cost far more than bits.
        let affordable = series.iter().filter(|round| round.is_essential || self.every_kind);
        self.run(kernel, device, shortcut, affordable.collect(), layouts)?;
        if is_narrow(precision) {
            let sparse = self.sparse.get_or_init(|| self.trials(self.user_call.sparse(self.seed)?));
            let sparse = sparse.as_ref().map_err(Clone::clone)?;
            self.run(kernel, device, shortcut, sparse.iter().collect(), layouts)?;
        }
        Ok(())
    }

    /// The failure that [`Self::check`] has just given, without its operands.
    pub(crate) fn bare_failure(&self, check: &str, detail: String, replay: String) -> Failure {
        Failure {
            call: Some(self.user_call.call.to_string()),
            ..Failure::new("", check, detail, replay)
        }
    }

    /// The same with its operands, unless they are too large to pass between processes.
    pub(crate) fn failure(&self, check: &str, detail: String, replay: String) -> Failure {
        const LARGEST: usize = 1 << 22;
        let failure = self.bare_failure(check, detail, replay);
        let mut rounds =
            [&self.series, &self.sparse].into_iter().filter_map(OnceCell::get).flatten().flatten();
        match rounds.find(|round| round.name == *self.latest.borrow()) {
            Some(round) if round.trial.size() <= LARGEST => failure.with_operands(&round.trial),
            _ => failure,
        }
    }

    /// Steps a kernel through rounds that share their constants.
    fn run(
        &self,
        kernel: &dyn Kernel,
        device: &Device,
        shortcut: Option<&Device>,
        rounds: Vec<&RoundTrial<'_>>,
        layouts: &mut Layouts,
    ) -> Verdict {
        let Some(first) = rounds.first().map(|round| &round.trial) else { return Ok(()) };
        let program = compile(kernel, device, &first.graph, Guards::Bytes)?;
        layouts.check(kernel, program.plan())?;
        let mut subject = program.instance()?;
        let mut oracle = match shortcut {
            Some(shortcut) => Some(shortcut.compile(&first.graph)?.instance()?),
            None => None,
        };

        let mut previous = None;
        for (number, round) in rounds.iter().enumerate() {
            let trial = &round.trial;
            self.latest.replace(round.name.clone());
            let mut check = || {
                feed_changes(&mut subject, trial, previous)?;
                // An audit reads every operand back, which costs more than a step of a large call.
                let got = match [FIRST_RUN, SECOND_RUN].get(number) {
                    Some(&audit) => audited(&mut subject, audit)?,
                    None => step(&mut subject)?,
                };
                let Some(oracle) = &mut oracle else {
                    return judge(trial, kernel.grade(), &got, trial.expected()?);
                };
                feed_changes(oracle, trial, previous)?;
                let exact = step(oracle)?;
                let is_bounded = kernel.grade() != Grade::Exact;
                let exact = if is_bounded || got == exact { &exact } else { trial.expected()? };
                judge(trial, kernel.grade(), &got, exact)
            };
            check().map_err(|miss: Miss| miss.during(format_args!("on {} data", round.name)))?;
            previous = Some(trial);
        }
        Ok(())
    }

    fn trials(&self, rounds: Vec<Round>) -> Result<Vec<RoundTrial<'a>>> {
        let mut trials = Vec::new();
        for Round { name, example, is_essential } in rounds {
            let trial = Trial::new(self.reference, self.user_call.call.op(), example)?;
            trials.push(RoundTrial { name, is_essential, trial });
        }
        Ok(trials)
    }
}

/// Whether the bound of a long sum of ordinary values allows almost anything.
fn is_narrow(precision: Precision) -> bool {
    [precision.input, precision.accumulator] != [FloatFormat::F32; 2]
}

/// Sets the inputs that are not the very tensors of the previous round.
fn feed_changes(
    instance: &mut Instance,
    trial: &Trial<'_>,
    previous: Option<&Trial<'_>>,
) -> Result<()> {
    let mut earlier = previous.into_iter().flat_map(|previous| previous.example.feeds());
    for (name, tensor) in trial.example.feeds() {
        if !earlier.next().is_some_and(|(_, earlier)| std::ptr::eq(earlier.bytes(), tensor.bytes()))
        {
            instance.set(&name, tensor)?;
        }
    }
    Ok(())
}

/// Judges outputs at a user's sizes, where the interval of every element of a product would take minutes.
pub(crate) fn judge(trial: &Trial<'_>, grade: Grade, got: &[Tensor], exact: &[Tensor]) -> Verdict {
    let Grade::Bounded(precision) = grade else { return expect_bits("bits", got, exact) };
    if got == exact {
        return Ok(());
    }
    let excerpt = match sole_call(&trial.graph, trial.op.name()) {
        Some(call) if trial.operations() > WHOLE_INTERVALS => {
            Excerpt::of_worst(call, &trial.example, &got[0], &exact[0])?
        }
        _ => None,
    };
    let Some(excerpt) = excerpt else { return trial.judge(grade, "bits", got) };
    let enclosures =
        Trial::new(trial.reference, trial.op, excerpt.example)?.enclosures(precision)?;
    let allowed = excerpt.elements.into_iter().zip(enclosures[0].iter().copied());
    expect_elements_within(0, got, exact, allowed)
}
