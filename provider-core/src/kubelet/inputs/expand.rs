//! `$(VAR)` references.

use super::sources::{Budget, ResolveError};

/// Replaces each `$(NAME)` that `lookup` knows, and each `$$` with `$`. What is put in is not scanned again.
pub(super) fn expand<'a>(
    text: &str,
    budget: &Budget,
    mut lookup: impl FnMut(&str) -> Option<&'a str>,
) -> Result<String, ResolveError> {
    let mut expanded = String::new();
    let mut rest = text;
    // Without this, a long run of `$(` would be searched to its end once for each.
    let mut may_close = true;
    while let Some((before, after)) = rest.split_once('$') {
        expanded.push_str(before);
        let opened = after.strip_prefix('(').filter(|_| may_close);
        if let Some((name, after)) = opened.and_then(|inside| inside.split_once(')')) {
            match lookup(name) {
                Some(value) => {
                    budget.spend(value.len())?;
                    expanded.push_str(value);
                }
                None => expanded.extend(["$(", name, ")"]),
            }
            rest = after;
        } else {
            may_close &= opened.is_none();
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
    }
    expanded.push_str(rest);
    Ok(expanded)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn with_a(text: &str, value: &str) -> String {
        expand(text, &Budget::default(), |name| (name == "A").then_some(value)).unwrap()
    }

    #[test]
    fn follows_the_rules_of_kubernetes() {
        let cases = [
            ("$(A)-$(A)", "1-1"),
            ("$(B)", "$(B)"),
            ("$$(A)", "$(A)"),
            ("$$$(A)", "$1"),
            ("$$$$", "$$"),
            ("$A ${A} $", "$A ${A} $"),
            ("$()", "$()"),
            ("$(A$(A))", "$(A$(A))"),
            ("$(A $$ $(", "$(A $ $("),
            ("$(B$$)", "$(B$$)"),
            ("é$é$(A)", "é$é1"),
        ];
        for (text, expected) in cases {
            assert_eq!(with_a(text, "1"), expected, "{text}");
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn doubling_each_dollar_protects_any_text(text in "[$()Aé ]{0,24}") {
            prop_assert_eq!(with_a(&text.replace('$', "$$"), "1"), text);
        }

        #[test]
        fn a_value_arrives_untouched(before in "[$()Aé]{0,8}", value in "[$()Aé]{0,8}", after in "[$()Aé]{0,8}") {
            let text = format!("{}$(A){}", before.replace('$', "$$"), after.replace('$', "$$"));
            prop_assert_eq!(with_a(&text, &value), format!("{before}{value}{after}"));
        }

        #[test]
        fn unknown_names_and_lone_dollars_stay(text in "([$][()Bé]|[()Bé]){0,16}") {
            prop_assert_eq!(with_a(&text, "1"), text);
        }
    }
}
