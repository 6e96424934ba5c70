//! Requests in a batch, each of which may ask for several answers.

use std::collections::BTreeMap;

use isobit_core::{Error, Result};

use crate::{Batch, Completion, Request, Response};

/// One of a request's answers, while it is in a [`Batch`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// Its number in the batch.
    pub number: usize,
    /// The request for this answer alone.
    pub request: Request,
    note: Option<String>,
}

impl Choice {
    /// Its response, from what the batch has under its number.
    pub fn response(&self, completion: &Completion) -> Response {
        Response::new(completion, &self.request, self.note.clone())
    }
}

impl Batch {
    /// Adds each of a request's `n` answers, or after an error, none. With `hash`, each step's logits are hashed.
    pub fn add_request(&mut self, request: &Request, hash: bool) -> Result<Vec<Choice>> {
        let prompt = request.encode(self.model())?;
        let mut choices: Vec<Choice> = Vec::new();
        // Choices differ only in their draws, so if any is wrong, the first is.
        for request in request.choices()? {
            let first = choices.first().and_then(|first| self.completion(first.number));
            let options = request.options().hash(hash);
            let completion = Completion::like(first, self.model(), &prompt.tokens, &options)?;
            let number = self.add_completion(completion);
            choices.push(Choice { number, request, note: prompt.note.clone() });
        }
        Ok(choices)
    }

    /// Answers requests in an empty batch, with hashes, and gives what `finish` makes of each answer, in order. Every
    /// prompt is checked before any runs. After an error, the batch may not be empty.
    #[doc(hidden)]
    pub fn respond<T>(
        &mut self,
        requests: &[Request],
        mut finish: impl FnMut(&Choice, &Completion) -> Result<T>,
    ) -> Result<Vec<T>> {
        let about = |number| move |error| Self::about_request(error, number, requests.len());
        // The first is checked as it is added.
        for (number, request) in requests.iter().enumerate().skip(1) {
            isobit_core::interrupt::poll()?;
            let prompt = request.encode(self.model()).map_err(about(number))?;
            self.model().check_prompt(&prompt.tokens).map_err(about(number))?;
        }

        let mut waiting = requests.iter().enumerate();
        let mut running = BTreeMap::new();
        let mut answers = BTreeMap::new();
        loop {
            while running.len() < self.width()
                && let Some((number, request)) = waiting.next()
            {
                for choice in self.add_request(request, true).map_err(about(number))? {
                    running.insert(choice.number, (number, choice));
                }
            }
            if running.is_empty() {
                return Ok(answers.into_values().collect());
            }
            for (place, token) in self.step() {
                token.map_err(about(running[&place].0))?;
            }
            let has_ended =
                |place: &usize| self.completion(*place).is_some_and(|own| own.stop().is_some());
            for place in Vec::from_iter(running.keys().copied().filter(has_ended)) {
                if let Some(((_, choice), completion)) =
                    running.remove(&place).zip(self.remove(place))
                {
                    answers.insert(place, finish(&choice, &completion)?);
                }
            }
        }
    }

    /// Says which of `count` requests an error is about, if there are several.
    #[doc(hidden)]
    pub fn about_request(error: Error, number: usize, count: usize) -> Error {
        if count > 1 { error.about(format_args!("prompt {number}")) } else { error }
    }
}
