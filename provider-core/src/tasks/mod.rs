//! Scheduling and joining async work.

pub(crate) mod pacer;
pub(crate) mod single_flight;
pub(crate) mod work_queue;

/// Panics if the task did. A component that has lost a task must not keep running as if it were healthy.
pub fn pass_on_panic(ended: Result<(), tokio::task::JoinError>) {
    if let Err(Ok(panic)) = ended.map_err(tokio::task::JoinError::try_into_panic) {
        std::panic::resume_unwind(panic);
    }
}
