use provider_core::services::{Protocol, Route, ServiceAddress};

use super::*;

fn table(routes: &[(u16, Option<u32>)]) -> Arc<RouteTable> {
    let entry = |&(port, affinity_seconds): &(u16, Option<u32>)| {
        let mut route = Route::default();
        route.affinity_seconds = affinity_seconds;
        (ServiceAddress { socket: ([10, 96, 0, 1], port).into(), protocol: Protocol::Tcp }, Arc::new(route))
    };
    Arc::new(routes.iter().map(entry).collect())
}

#[tokio::test]
async fn each_message_after_the_first_has_only_what_changed() {
    let (routes, policy) =
        (watch::Sender::new(Some(table(&[(1, None), (2, None), (3, None)]))), watch::Sender::new(None));
    let mut stream = changes(routes.subscribe(), policy.subscribe(), Arc::default());
    let first = stream.next().await.unwrap();
    assert!(first.replace && first.upserts.len() == 3 && first.awaits_policy);

    policy.send_replace(Some(Arc::default()));
    assert_eq!(
        stream.next().await.unwrap(),
        v1::ServiceChanges { policy: Some(Default::default()), ..Default::default() }
    );

    routes.send_replace(Some(table(&[(1, None), (2, Some(5))])));
    let last = stream.next().await.unwrap();
    assert!(!last.replace && !last.awaits_policy && last.policy.is_none());
    assert_eq!(last.upserts.iter().map(|route| route.address.as_ref().unwrap().port).collect::<Vec<_>>(), [2]);
    assert_eq!(last.removals.iter().map(|address| address.port).collect::<Vec<_>>(), [3]);
}

#[test]
fn agents_that_are_at_the_same_table_share_one_difference() {
    let (differences, old, new) = (Differences::default(), table(&[(1, None)]), table(&[(2, None)]));
    let (whole, change) = (differences.between(None, &new), differences.between(Some(&old), &new));
    assert!(whole.replace && !change.replace);
    assert!(Arc::ptr_eq(&whole, &differences.between(None, &new)));
    assert!(Arc::ptr_eq(&change, &differences.between(Some(&old), &new)));
}
