//! Keeps blocking work off the agent's one async thread.

/// Runs `work` on another thread, and passes on its panic.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(done) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The async runtime is shutting down, and this task with it.
        Err(Err(_)) => std::future::pending().await,
    }
}
