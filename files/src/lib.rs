//! Files that appear whole or not at all, whatever stops the writing.
//!
//! | Module | Job |
//! |---|---|
//! | `drafts` | Writing under other names, and then renaming all together |
//! | `temporary` | What must not outlast the process, and removing it |

mod drafts;
mod temporary;

pub use drafts::{Drafts, expect_writable, is_stream, write};
pub use temporary::{NewFolder, Temporary, abandon};
