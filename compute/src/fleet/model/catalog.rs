//! The classes and EC2's instance types, with each class resolved for each node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use provider_core::SubnetId;
use provider_core::pod::Cause;

use crate::class::{
    ClassError, Classes, DaemonSetName, Environment, InstanceClassSpec, InstanceClassStatus, KnownDaemonSets,
    KnownImages, Lookup, Pool, ResolvedClass, annotations, image_parameters, with_daemon_sets,
};
use crate::ec2::InstanceType;
use crate::settings::FleetSettings;

pub type InstanceTypes = Arc<[InstanceType]>;

pub struct Class {
    pub spec: Result<Arc<InstanceClassSpec>, String>,
    pub generation: Option<i64>,
    pub status: Option<InstanceClassStatus>,
    by_node: BTreeMap<String, Result<Arc<ResolvedClass>, ClassError>>,
    /// Why a pool's member last failed to pull its images or to stop.
    pub pool_error: Option<Cause>,
}

impl Class {
    /// A class need not suit every node, but must suit one.
    pub fn error(&self) -> Option<&ClassError> {
        let mut errors = self.by_node.values().filter_map(|resolved| resolved.as_ref().err());
        let mistake = errors.clone().find(|error| matches!(error, ClassError::Invalid(_)));
        let mistake = mistake.or(errors.clone().find(|error| matches!(error, ClassError::DaemonSetUnusable(_))));
        mistake.or(errors.next().filter(|_| !self.by_node.values().any(Result::is_ok)))
    }
}

pub struct Catalog {
    settings: Arc<FleetSettings>,
    ca_pem: String,
    pub classes: BTreeMap<String, Class>,
    pub zones: BTreeMap<SubnetId, String>,
    pub types: Option<InstanceTypes>,
    images: KnownImages,
    pub daemon_sets: KnownDaemonSets,
    pub has_classes: bool,
    pub class_error: Option<Cause>,
    pub namespace_error: Option<Cause>,
    pub type_error: Option<Cause>,
    /// The class that each namespace names. `None` if namespaces are not asked.
    pub namespaces: Option<BTreeMap<String, Option<String>>>,
}

impl Catalog {
    pub fn new(settings: Arc<FleetSettings>, ca_pem: String) -> Self {
        let (classes, zones, types, has_classes, class_error, type_error) = Default::default();
        Self {
            settings,
            ca_pem,
            classes,
            zones,
            types,
            images: KnownImages::new(),
            daemon_sets: KnownDaemonSets::new(),
            has_classes,
            class_error,
            type_error,
            namespaces: None,
            namespace_error: None,
        }
    }

    pub fn class_of<'a>(&'a self, pod: &'a Pod) -> &'a str {
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        annotations::get(pod, annotations::CLASS).unwrap_or_else(|| self.default_class(namespace))
    }

    pub fn default_class(&self, namespace: &str) -> &str {
        self.namespaces.as_ref().and_then(|all| all.get(namespace)?.as_deref()).unwrap_or(&self.settings.default_class)
    }

    /// A pod can be seen before its namespace is.
    pub fn knows_class_of(&self, pod: &Pod) -> bool {
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        annotations::get(pod, annotations::CLASS).is_some()
            || self.namespaces.as_ref().is_none_or(|all| all.contains_key(namespace))
    }

    pub fn resolved(&self, class: &str, node: &str) -> Result<&Arc<ResolvedClass>, Cause> {
        let Some(found) = self.classes.get(class) else {
            let (shown, key) = (class.chars().take(253).collect::<String>(), annotations::CLASS);
            let message =
                format!("there is no InstanceClass {shown:?}; create it, or change {key} or the setting defaultClass");
            return Err(Cause::new("ClassNotFound", message));
        };
        let unknown = || Cause::new("UnknownNode", format!("node {node:?} is not in the setting nodes"));
        found.by_node.get(node).ok_or_else(unknown)?.as_ref().map_err(|error| error.cause(class))
    }

    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.classes.values().flat_map(|class| class.by_node.values().flatten()).filter_map(|it| it.pool.as_ref())
    }

    /// Returns the names of those that were added, edited or deleted.
    pub fn set_classes(&mut self, classes: Classes) -> Vec<String> {
        let (mut old, mut changed) = (std::mem::take(&mut self.classes), Vec::new());
        (self.has_classes, self.class_error) = (true, None);
        for (name, read) in classes {
            let (generation, status) =
                read.as_ref().map_or((None, None), |class| (class.metadata.generation, class.status.clone()));
            let spec = read.map(|class| Arc::new(class.spec));
            let class = match old.remove(&name).filter(|class| class.spec == spec) {
                // The status of a class that cannot be read is known only from our own writes.
                Some(class) if spec.is_err() => class,
                Some(class) => Class { generation, status, ..class },
                None => {
                    changed.push(name.clone());
                    self.resolve(&name, Class { spec, generation, status, by_node: BTreeMap::new(), pool_error: None })
                }
            };
            self.classes.insert(name, class);
        }
        changed.into_iter().chain(old.into_keys()).collect()
    }

    pub fn set_types(&mut self, types: Vec<InstanceType>, zones: BTreeMap<SubnetId, String>) {
        (self.types, self.zones, self.type_error) = (Some(types.into()), zones, None);
        self.resolve_all();
    }

    /// Each parameter that a class needs, and whether it has been asked for.
    pub fn image_parameters(&self) -> BTreeMap<String, bool> {
        let specs = self.classes.values().filter_map(|class| class.spec.as_ref().ok());
        let names = specs.flat_map(|spec| Some(image_parameters(spec, &self.settings, self.types.as_ref()?))).flatten();
        names.map(|name| (name.clone(), self.images.contains_key(&name))).collect()
    }

    /// An image that is known stays so through an error. Returns whether anything has changed.
    pub fn set_images(&mut self, images: KnownImages) -> bool {
        let before = self.images.clone();
        let is_news =
            |(name, found): &(String, Result<_, _>)| found.is_ok() || before.get(name).is_none_or(Result::is_err);
        self.images.extend(images.into_iter().filter(is_news));
        if self.images != before {
            self.resolve_all();
        }
        self.images != before
    }

    pub fn daemon_set_names(&self) -> BTreeSet<DaemonSetName> {
        self.classes.values().flat_map(|class| &class.spec).flat_map(|spec| spec.daemon_sets.clone()).collect()
    }

    /// With no lookup, it is no longer followed.
    pub fn set_daemon_set(&mut self, name: DaemonSetName, lookup: Option<Lookup>) {
        self.daemon_sets.remove(&name);
        self.daemon_sets.extend(lookup.map(|lookup| (name, lookup)));
        self.resolve_all();
    }

    pub fn awaits_lookup(&self, class: &str) -> bool {
        let resolved = self.classes.get(class).into_iter().flat_map(|class| class.by_node.values());
        resolved
            .into_iter()
            .any(|it| matches!(it, Err(ClassError::ImageUnknown(_) | ClassError::DaemonSetUnusable(None))))
    }

    fn resolve_all(&mut self) {
        let classes = std::mem::take(&mut self.classes).into_iter();
        self.classes = classes.map(|(name, class)| (name.clone(), self.resolve(&name, class))).collect();
    }

    fn resolve(&self, name: &str, class: Class) -> Class {
        let Some(types) = &self.types else { return class };
        let environment = Environment {
            settings: &self.settings,
            ca_pem: &self.ca_pem,
            types,
            zones: &self.zones,
            images: &self.images,
        };
        let for_node = |node| match &class.spec {
            Ok(spec) => ResolvedClass::new(name, &with_daemon_sets(spec, node, &self.daemon_sets)?, node, environment)
                .map(Arc::new),
            Err(why) => Err(ClassError::Invalid(why.clone())),
        };
        let by_node = self.settings.nodes.iter().map(|node| (node.name.clone(), for_node(node))).collect();
        Class { by_node, ..class }
    }
}
