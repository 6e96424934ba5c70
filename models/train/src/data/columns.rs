//! Guessing from its name what a record's unread field is for.
//!
//! A field that only describes the record can be passed over. Passing over any other would silently change what is
//! learnt.

/// A name with any of these words says how something is scored.
const SCORING_WORDS: [&str; 7] = ["kto", "mask", "masks", "loss", "weight", "weights", "trainable"];

/// A name that ends with one of these words holds a judgement of the example.
const JUDGEMENT_ENDINGS: [&str; 6] =
    ["label", "labels", "reward", "advantage", "advantages", "rejected"];

/// These fields describe how several examples are packed into one record.
const PACKING_NAMES: [&str; 3] = ["position_ids", "seq_lengths", "cu_seqlens"];

/// A name that ends with one of these words holds part of an example.
#[rustfmt::skip]
const CONTENT_ENDINGS: [&str; 40] = [
    "text", "content", "prompt", "completion", "instruction", "input", "inputs", "output", "outputs", "question",
    "answer", "response", "query", "context", "target", "system", "history", "message", "messages", "conversation",
    "conversations", "chosen", "tools", "functions", "call", "calls", "documents", "reasoning", "thinking", "kwargs",
    "template", "image", "images", "audio", "audios", "video", "videos", "prefix", "suffix", "solution",
];

#[derive(PartialEq)]
pub(super) enum ColumnKind {
    /// The field says what is scored, or how much.
    Scoring,
    /// The field holds part of an example.
    Content,
    /// The field only describes the record, as `id` or `source` does.
    Metadata,
}

impl ColumnKind {
    pub(super) fn of(name: &str) -> Self {
        let name = snake_case(name);
        let words: Vec<&str> = name.split(|c: char| !c.is_alphanumeric()).collect();
        let ends_with = |endings: &[&str]| words.last().is_some_and(|word| endings.contains(word));
        if PACKING_NAMES.contains(&name.as_str())
            || words.first() == Some(&"train")
            || words.iter().any(|word| SCORING_WORDS.contains(word))
            || ends_with(&JUDGEMENT_ENDINGS)
        {
            Self::Scoring
        } else if ends_with(&CONTENT_ENDINGS) && name != "parallel_tool_calls" {
            Self::Content
        } else {
            Self::Metadata
        }
    }
}

fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    let mut previous = '_';
    for c in name.chars() {
        if c.is_uppercase() && previous.is_lowercase() {
            snake.push('_');
        }
        snake.extend(c.to_lowercase());
        previous = c;
    }
    snake
}
