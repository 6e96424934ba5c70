//! Which of a record's other fields can be passed over, and which would change what is learnt.

/// A name with any of these words says how something is scored.
const SCORING: [&str; 7] = ["kto", "mask", "masks", "loss", "weight", "weights", "trainable"];

/// So does a name that ends with one of these.
const JUDGEMENTS: [&str; 6] = ["label", "labels", "reward", "advantage", "advantages", "rejected"];

/// These describe how examples are packed into one record.
const PACKING: [&str; 3] = ["position_ids", "seq_lengths", "cu_seqlens"];

/// A name that ends with one of these holds part of an example.
#[rustfmt::skip]
const PARTS: [&str; 40] = [
    "text", "content", "prompt", "completion", "instruction", "input", "inputs", "output", "outputs", "question",
    "answer", "response", "query", "context", "target", "system", "history", "message", "messages", "conversation",
    "conversations", "chosen", "tools", "functions", "call", "calls", "documents", "reasoning", "thinking", "kwargs",
    "template", "image", "images", "audio", "audios", "video", "videos", "prefix", "suffix", "solution",
];

#[derive(PartialEq)]
pub(crate) enum Column {
    /// It says what is scored, or how much.
    Scoring,
    /// It holds part of an example.
    Part,
    /// It only describes the record, as `id` or `source` does.
    Description,
}

impl Column {
    pub(crate) fn named(name: &str) -> Self {
        let name = snake_case(name);
        let words: Vec<&str> = name.split(|c: char| !c.is_alphanumeric()).collect();
        let ends_with = |known: &[&str]| words.last().is_some_and(|word| known.contains(word));
        if PACKING.contains(&&*name)
            || words.first() == Some(&"train")
            || words.iter().any(|word| SCORING.contains(word))
            || ends_with(&JUDGEMENTS)
        {
            Self::Scoring
        } else if ends_with(&PARTS) && name != "parallel_tool_calls" {
            Self::Part
        } else {
            Self::Description
        }
    }
}

fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    let mut last = '_';
    for c in name.chars() {
        if c.is_uppercase() && last.is_lowercase() {
            snake.push('_');
        }
        snake.extend(c.to_lowercase());
        last = c;
    }
    snake
}
