//! The pages and filters of EC2's Describe actions.

use super::CloudError;

/// More pages than any account has, at 1,000 items each.
const MAX_PAGES: usize = 10_000;

/// Reads a whole listing. `get` is given a page's token, and returns its items and the next token.
///
/// # Errors
/// If any page fails, or the listing does not end. A part is never returned.
pub async fn all_pages<T, F>(action: &'static str, get: impl Fn(Option<String>) -> F) -> Result<Vec<T>, CloudError>
where
    F: Future<Output = Result<(Vec<T>, Option<String>), CloudError>>,
{
    let (mut all, mut token) = (Vec::new(), None);
    for _ in 0..MAX_PAGES {
        let (items, next) = get(token).await?;
        all.extend(items);
        token = next.filter(|token| !token.is_empty());
        if token.is_none() {
            return Ok(all);
        }
    }
    Err(CloudError::unanswered(action, "the listing does not end"))
}

/// The values of a filter that matches literally: EC2 would take `*` and `?` for wildcards.
pub fn filter_values(values: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    let literal = |value: String| value.replace('\\', r"\\").replace('*', r"\*").replace('?', r"\?");
    values.into_iter().map(|value| literal(value.to_string())).collect()
}
