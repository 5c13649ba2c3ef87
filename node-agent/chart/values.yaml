# node-agent's settings, as `node-agent check-config` takes them. The chart adds:
#   release, namespace        from the Helm release
#   kubelet.clusterDns        from the Service kube-system/kube-dns, unless you set it
#   kubeletApi.certificate    on EKS, a self-approved request to EKS's signer, unless you set it
#   nodes[].labels            on EKS, eks.amazonaws.com/compute-type: fargate
#   securityGroups.webhooks   their certificate, if securityGroups.branches is enabled or you set this key
config:
  # Required. IAM tells clusters apart by it, so give each its own.
  cluster: ""
  # The virtual nodes, such as {name: solopod, subnets: [subnet-0123456789abcdef0]}.
  nodes: []

# The spec of each InstanceClass, by its name. A pod that names no class gets `default`.
instanceClasses: {}
#  default:
#    instanceTypes: [m7i.*, m6i.*]

image:
  # Required: where you pushed the image of node-agent.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  # Takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One leads, and the others stand by.
replicas: 2

# The account is named after the release.
serviceAccount:
  create: true
  # The IAM role, for IRSA. EKS Pod Identity needs none.
  roleArn: ""
  annotations: {}

rbac:
  create: true

# Installs SecurityGroupPolicy, CNINode and ENIConfig where the settings use them and the cluster lacks them.
# One that exists is never changed, and none is ever deleted.
installSharedCrds: true

# The logs of finished pods must be where every replica finds them: in S3 (config.logArchive.s3), or on a
# ReadWriteMany claim. With virtual nodes, one of the three is required.
logArchive:
  existingClaim: ""
  # Makes a claim of this class.
  storageClass: ""
  # The size of that claim.
  size: 10Gi

webhooks:
  # Has cert-manager issue the certificate. Set this where the chart is rendered without a cluster, as by Argo CD;
  # the chart's own certificate would change at each rendering there.
  certManager: false

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# Enough for about 1,500 pods; see docs/reference/performance.md.
resources:
  requests: {cpu: 100m, memory: 256Mi}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# For clusters whose API server cannot reach pod addresses. No virtual node can then have port 10250.
hostNetwork: false

priorityClassName: system-cluster-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
# Whatever this says, virtual nodes are ruled out.
affinity: {}
# The default spreads replicas over nodes and zones where it can.
topologySpreadConstraints: []
podAnnotations: {}
podLabels: {}
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
