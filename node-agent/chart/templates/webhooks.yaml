{{- $settings := include "solopod.settings" . | fromYaml }}
{{- $servers := compact (list ($settings.securityGroups).webhooks $settings.namespaceWebhook) }}
{{- if $servers }}
{{- $service := printf "%s-webhooks" $.Release.Name }}
{{- $host := printf "%s.%s.svc" $service $.Release.Namespace }}
{{- $hosts := list $host }}
{{- range $servers }}{{ with .url }}{{ $hosts = append $hosts (urlParse .).hostname | uniq }}{{ end }}{{ end }}
{{- $ips := list }}
{{- range $hosts }}{{ if regexMatch "^[0-9.]+$|:" . }}{{ $ips = append $ips . }}{{ $hosts = without $hosts . }}{{ end }}{{ end }}
{{- $metadata := dict "name" (printf "%s-%s" $.Release.Namespace $.Release.Name) }}
{{- $_ := set $metadata "labels" (include "solopod.labels" $ | fromYaml) }}
{{- $client := dict }}
apiVersion: v1
kind: Service
metadata:
  {{- include "solopod.metadata" (list $ "-webhooks" nil) | nindent 2 }}
spec:
  selector: {{- include "solopod.selector" $ | nindent 4 }}
  ports:
    {{- if ($settings.securityGroups).webhooks }}
    - {name: https, port: 443, targetPort: webhooks}
    {{- end }}
    {{- if $settings.namespaceWebhook }}
    - {name: namespaces, port: 444, targetPort: namespaces}
    {{- end }}

{{- if $.Values.webhooks.certManager }}
{{- $_ = set $metadata "annotations" (dict "cert-manager.io/inject-ca-from" (printf "%s/%s" $.Release.Namespace $service)) }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "solopod.metadata" (list $ "-webhooks" nil) | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "solopod.metadata" (list $ "-webhooks" nil) | nindent 2 }}
spec:
  secretName: {{ $service }}
  dnsNames: {{ toJson $hosts }}
  {{- with $ips }}
  ipAddresses: {{ toJson . }}
  {{- end }}
  duration: 8760h
  issuerRef: {name: {{ $service }}}
{{- else }}
{{- /* An upgrade keeps the certificate, so that no replica serves one that the API server has stopped trusting. */}}
{{- $names := concat $hosts $ips | join "," }}
{{- $old := lookup "v1" "Secret" $.Release.Namespace $service }}
{{- $pems := $old.data }}
{{- if ne (dig "metadata" "annotations" "solopod.io/names" "" $old) $names }}
  {{- $authority := genCA "solopod-webhooks" 3650 }}
  {{- $issued := genSignedCert "solopod-webhooks-server" $ips $hosts 3650 $authority }}
  {{- $pems = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $issued.Cert) "tls.key" (b64enc $issued.Key) }}
{{- end }}
{{- $_ = set $client "caBundle" (get $pems "ca.crt") }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "solopod.metadata" (list $ "-webhooks" nil) | nindent 2 }}
  annotations:
    solopod.io/names: {{ quote $names }}
type: kubernetes.io/tls
data: {{- toYaml $pems | nindent 2 }}
{{- end }}

{{- with $settings.namespaceWebhook }}
{{- $target := dict "service" (dict "namespace" $.Release.Namespace "name" $service "port" 444) }}
{{- with .url }}{{ $target = dict "url" . }}{{ end }}
{{- $object := include "solopod.optIn" (list $ "webhook") | fromYaml }}
{{- $_ = set (first $object.webhooks) "clientConfig" (merge $target $client) }}
{{- $_ = merge $object.metadata $metadata }}
---
{{ toYaml $object }}
{{- end }}

{{- with ($settings.securityGroups).webhooks }}
{{- $clients := dict }}
{{- $url := .url }}
{{- range $verb := list "mutate" "validate" "confirm" }}
  {{- $path := printf "/%s-v1-pod" $verb }}
  {{- $target := dict "service" (dict "namespace" $.Release.Namespace "name" $service "port" 443 "path" $path) }}
  {{- if $url }}{{ $target = dict "url" (print (trimSuffix "/" $url) $path) }}{{ end }}
  {{- $_ = set $clients $verb (merge $target $client) }}
{{- end }}
{{- $writers := prepend (.annotationWriters | default list) (printf "system:serviceaccount:%s:%s" $.Release.Namespace $.Release.Name) }}
{{- $notMirror := "request.kind.kind != 'Pod' || !object.?metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()" }}
{{- $annotation := "?metadata.?annotations[?'vpc.amazonaws.com/pod-eni']" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {{- toYaml $metadata | nindent 2 }}
webhooks:
  - name: pod-eni-request.solopod.io
    clientConfig: {{- toYaml $clients.mutate | nindent 6 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    matchConditions:
      - name: not-a-mirror-pod
        expression: {{ quote $notMirror }}
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 5
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{- toYaml $metadata | nindent 2 }}
webhooks:
  - name: pod-eni-annotation.solopod.io
    clientConfig: {{- toYaml $clients.validate | nindent 6 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods, pods/binding, bindings], scope: Namespaced}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status], scope: Namespaced}
    matchConditions:
      - name: touches-the-annotation
        expression: "oldObject == null ? object.{{ $annotation }}.hasValue() : object.{{ $annotation }} != oldObject.{{ $annotation }}"
      - name: not-a-known-writer
        expression: {{ printf "!(request.userInfo.username in %s)" (toRawJson $writers) | quote }}
      - name: not-a-mirror-pod
        expression: {{ quote $notMirror }}
    failurePolicy: Fail
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 5
  - name: pod-eni-review.solopod.io
    clientConfig: {{- toYaml $clients.confirm | nindent 6 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    matchConditions:
      - name: has-the-mark
        expression: object.?metadata.?annotations[?'solopod.io/security-groups-reviewed'].hasValue()
      - name: not-the-controller
        expression: request.namespace != {{ toJson $.Release.Namespace }}
    failurePolicy: Fail
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 5
{{- end }}
{{- end }}
