{{- define "solopod.selector" -}}
app.kubernetes.io/name: solopod
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "solopod.labels" -}}
{{ include "solopod.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The metadata of an object in the release's namespace. Takes the root, a suffix for the name, and more labels. */}}
{{- define "solopod.metadata" -}}
{{- $root := index . 0 -}}
name: {{ print $root.Release.Name (index . 1) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (include "solopod.labels" $root | fromYaml) (index . 2 | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* Takes the context and the name of a file in `opt-in`, which `node-agent manifests` reads too. */}}
{{- define "solopod.optIn" -}}
{{- $context := first . -}}
{{- $name := printf "%s-%s-namespaces" $context.Release.Namespace $context.Release.Name -}}
{{- $text := $context.Files.Get (printf "opt-in/%s.yaml" (last .)) -}}
{{- $object := $text | replace "NAME" (toJson $name) | replace "HOME" (toJson $context.Release.Namespace) | fromYaml -}}
{{- $_ := set $object.metadata "labels" (include "solopod.labels" $context | fromYaml) -}}
{{- toYaml $object -}}
{{- end }}
