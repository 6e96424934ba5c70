//! The other processes of a run, reached through `isobit._workers`.

use std::sync::Arc;

use isobit::train::Workers;
use isobit::{Error, ErrorKind, Result};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::calls::call_back;

struct TorchWorkers {
    link: Py<PyAny>,
    rank: usize,
    count: usize,
    host: String,
}

/// Whether `torchrun` started this process as one of several.
#[pyfunction]
pub(crate) fn is_one_of_several() -> bool {
    isobit::internal::is_one_of_several()
}

pub(crate) fn connect() -> Result<Arc<dyn Workers>> {
    let workers = call("cannot join the other workers", |py| {
        let link = py.import("isobit._workers")?.call_method0("connect")?;
        Ok(TorchWorkers {
            rank: link.getattr("rank")?.extract()?,
            count: link.getattr("count")?.extract()?,
            host: link.getattr("host")?.extract()?,
            link: link.unbind(),
        })
    })?;
    Ok(Arc::new(workers))
}

/// An exception becomes an error, but for Ctrl-C and the like, which stay what they are.
fn call<T>(failure: &str, work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    call_back(|py| match work(py) {
        Err(raised) if raised.is_instance_of::<PyException>(py) => {
            Ok(Err(Error::new(ErrorKind::Unavailable, format!("{failure}: {}", raised.value(py)))))
        }
        other => other.map(Ok),
    })?
}

impl Workers for TorchWorkers {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.count
    }

    fn host(&self) -> String {
        self.host.clone()
    }

    /// The messages are copied, since a transfer that fails may go on using its buffers.
    fn exchange(&self, outgoing: &[&[u8]], incoming: &mut [&mut [u8]]) -> Result<()> {
        call("the run cannot go on", |py| {
            let link = self.link.bind(py);
            let sent: Vec<usize> = outgoing.iter().map(|message| message.len()).collect();
            let received: Vec<usize> = incoming.iter().map(|message| message.len()).collect();
            let (outboxes, inboxes): (Vec<Bound<'_, PyByteArray>>, Vec<Bound<'_, PyByteArray>>) =
                link.call_method1("buffers", (&sent, &received))?.extract()?;
            for (outbox, message) in outboxes.iter().zip(outgoing) {
                // SAFETY: no Python runs during the copy, and no transfer is using the buffer.
                unsafe { outbox.as_bytes_mut()[..message.len()].copy_from_slice(message) };
            }
            link.call_method1("exchange", (&sent, &received))?;
            for (inbox, message) in inboxes.iter().zip(incoming) {
                // SAFETY: as above.
                message.copy_from_slice(unsafe { &inbox.as_bytes()[..message.len()] });
            }
            Ok(())
        })
    }
}
