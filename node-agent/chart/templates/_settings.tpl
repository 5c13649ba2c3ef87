{{/* The value `config`, completed. Every other template reads the settings from here. */}}
{{- define "solopod.settings" -}}
{{- include "solopod.checkValues" . -}}
{{- $settings := deepCopy .Values.config -}}
{{- $_ := set $settings "release" .Release.Name -}}
{{- $_ = set $settings "namespace" .Release.Namespace -}}
{{- $defaults := dict "metricsAddress" "0.0.0.0:9090" -}}

{{- if include "solopod.servesNodes" . -}}
  {{- $_ = set $defaults "logArchive" (dict "folder" "/var/lib/solopod/logs") -}}
  {{- if not (hasKey ($settings.kubelet | default dict) "clusterDns") -}}
    {{- with (lookup "v1" "Service" "kube-system" "kube-dns").spec -}}
      {{- $_ = set $defaults "kubelet" (dict "clusterDns" (list .clusterIP)) -}}
    {{- end -}}
  {{- end -}}
  {{- /* Some renderers drop the version's suffix. */ -}}
  {{- $eks := or (contains "-eks-" .Capabilities.KubeVersion.Version) (.Capabilities.APIVersions.Has "metrics.eks.amazonaws.com/v1") -}}
  {{- /* EKS's own DaemonSets avoid nodes with this label, and its load balancer controller needs it. */ -}}
  {{- range $eks | ternary $settings.nodes list -}}
    {{- $_ = set . "labels" (merge (.labels | default dict) (dict "eks.amazonaws.com/compute-type" "fargate")) -}}
  {{- end -}}
  {{- if contains ":" (dig "spec" "clusterIP" "" (lookup "v1" "Service" "default" "kubernetes")) -}}
    {{- fail "this cluster's pods and Services have IPv6 addresses, and Solopod's instances have only IPv4" -}}
  {{- end -}}
  {{- if and $eks (not ($settings.kubeletApi).certificate) -}}
    {{- $request := dict "source" "request" "signerName" "beta.eks.amazonaws.com/app-serving" "approve" true -}}
    {{- $_ = set $defaults "kubeletApi" (dict "certificate" $request) -}}
  {{- end -}}
{{- end -}}

{{- $groups := $settings.securityGroups | default dict -}}
{{- $files := dict "certificateFile" "/etc/solopod/webhooks/tls.crt" "keyFile" "/etc/solopod/webhooks/tls.key" -}}
{{- if or ($groups.branches).enabled (kindIs "map" $groups.webhooks) -}}
  {{- $_ = set $defaults "securityGroups" (dict "webhooks" (merge (dict "address" "0.0.0.0:9443") $files)) -}}
{{- end -}}
{{- if include "solopod.servesNodes" . -}}
  {{- $_ = set $defaults "namespaceWebhook" (merge (dict "address" "0.0.0.0:9444") $files) -}}
{{- end -}}

{{- mergeOverwrite $defaults $settings | toYaml -}}
{{- end }}

{{/* Refuses what the schema cannot express. */}}
{{- define "solopod.checkValues" -}}
{{- if contains "." .Release.Name -}}
  {{- fail "the release's name must not hold a dot" -}}
{{- end -}}
{{- range $key, $value := dict "release" .Release.Name "namespace" .Release.Namespace -}}
  {{- if ne (get $.Values.config $key | default $value) $value -}}
    {{- fail (printf "config.%s: leave it out; the Helm release makes it %q" $key $value) -}}
  {{- end -}}
{{- end -}}
{{- if .Values.config.address -}}
  {{- fail "config.address: leave it out; each replica uses its pod's address" -}}
{{- end -}}
{{- range $index, $node := .Values.config.nodes -}}
  {{- if ne (get ($node.labels | default dict) "type" | default "virtual-kubelet") "virtual-kubelet" -}}
    {{- fail (printf "config.nodes[%d].labels.type: leave it out; it keeps node-agent off its own nodes" $index) -}}
  {{- end -}}
  {{- if and $.Values.hostNetwork (eq (int ($node.port | default 10250)) 10250) -}}
    {{- fail (printf "config.nodes[%d].port: with hostNetwork, 10250 is the real kubelet's; choose another" $index) -}}
  {{- end -}}
{{- end -}}
{{- $archives := list (.Values.config.logArchive).s3 .Values.logArchive.existingClaim .Values.logArchive.storageClass -}}
{{- if gt (len (compact $archives)) 1 -}}
  {{- fail "set only one of config.logArchive.s3, logArchive.existingClaim and logArchive.storageClass" -}}
{{- end -}}
{{- if and (include "solopod.servesNodes" .) (not (compact $archives)) -}}
  {{- fail "finished pods' logs need a place that outlasts a replica: set config.logArchive.s3, logArchive.existingClaim or logArchive.storageClass" -}}
{{- end -}}
{{- end }}

{{/* Empty unless the release has virtual nodes. One that has left the settings is served until it has no pod. */}}
{{- define "solopod.servesNodes" -}}
{{- if .Values.config.nodes -}}
  true
{{- else if .Release.IsUpgrade -}}
  {{- range (lookup "v1" "Node" "" "").items -}}
    {{- if eq (dig "metadata" "annotations" "solopod.io/release" "" .) (printf "%s/%s" $.Release.Namespace $.Release.Name) }}true{{ end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Takes the settings; empty if security group policies are switched off. */}}
{{- define "solopod.policiesEnabled" -}}
{{- if ne (toString ((.securityGroups).policies).enabled) "false" }}true{{ end -}}
{{- end }}

{{/* The name of the log archive's claim, if it has one. */}}
{{- define "solopod.archiveClaim" -}}
{{- if .Values.logArchive.storageClass }}{{ .Release.Name }}-logs{{ else }}{{ .Values.logArchive.existingClaim }}{{ end -}}
{{- end }}
