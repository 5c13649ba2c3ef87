{{- $text := include "solopod.settings" . }}
{{- $settings := fromYaml $text }}
{{- $webhooks := or ($settings.securityGroups).webhooks $settings.namespaceWebhook }}
{{- $serves := include "solopod.servesNodes" . }}
{{- $folder := and $serves (not $settings.logArchive.s3) }}
{{- $image := .Values.image }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "solopod.metadata" (list . "" nil) | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "solopod.selector" . | nindent 6 }}
  strategy:
    rollingUpdate:
      {{- /* On the host's network a new replica may find its ports free only once an old one has gone. */}}
      maxSurge: {{ .Values.hostNetwork | ternary 0 1 }}
      maxUnavailable: {{ .Values.hostNetwork | ternary 1 0 }}
  template:
    metadata:
      labels: {{- merge (include "solopod.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- /* Settings are read at start, so a change to them, or to the IAM role, must replace the pods. */}}
        solopod.io/settings-checksum: {{ print $text (toJson .Values.serviceAccount) | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- range $key := list "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      affinity: {{- include "solopod.affinity" . | nindent 8 }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "solopod.selector" $ | nindent 14 }}
        {{- end }}
        {{- end }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: node-agent
          {{- if $image.digest }}
          image: {{ print $image.repository "@" $image.digest | quote }}
          {{- else }}
          image: {{ print $image.repository ":" ($image.tag | default .Chart.AppVersion) | quote }}
          {{- end }}
          imagePullPolicy: {{ $image.pullPolicy }}
          args: {{- concat (list "run") (.Values.extraArgs | default list) | toYaml | nindent 12 }}
          env:
            - {name: SOLOPOD_CONFIG, value: /etc/solopod/settings/config.yaml}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- if $serves }}
            - {name: TMPDIR, value: /var/spool/solopod}
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: metrics, containerPort: {{ splitList ":" $settings.metricsAddress | last }}}
            {{- with ($settings.securityGroups).webhooks }}
            - {name: webhooks, containerPort: {{ splitList ":" .address | last }}}
            {{- end }}
            {{- with $settings.namespaceWebhook }}
            - {name: namespaces, containerPort: {{ splitList ":" .address | last }}}
            {{- end }}
            {{- range $index, $node := $settings.nodes }}
            - {name: kubelet-{{ $index }}, containerPort: {{ $node.port | default 10250 }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- if $webhooks }}
          {{- /* The API server calls a replica until it sees it go, and may refuse a pod if the call fails. */}}
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/solopod/settings, readOnly: true}
            {{- if $webhooks }}
            - {name: webhooks, mountPath: /etc/solopod/webhooks, readOnly: true}
            {{- end }}
            {{- if $serves }}
            - {name: spool, mountPath: /var/spool/solopod}
            {{- end }}
            {{- if $folder }}
            - {name: logs, mountPath: {{ quote $settings.logArchive.folder }}}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: settings
          configMap: {name: {{ quote .Release.Name }}}
        {{- if $webhooks }}
        - name: webhooks
          secret: {secretName: {{ .Release.Name }}-webhooks}
        {{- end }}
        {{- if $serves }}
        {{- /* Holds finished pods' logs while the archive is down. */}}
        - name: spool
          emptyDir: {}
        {{- end }}
        {{- if $folder }}
        - name: logs
          persistentVolumeClaim: {claimName: {{ include "solopod.archiveClaim" . | quote }}}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
