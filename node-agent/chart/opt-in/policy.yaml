# The API server itself keeps the pods of a labelled namespace off ordinary nodes, with or without the webhook.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: NAME}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  validations:
    - expression: object.spec.?nodeSelector[?'type'].orValue('') == 'virtual-kubelet'
      message: "this namespace has the label solopod.io/enabled, so its pods must select type: virtual-kubelet"
      reason: Forbidden
