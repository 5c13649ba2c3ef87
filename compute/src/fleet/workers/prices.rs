//! Keeps the prices and the capacity reservations current. No launch waits for a price.

use std::sync::Arc;
use std::time::Duration;

use provider_core::cloud::{Backoff, CloudError};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::context::Context;
use crate::cost::{DESCRIBE_SPOT_PRICES, GET_PRODUCTS, PriceList};
use crate::fleet::model::Model;

const REFRESH_LIST: Duration = Duration::from_hours(12);
const REFRESH_SPOT: Duration = Duration::from_mins(10);
const REFRESH_RESERVATIONS: Duration = Duration::from_secs(15);
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(10));
const TIME_LIMIT: Duration = Duration::from_mins(5);

pub async fn follow_prices(context: Arc<Context>, source: Arc<dyn PriceList>) {
    let (controller, source) = (&context.controller, &*source);
    tokio::join!(
        refresh(
            GET_PRODUCTS,
            REFRESH_LIST,
            || source.list_prices(),
            |result| {
                controller.update(|model| model.list_prices_read(result));
            }
        ),
        refresh(
            DESCRIBE_SPOT_PRICES,
            REFRESH_SPOT,
            || source.spot_prices(),
            |result| {
                result.into_iter().for_each(|prices| controller.update(|model| model.spot_prices_read(prices)));
            }
        ),
    );
}

async fn refresh<T, F: Future<Output = Result<T, CloudError>>>(
    action: &'static str,
    interval: Duration,
    ask: impl Fn() -> F,
    tell: impl Fn(Result<T, CloudError>),
) {
    let mut backoff = RETRY;
    loop {
        let result = timeout(TIME_LIMIT, ask()).await;
        let result = result.unwrap_or_else(|late| Err(CloudError::unanswered(action, late.to_string())));
        let pause = match &result {
            Ok(_) => {
                backoff = RETRY;
                interval
            }
            Err(error) => {
                tracing::warn!("prices are missing or out of date: {error}");
                backoff.step()
            }
        };
        tell(result);
        sleep(pause).await;
    }
}

pub async fn follow_reservations(context: Arc<Context>) {
    let (controller, mut due) = (&context.controller, Instant::now());
    let mut changes = controller.watch_all_pods();
    loop {
        let named = controller.read(Model::named_reservations);
        let is_wanted = !named.is_empty();
        if is_wanted && (Instant::now() >= due || controller.read(Model::has_unasked_reservation)) {
            let result = context.ec2.reservations().await;
            controller.update(|model| model.reservations_listed(named, result));
            due = Instant::now() + REFRESH_RESERVATIONS;
        }
        tokio::select! {
            biased;
            _ = changes.changed() => {}
            () = sleep_until(due), if is_wanted => {}
        }
    }
}
