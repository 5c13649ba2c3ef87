//! Keeps the table current from watch events, reworking only the Services that an event touched.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;

use super::routes::{AddressKind, Backend, Frontend};
use super::{Route, RouteTable, ServiceAddress};
use crate::Change;

const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

/// Namespace and name.
type Key = (String, String);

fn key(object: &impl ResourceExt) -> Key {
    (object.namespace().unwrap_or_default(), object.name_any())
}

/// A Service, with its frontend if it has an address to route.
pub(super) type ServiceEntry = (Key, Option<Frontend>);
/// An EndpointSlice, with its Service and its endpoints if it names a Service.
pub(super) type SliceEntry = (Key, Option<(Key, Backend)>);

pub(super) fn service_entry(service: Service) -> ServiceEntry {
    (key(&service), Frontend::of(&service))
}

pub(super) fn slice_entry(slice: EndpointSlice) -> SliceEntry {
    let key = key(&slice);
    let backend =
        slice.labels().get(SERVICE_NAME_LABEL).map(|name| ((key.0.clone(), name.clone()), Backend::of(&slice)));
    (key, backend)
}

#[derive(Default)]
pub(super) struct TableBuilder {
    has_listed_services: bool,
    has_listed_slices: bool,
    frontends: BTreeMap<Key, Frontend>,
    /// By Service, then by slice.
    backends: BTreeMap<Key, BTreeMap<Key, Backend>>,
    service_of_slice: BTreeMap<Key, Key>,
    touched: BTreeSet<Key>,
    /// Every Service that wants an address. The first one has it.
    claims: BTreeMap<ServiceAddress, BTreeMap<(AddressKind, Key), Arc<Route>>>,
    claimed_by: BTreeMap<Key, Vec<(ServiceAddress, AddressKind)>>,
    table: Option<Arc<RouteTable>>,
}

impl TableBuilder {
    pub(super) fn apply_service(&mut self, change: Change<ServiceEntry>) {
        match change {
            Change::Listed(services) => {
                self.has_listed_services = true;
                self.touched.extend(take(&mut self.frontends).into_keys());
                services.into_iter().for_each(|service| self.set_service(service));
            }
            Change::Applied(service) => self.set_service(service),
            Change::Deleted((key, _)) => self.set_service((key, None)),
            Change::Failed(error) => tracing::warn!(error, "cannot watch Services"),
        }
    }

    pub(super) fn apply_slice(&mut self, change: Change<SliceEntry>) {
        match change {
            Change::Listed(slices) => {
                self.has_listed_slices = true;
                self.service_of_slice.clear();
                self.touched.extend(take(&mut self.backends).into_keys());
                slices.into_iter().for_each(|slice| self.set_slice(slice));
            }
            Change::Applied(slice) => self.set_slice(slice),
            Change::Deleted((key, _)) => self.set_slice((key, None)),
            Change::Failed(error) => tracing::warn!(error, "cannot watch EndpointSlices"),
        }
    }

    fn set_service(&mut self, (key, frontend): ServiceEntry) {
        match frontend {
            Some(frontend) => self.frontends.insert(key.clone(), frontend),
            None => self.frontends.remove(&key),
        };
        self.touched.insert(key);
    }

    fn set_slice(&mut self, (key, backend): SliceEntry) {
        if let Some(service) = self.service_of_slice.remove(&key) {
            remove_nested(&mut self.backends, &service, &key);
            self.touched.insert(service);
        }
        let Some((service, backend)) = backend else { return };
        self.backends.entry(service.clone()).or_default().insert(key.clone(), backend);
        self.service_of_slice.insert(key, service.clone());
        self.touched.insert(service);
    }

    /// Whether both kinds have been listed, and there are events that no table shows yet.
    pub(super) fn is_due(&self) -> bool {
        self.has_listed_services && self.has_listed_slices && (self.table.is_none() || !self.touched.is_empty())
    }

    /// The table, if it is the first or differs from the one before.
    pub(super) fn build(&mut self) -> Option<Arc<RouteTable>> {
        if !self.is_due() {
            return None;
        }
        let mut addresses = BTreeSet::new();
        for service in take(&mut self.touched) {
            self.renew_claims(service, &mut addresses);
        }
        let mut changed = self.table.is_none();
        let table = self.table.get_or_insert_default();
        for address in addresses {
            let route = self.claims.get(&address).and_then(|claims| claims.values().next());
            if table.get(&address) != route {
                changed = true;
                match route {
                    Some(route) => Arc::make_mut(table).insert(address, route.clone()),
                    None => Arc::make_mut(table).remove(&address),
                };
            }
        }
        changed.then(|| table.clone())
    }

    fn renew_claims(&mut self, service: Key, affected: &mut BTreeSet<ServiceAddress>) {
        for (address, kind) in self.claimed_by.remove(&service).unwrap_or_default() {
            remove_nested(&mut self.claims, &address, &(kind, service.clone()));
            affected.insert(address);
        }
        let Some(frontend) = self.frontends.get(&service) else { return };
        let backends: Vec<_> = self.backends.get(&service).into_iter().flat_map(BTreeMap::values).collect();
        let mut claimed = Vec::new();
        for (address, kind, route) in frontend.routes(&backends) {
            self.claims.entry(address).or_default().insert((kind, service.clone()), Arc::new(route));
            claimed.push((address, kind));
            affected.insert(address);
        }
        self.claimed_by.insert(service, claimed);
    }
}

fn remove_nested<A: Ord, B: Ord, V>(map: &mut BTreeMap<A, BTreeMap<B, V>>, outer: &A, inner: &B) {
    if let Some(entries) = map.get_mut(outer) {
        entries.remove(inner);
        if entries.is_empty() {
            map.remove(outer);
        }
    }
}
