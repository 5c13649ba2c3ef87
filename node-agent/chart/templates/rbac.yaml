{{- if .Values.rbac.create }}
{{- $settings := include "solopod.settings" . | fromYaml }}
{{- $certificate := ($settings.kubeletApi).certificate | default dict }}
{{- $serves := include "solopod.servesNodes" . }}
{{- $requests := and $serves (eq (toString $certificate.source) "request") }}
{{- $signer := $certificate.signerName | default "kubernetes.io/kubelet-serving" }}
{{- $macs := false }}
{{- range $settings.nodes }}{{ $macs = or $macs (eq (toString .os) "darwin") }}{{ end }}
{{- $needed := dict
  "base" true
  "virtual-nodes" $serves
  "macs" $macs
  "serving-request" $requests
  "serving-approve" (and $requests $certificate.approve)
  "policies" (include "solopod.policiesEnabled" $settings)
  "branches" (($settings.securityGroups).branches).enabled
  "webhooks" ($settings.securityGroups).webhooks
}}

{{- /* The rules by namespace; "" stands for the whole cluster. */}}
{{- $rules := dict }}
{{- range $file, $on := $needed }}
  {{- if $on }}
    {{- range $scope, $more := $.Files.Get (printf "rbac/%s.yaml" $file) | replace "[SIGNER]" (toJson (list $signer)) | fromYaml }}
      {{- $namespace := eq $scope "cluster" | ternary "" (eq $scope "own" | ternary $.Release.Namespace $scope) }}
      {{- $_ := set $rules $namespace (concat (get $rules $namespace | default list) $more) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $namespace, $list := $rules }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" (printf "%s:%s" $.Release.Namespace $.Release.Name) }}
{{- $_ := set $metadata "labels" (include "solopod.labels" $ | fromYaml) }}
{{- if $namespace }}{{ $_ = set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- toYaml $list | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $metadata.name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ $.Release.Name | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
