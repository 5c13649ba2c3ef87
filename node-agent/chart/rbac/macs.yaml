# To give a pod that selects a Mac the toleration of its taint.
cluster:
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
