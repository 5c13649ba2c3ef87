{{- /* In a namespace that has a SecurityGroupPolicy, the API server refuses a pod that the webhook has not seen. */}}
{{- $settings := include "solopod.settings" . | fromYaml }}
{{- if and ($settings.securityGroups).webhooks (include "solopod.policiesEnabled" $settings) }}
{{- $metadata := dict "name" (printf "%s-%s" .Release.Namespace .Release.Name) "labels" (include "solopod.labels" . | fromYaml) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: vpcresources.k8s.aws/v1beta1, kind: SecurityGroupPolicy}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: not-the-controller
      expression: request.namespace != {{ toJson .Release.Namespace }}
  validations:
    - expression: >-
        object.spec.containers[0].?resources.?requests[?'vpc.amazonaws.com/pod-eni'].hasValue() ||
        ['solopod.io/security-groups-reviewed', 'kubernetes.io/config.mirror'].exists(key, object.metadata.?annotations[?key].hasValue()) ||
        object.spec.?hostNetwork.orValue(false) ||
        object.spec.?os.?name.orValue('') == 'windows' ||
        ['kubernetes.io/os', 'beta.kubernetes.io/os'].exists(key, object.spec.?nodeSelector[?key].orValue('') == 'windows') ||
        object.spec.?nodeSelector[?'type'].orValue('') == 'virtual-kubelet' ||
        object.spec.?schedulerName.orValue('') == 'fargate-scheduler' && object.spec.?nodeName.orValue('') == ''
      message: this namespace has a SecurityGroupPolicy, and Solopod's webhook did not answer; try again when it is up
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ quote $metadata.name }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
{{- end }}
