//! What a namespace may still spend in a class.

use provider_core::pod::Cause;

use super::types::Snapshot;
use crate::class::{NamespaceBudget, Requirements};
use crate::cost::Dollars;
use crate::fleet::model::offerings::Offering;

fn key(requirements: &Requirements, budget: &NamespaceBudget) -> (String, String) {
    (requirements.class().to_owned(), budget.namespace.clone())
}

impl Snapshot<'_> {
    /// How many such instances the budget allows. It allows none whose price is unknown.
    pub fn affordable(&self, requirements: &Requirements, offering: &Offering) -> u32 {
        let Some(budget) = &requirements.budget else { return u32::MAX };
        let price = self.price_with_disks(requirements, offering);
        let spent = self.spent.get(&key(requirements, budget)).copied().flatten();
        spent.zip(price).map_or(0, |(spent, price)| (budget.max_hourly - spent).buys(price))
    }

    pub fn spend(&mut self, requirements: &Requirements, offering: &Offering, count: u32) {
        let Some(budget) = &requirements.budget else { return };
        let price = self.price_with_disks(requirements, offering).unwrap_or_default();
        if let Some(Some(spent)) = self.spent.get_mut(&key(requirements, budget)) {
            *spent = *spent + price.scaled(count.into(), 1);
        }
    }

    pub fn fits_budget_alone(&self, requirements: &Requirements) -> bool {
        requirements.budget.as_ref().is_none_or(|budget| {
            let offerings = self.offerings(requirements, &self.load).unwrap_or_default();
            offerings.iter().filter_map(|it| self.price_with_disks(requirements, it)).any(|it| it <= budget.max_hourly)
        })
    }

    /// Why none of `offerings` is affordable. The text stays the same while a pod waits, as each new one is an event.
    pub fn over_budget(&self, requirements: &Requirements, offerings: &[Offering]) -> Option<Cause> {
        let (budget, class) = (requirements.budget.as_ref()?, requirements.class());
        let NamespaceBudget { namespace, max_hourly } = budget;
        let least: Option<Dollars> = offerings.iter().filter_map(|it| self.price_with_disks(requirements, it)).min();
        let limit = format!("InstanceClass {class} lets namespace {namespace} spend ${max_hourly} an hour");
        Some(match least.filter(|_| self.spent.get(&key(requirements, budget)).is_some_and(Option::is_some)) {
            Some(least) if least > *max_hourly => {
                Cause::new("BudgetExceeded", format!("{limit}, and the pod alone would cost ${least}"))
            }
            Some(_) => Cause::new("BudgetExceeded", format!("{limit}, and its other pods leave too little of that")),
            None => {
                let why = self.price_error.map_or("", |error| &error.message);
                Cause::new("PriceUnknown", format!("{limit}, and not all prices are known yet. {why}").trim_end())
            }
        })
    }
}
