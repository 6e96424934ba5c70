//! Files that appear whole or not at all, whatever stops the writing, and reading that has a limit.
//!
//! | Module | Job |
//! |---|---|
//! | `drafts` | Writing under other names, and then renaming all together |
//! | `temporary` | What must not outlast the process, and removing it |
//! | `lock` | Keeping a second process out of a folder |
//! | `read` | Reading a whole file, up to a limit |

mod drafts;
mod lock;
mod read;
mod temporary;

pub use drafts::{Drafts, expect_writable, is_stream, remove, write};
pub use lock::FolderLock;
pub use read::{open_regular, read, read_up_to};
pub use temporary::{NewFolder, Temporary, abandon};
