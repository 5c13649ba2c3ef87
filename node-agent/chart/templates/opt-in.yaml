{{- if include "solopod.servesNodes" . }}
{{- /* Releases share it. The first makes it, and it stays for the others. */}}
{{- $class := lookup "node.k8s.io/v1" "RuntimeClass" "" "solopod" }}
{{- $owner := dig "metadata" "annotations" dict $class }}
{{- $owner = print (get $owner "meta.helm.sh/release-namespace") "/" (get $owner "meta.helm.sh/release-name") }}
{{- if or (not $class) (eq $owner (print .Release.Namespace "/" .Release.Name)) }}
{{- $class = include "solopod.optIn" (list . "runtime-class") | fromYaml }}
{{- $_ := set $class.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{ toYaml $class }}
{{- end }}
{{- range list "policy" "binding" }}
---
{{ include "solopod.optIn" (list $ .) }}
{{- end }}
{{- end }}
