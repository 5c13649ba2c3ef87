# What the virtual kubelet needs.
cluster:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  - {apiGroups: [""], resources: [nodes/status, persistentvolumeclaims/status, pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [create, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete]}
  # For the DaemonSets that classes name. A pod is only ever created in a dry run.
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  - {apiGroups: [apps], resources: [controllerrevisions, daemonsets], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps, namespaces, secrets, services], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/eviction, serviceaccounts/token], verbs: [create]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [solopod.io], resources: [instanceclasses], verbs: [list, watch]}
  - {apiGroups: [solopod.io], resources: [instanceclasses/status], verbs: [patch]}
own:
  - {apiGroups: [""], resources: [secrets], verbs: [get, create]}
kube-node-lease:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch]}
