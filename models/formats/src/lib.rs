//! The files that hold tensors and models, and safe ways to read and write any file. Nothing here needs a device.
//!
//! | Module | Job |
//! |---|---|
//! | [`safetensors`], [`gguf`], `npy`, `npz` | Files of tensors. The last two need features of those names |
//! | [`folder`] | A Hugging Face model folder |
//! | [`text`], [`json`], `config_map` | Text and JSON as users write them |
//! | `read` | Reading a whole file, up to a limit, and listing a folder |
//! | `data_file`, `file_stamp` | Reading a large file that must not change meanwhile |
//! | `transaction`, `cleanup`, `lock` | Writing files whole, leaving nothing behind, and locking a folder |
//! | [`output`], `protected` | Keeping an output from replacing an input, a model or a checkpoint |

mod cleanup;
mod config_map;
mod data_file;
mod file_stamp;
pub mod folder;
pub mod gguf;
pub mod json;
mod lock;
#[cfg(feature = "npy")]
pub mod npy;
#[cfg(feature = "npz")]
pub mod npz;
pub mod output;
mod protected;
mod read;
pub mod safetensors;
pub mod text;
mod transaction;

pub use cleanup::{Interruption, Temporary, clean_up, remove_if_cancelled};
pub use config_map::ConfigMap;
pub use data_file::DataFile;
pub use lock::FolderLock;
pub use read::{list_folder, open_regular, read, read_up_to};
pub use transaction::{Transaction, expect_writable, is_stream, remove, write};
