//! Takes from a case all that a difference does not need.

use futures::future::join_all;
use serde_json::Value;

/// Without these a container could not be run, or not be told apart.
const KEPT: [&str; 5] = ["name", "image", "plan", "containers", "mountPath"];

/// Removes items and fields for as long as `still_differs`, which is asked about `at_once` cases at a time.
pub async fn shrink(mut case: Value, at_once: usize, still_differs: impl AsyncFn(Value) -> bool) -> Value {
    let (mut next, mut has_shrunk) = (0, false);
    loop {
        let batch: Vec<_> = removable(&case).into_iter().skip(next).take(at_once).collect();
        if batch.is_empty() {
            // What was needed before may not be now, such as a volume whose mount has gone.
            if !std::mem::take(&mut has_shrunk) {
                return case;
            }
            next = 0;
            continue;
        }
        let verdicts = join_all(batch.iter().map(|part| still_differs(without(&case, &[part])))).await;
        let needless: Vec<_> =
            batch.iter().zip(&verdicts).filter(|(_, differs)| **differs).map(|(part, _)| part).collect();
        next += verdicts.iter().take_while(|differs| !**differs).count();
        if !needless.is_empty() {
            let all = without(&case, &needless);
            case = if needless.len() == 1 || still_differs(all.clone()).await {
                all
            } else {
                without(&case, &needless[..1])
            };
            has_shrunk = true;
        }
    }
}

/// The JSON pointer of a list or an object, and an index or a key in it.
type Part = (String, String);

/// The largest parts come first.
fn removable(case: &Value) -> Vec<Part> {
    let (mut parts, mut pending) = (Vec::new(), std::collections::VecDeque::from([(String::new(), case)]));
    while let Some((pointer, value)) = pending.pop_front() {
        let children: Vec<_> = match value {
            Value::Array(items) => items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect(),
            Value::Object(fields) => fields.iter().map(|(key, value)| (key.clone(), value)).collect(),
            _ => Vec::new(),
        };
        // A command with a word less is another command.
        for (key, child) in children.into_iter().filter(|_| !pointer.ends_with("command")) {
            pending.push_back((format!("{pointer}/{key}"), child));
            parts.extend((!KEPT.contains(&&*key)).then(|| (pointer.clone(), key)));
        }
    }
    parts
}

/// From the last part to the first, so that the earlier ones stay where they are.
fn without(case: &Value, parts: &[&Part]) -> Value {
    let mut case = case.clone();
    for (pointer, key) in parts.iter().rev() {
        match case.pointer_mut(pointer).unwrap() {
            Value::Array(items) => drop(items.remove(key.parse().unwrap())),
            other => drop(other.as_object_mut().unwrap().remove(key)),
        }
    }
    case
}

#[tokio::test]
async fn a_case_shrinks_to_what_the_difference_needs() {
    let has_both = async |case: Value| {
        ["fsGroup", "subPath"].iter().all(|field| case.to_string().contains(&format!("\"{field}\"")))
    };
    let mut cases = (0..).map(super::generate::case);
    let case = loop {
        let case = cases.next().unwrap();
        if has_both(case.clone()).await {
            break case;
        }
    };
    let small = shrink(case.clone(), 4, has_both).await;
    assert!(has_both(small.clone()).await && removable(&case).len() > 40, "{case:#}");
    assert!(removable(&small).len() <= 7, "{small:#}");
}
