//! Which of a record's other fields can be passed over, and which would change what is learnt.

/// A name with any of these words says how something is scored.
const SCORING: [&str; 7] = ["mask", "masks", "loss", "weight", "weights", "train", "trainable"];

/// A name that ends with one of these holds part of an example.
#[rustfmt::skip]
const PARTS: [&str; 45] = [
    "text", "content", "prompt", "completion", "instruction", "input", "inputs", "output", "outputs", "question",
    "answer", "response", "query", "context", "target", "system", "history", "messages", "conversation",
    "conversations", "chosen", "rejected", "label", "labels", "reward", "advantage", "advantages", "tools",
    "functions", "call", "calls", "documents", "reasoning", "thinking", "kwargs", "template", "image", "images",
    "audio", "audios", "video", "videos", "prefix", "suffix", "solution",
];

/// These describe how examples are packed into one record.
const PACKING: [&str; 3] = ["position_ids", "seq_lengths", "cu_seqlens"];

/// Whether a field of this name may say what is to be learnt. Others, such as `id` or `source`, only describe a record.
pub(super) fn may_matter(name: &str) -> bool {
    let name = name.to_lowercase();
    let words: Vec<&str> = name.split(|c: char| !c.is_alphanumeric()).collect();
    PACKING.contains(&&*name)
        || words.iter().any(|word| SCORING.contains(word))
        || words.last().is_some_and(|word| PARTS.contains(word))
}
