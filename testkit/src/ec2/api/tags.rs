//! Tags, at creation and afterwards.

use std::collections::BTreeMap;

use crate::ec2::cloud::{Cloud, Resource};
use crate::ec2::wire::{ApiError, ApiResult, Params, Xml};
use crate::ec2::{Association, EbsSnapshot, Host, Image, Instance, Interface, SecurityGroup, Subnet, Tags, Volume};

const MAX_TAGS: usize = 50;
const MAX_KEY: usize = 128;
const MAX_VALUE: usize = 256;

fn check_count(count: usize) -> ApiResult {
    if count > MAX_TAGS {
        return Err(ApiError::new("TagLimitExceeded", format!("A resource can have at most {MAX_TAGS} tags.")));
    }
    Ok(())
}

fn read(params: &Params) -> ApiResult<Tags> {
    let mut tags = Tags::new();
    for tag in params.members("Tag") {
        let (key, value) = (tag.get("Key").unwrap_or(""), tag.get("Value").unwrap_or(""));
        let problem = if !(1..=MAX_KEY).contains(&key.chars().count()) {
            format!("Tag key '{key}' must have 1 to {MAX_KEY} characters.")
        } else if value.chars().count() > MAX_VALUE {
            format!("The value of tag '{key}' exceeds the maximum length of {MAX_VALUE} characters.")
        } else if key.to_ascii_lowercase().starts_with("aws:") {
            "Tag keys starting with 'aws:' are reserved for internal use".to_owned()
        } else if tags.insert(key.to_owned(), value.to_owned()).is_some() {
            format!("Duplicate tag key '{key}' specified.")
        } else {
            continue;
        };
        return Err(ApiError::invalid(problem));
    }
    check_count(tags.len())?;
    Ok(tags)
}

/// The tags that a call gives each of the resource types it may tag.
pub(super) fn specified<const N: usize>(params: &Params, resource_types: [&str; N]) -> ApiResult<[Tags; N]> {
    let mut by_type = BTreeMap::new();
    for specification in params.members("TagSpecification") {
        let (resource_type, tags) = (specification.require("ResourceType")?, read(&specification)?);
        if !resource_types.contains(&resource_type) {
            let message = format!("'{resource_type}' is not a valid taggable resource type for this operation.");
            return Err(ApiError::invalid(message));
        }
        if tags.is_empty() {
            return Err(ApiError::invalid("Tag specification must have at least one tag"));
        }
        if by_type.insert(resource_type, tags).is_some() {
            return Err(ApiError::invalid("The same resource type may not be specified more than once"));
        }
    }
    Ok(resource_types.map(|resource_type| by_type.remove(resource_type).unwrap_or_default()))
}

fn tags_of<'a>(cloud: &'a mut Cloud, id: &str) -> ApiResult<&'a mut Tags> {
    type Find = for<'a> fn(&'a mut Cloud, &str) -> ApiResult<&'a mut Tags>;
    fn kind<R: Resource>() -> (&'static str, Find) {
        (R::PREFIX, |cloud, id| {
            cloud.visible::<R>(id)?;
            cloud.get_mut(id).map(R::tags_mut)
        })
    }
    let kinds = [
        kind::<Instance>(),
        kind::<Interface>(),
        kind::<Association>(),
        kind::<Volume>(),
        kind::<EbsSnapshot>(),
        kind::<Host>(),
        kind::<Subnet>(),
        kind::<SecurityGroup>(),
        kind::<Image>(),
    ];
    match kinds.into_iter().find(|(prefix, _)| id.starts_with(prefix)) {
        Some((_, find)) => find(cloud, id),
        None => Err(ApiError::new("InvalidID", format!("The ID '{id}' is not valid"))),
    }
}

/// Changes the tags of all the call's resources, or of none.
fn change(cloud: &mut Cloud, params: &Params, xml: &mut Xml, edit: impl Fn(&mut Tags)) -> ApiResult {
    let mut changed = Vec::new();
    for id in params.require_ids("ResourceId")? {
        let mut tags = tags_of(cloud, id)?.clone();
        edit(&mut tags);
        check_count(tags.len())?;
        changed.push((id, tags));
    }
    for (id, tags) in changed {
        *tags_of(cloud, id)? = tags;
    }
    xml.text("return", true);
    Ok(())
}

pub(super) fn create(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let added = read(params)?;
    if added.is_empty() {
        return Err(ApiError::missing("Tag"));
    }
    change(cloud, params, xml, |tags| tags.extend(added.clone()))
}

/// A tag named with a value goes only if it has that value. Naming none deletes all.
pub(super) fn delete(cloud: &mut Cloud, params: &Params, xml: &mut Xml) -> ApiResult {
    let named = params.members("Tag");
    let goes = |key: &str, value: &str| {
        let names_it = |tag: &Params| tag.get("Key") == Some(key) && tag.get("Value").is_none_or(|own| own == value);
        named.is_empty() || named.iter().any(names_it)
    };
    change(cloud, params, xml, |tags| tags.retain(|key, value| !goes(key, value)))
}
