# Every setting of node-agent; docs/reference/settings.md says what each means.
# Only `cluster` is required, and pods need one of `nodes`. Check a file with `node-agent check-config FILE`.
cluster: prod
region: eu-west-1
namespace: solopod
release: solopod
# address: 10.0.1.5                  # the default is $POD_IP

nodes:
  - name: solopod
    subnets: &private [subnet-0123456789abcdef0, subnet-0123456789abcdef1]
  - name: solopod-arm64
    subnets: *private
    architecture: arm64
    os: linux
    port: 10251                      # each node needs its own
    labels: {team: builds}
    capacity: {pods: "200"}

# Names a node after a network interface, as aws-virtual-kubelet does. Few clusters need it.
# nodeIdentity:
#   solopod: {subnet: subnet-0123456789abcdef0, securityGroups: [], prefix: fargate-}

defaultClass: default
defaultSecurityGroupName: solopod-pods  # for classes that name no group
maxInstances: 1000
sweepInterval: 2m

agent:
  port: 9440
  securityGroup: sg-0123456789abcdef0   # admits that port from node-agent
  securityGroupName: null               # the same, by name
  pushFrom: /usr/local/lib/solopod      # the agents that the controller sends
  registryMirrors:
    docker.io: https://123456789012.dkr.ecr.us-east-1.amazonaws.com/v2/docker-hub
    quay.io: https://harbor.example.com/v2/quay
  proxy: http://proxy.example.com:3128
  noProxy: [.example.com, 10.0.0.0/8]
  caCertificates: null                  # PEM text, for a private CA
  downloads:                            # instead of being sent the agent
    - os: linux
      architecture: amd64
      url: s3://example-artifacts/solopod/vm-agent
      sha256: "0000000000000000000000000000000000000000000000000000000000000000"
agentCertificateLifetime: 720h
ecrLogin: true

kubelet:
  clusterDns: [172.20.0.10]
  clusterDomain: cluster.local
  maxConcurrentRequests: 32
  maxNodesPerGroup: 500
  maxWatchedObjects: 4096

kubeletApi:
  # clientCaFile: /etc/solopod/client-ca.pem
  certificate:
    source: request
    signerName: beta.eks.amazonaws.com/app-serving
    approve: true
  # certificate: {source: secret, namespace: solopod, name: kubelet-tls}
  # certificate: {source: selfSigned}

# namespaceWebhook:                  # the chart sets it
#   address: 0.0.0.0:9444
#   certificateFile: /etc/solopod/webhooks/tls.crt
#   keyFile: /etc/solopod/webhooks/tls.key

pods:
  unreadyAfter: 15s
  giveUpAfter: 10m
  archiveTimeLimit: 1m
  startTimeout: 5m

logArchive:
  s3: s3://example-logs/solopod
  # folder: /var/lib/solopod/logs
  keepRecordsFor: 2160h

securityGroups:
  policies:
    enabled: true
    allowedGroups:
      - namespaces: [shop-*]
        groups: [sg-0123456789abcdef1]
    refreshInterval: 1m
    # vpc: vpc-0123456789abcdef0
  branches:                          # for pods on ordinary nodes
    enabled: false
    workers: 30
    coolDown: 1m
    deletedNodeDelay: 5m
    reconcileInterval: 1m
    sweepInterval: 30m
    branchLimits: {m7i.large: 9}
    introspectionAddress: 127.0.0.1:22775
  # webhooks:                        # branches need them
  #   address: 0.0.0.0:9443
  #   certificateFile: /etc/solopod/webhooks/tls.crt
  #   keyFile: /etc/solopod/webhooks/tls.key
  #   caFile: ca.crt
  #   url: https://solopod.example.com:9443
  #   annotationWriters: []

leaderElection:
  leaseName: null # the release's name
  leaseDuration: 15s
  renewDeadline: 12s
  renewPeriod: 2s

metricsAddress: 0.0.0.0:9090
summaryInterval: 1m
# otlpEndpoint: http://collector.monitoring:4317
