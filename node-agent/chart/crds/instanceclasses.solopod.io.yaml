apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: instanceclasses.solopod.io
spec:
  group: solopod.io
  names:
    kind: InstanceClass
    plural: instanceclasses
    singular: instanceclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.warm
      name: Warm
      type: integer
    - jsonPath: .status.stopped
      name: Stopped
      type: integer
    - jsonPath: .status.inUse
      name: In-Use
      type: integer
    - jsonPath: .status.pending
      name: Pending
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A kind of EC2 instance that pods can ask for.
        properties:
          spec:
            description: What kind of instance a pod gets.
            properties:
              agentOnlyProfile:
                default: false
                description: "Keeps `instanceProfile` from the pod's containers: only the boot script and the agent can use it."
                type: boolean
              bootTimeout:
                description: >-
                  How long the agent may take to answer after a launch. The default is 5m on
                  Linux and 30m on macOS.
                minLength: 2
                nullable: true
                pattern: ^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?([0-9]{1,8}ms)?$
                type: string
              budgets:
                description: >-
                  Limits on what the pods of a namespace may cost in this class. Of several that
                  match, the lowest holds.
                items:
                  description: A limit on the hourly price of a namespace's pods.
                  properties:
                    maxHourly:
                      description: In dollars, such as "1.50".
                      pattern: ^[0-9]{1,9}(\.[0-9]{1,10})?$
                      type: string
                    namespaces:
                      description: The namespaces, with wildcards. Each has a budget of its own.
                      items:
                        type: string
                      minItems: 1
                      type: array
                  required:
                  - maxHourly
                  - namespaces
                  type: object
                maxItems: 256
                type: array
              cache:
                description: Lets pods keep an `emptyDir` from one job to the next, in EBS snapshots.
                nullable: true
                properties:
                  keepFor:
                    default: 168h
                    description: How long a snapshot is kept after its pod has succeeded.
                    minLength: 2
                    pattern: ^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?([0-9]{1,8}ms)?$
                    type: string
                  sizeGiB:
                    description: The size of each pod's cache volume in GiB.
                    format: uint32
                    maximum: 16384.0
                    minimum: 1.0
                    type: integer
                required:
                - sizeGiB
                type: object
              capacityReservations:
                description: >-
                  Capacity Reservations and Capacity Blocks that are used before any other
                  capacity.
                items:
                  maxLength: 64
                  pattern: ^cr-[A-Za-z0-9-]+$
                  type: string
                maxItems: 32
                type: array
              daemonSets:
                description: >-
                  DaemonSets whose pod templates run on each instance, beside its pod. They count
                  in the instance's size.
                items:
                  description: A DaemonSet of the cluster.
                  properties:
                    name:
                      description: Its name.
                      maxLength: 253
                      pattern: ^[a-z0-9][a-z0-9.-]*$
                      type: string
                    namespace:
                      description: Its namespace.
                      maxLength: 63
                      pattern: ^[a-z0-9-]+$
                      type: string
                  required:
                  - name
                  - namespace
                  type: object
                maxItems: 16
                type: array
              dedicatedHosts:
                description: Runs the instances on dedicated hosts, which Mac instances need.
                nullable: true
                properties:
                  matchTags:
                    additionalProperties:
                      type: string
                    default: {}
                    description: >-
                      Tags that a host of yours must have to be used. With none, any free host in the
                      account is used.
                    type: object
                  maxAllocated:
                    default: 0
                    description: >-
                      The most hosts that Solopod may allocate for the class. AWS bills each Mac host
                      for at least 24 hours.
                    format: uint32
                    minimum: 0.0
                    type: integer
                type: object
              images:
                default: {}
                description: >-
                  The machine image for each architecture. The default is the EKS-optimized
                  Amazon Linux 2023.
                properties:
                  amd64:
                    description: "The image for x86-64: its id, or the path of an SSM parameter that holds that."
                    maxLength: 1024
                    nullable: true
                    pattern: ^(ami-[0-9a-zA-Z-]+|(/|resolve:ssm:)[0-9a-zA-Z_./:-]+)$
                    type: string
                  arm64:
                    description: The same for 64-bit Arm.
                    maxLength: 1024
                    nullable: true
                    pattern: ^(ami-[0-9a-zA-Z-]+|(/|resolve:ssm:)[0-9a-zA-Z_./:-]+)$
                    type: string
                type: object
              instanceProfile:
                description: An IAM instance profile, by name or ARN.
                nullable: true
                type: string
              instanceTypes:
                description: |-
                  The allowed instance types; `*` and `?` are wildcards. A pod gets the cheapest that fits. Without prices it gets
                  the smallest, and of equal ones the earliest.
                items:
                  type: string
                maxItems: 64
                minItems: 1
                type: array
              keepFailedFor:
                description: >-
                  How long a failed pod's instance is kept for `node-agent debug`, unless the pod
                  is deleted or another needs the room.
                minLength: 2
                nullable: true
                pattern: ^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?([0-9]{1,8}ms)?$
                type: string
              keyPair:
                description: The name of an EC2 key pair.
                nullable: true
                type: string
              labelTags:
                description: Keys of pod labels that are copied to tags of the pod's instance and volumes.
                items:
                  type: string
                maxItems: 10
                type: array
              market:
                default: OnDemand
                description: How instances are bought.
                enum:
                - OnDemand
                - Spot
                - SpotThenOnDemand
                type: string
              maxInstances:
                description: The most instances of this class at one time, pools included.
                format: uint32
                minimum: 0.0
                nullable: true
                type: integer
              maxLifetime:
                description: >-
                  How long a pod may run. Then it is stopped gracefully, and fails with
                  `MaxLifetimeExceeded`.
                minLength: 2
                nullable: true
                pattern: ^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?([0-9]{1,8}ms)?$
                type: string
              namespaces:
                default:
                - "*"
                description: The namespaces that may use the class, with wildcards.
                items:
                  type: string
                type: array
              overhead:
                default:
                  cpuMillis: 50
                  memoryMiB: 192
                  memoryPercent: 7
                description: What the operating system and the agent need, on top of a pod's requests.
                properties:
                  cpuMillis:
                    default: 50
                    description: Thousandths of a vCPU.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  memoryMiB:
                    default: 192
                    description: MiB of memory.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  memoryPercent:
                    default: 7
                    description: The share of a type's nominal memory that the hypervisor and the kernel keep.
                    format: uint32
                    maximum: 90.0
                    minimum: 0.0
                    type: integer
                type: object
              overrides:
                description: What pods may change with annotations.
                items:
                  description: |-
                    The values that pods in some namespaces may give to annotations `compute.amazonaws.com/*`. Each list takes
                    wildcards, and an empty one allows nothing.
                  properties:
                    images:
                      description: Values of `image-id`.
                      items:
                        type: string
                      type: array
                    instanceProfiles:
                      description: Names of profiles for `instance-profile`.
                      items:
                        type: string
                      type: array
                    instanceTypes:
                      description: Values of `instance-type`, besides those in the class's `instanceTypes`.
                      items:
                        type: string
                      type: array
                    keyPairs:
                      description: Values of `key-pair`.
                      items:
                        type: string
                      type: array
                    namespaces:
                      description: The namespaces that the rule is for.
                      items:
                        type: string
                      minItems: 1
                      type: array
                    securityGroups:
                      description: Values in `security-groups`.
                      items:
                        type: string
                      type: array
                    subnets:
                      description: Values of `subnet-id`.
                      items:
                        type: string
                      type: array
                  required:
                  - namespaces
                  type: object
                type: array
              placementGroup:
                description: The name of a placement group that the instances are launched into.
                maxLength: 255
                minLength: 1
                nullable: true
                type: string
              rootVolume:
                description: The root volume, where the image's own will not do.
                nullable: true
                properties:
                  encrypted:
                    description: Whether it is encrypted.
                    nullable: true
                    type: boolean
                  iops:
                    description: Provisioned operations per second.
                    format: int32
                    minimum: 1.0
                    nullable: true
                    type: integer
                  kmsKeyId:
                    description: The KMS key that encrypts it.
                    nullable: true
                    type: string
                  sizeGiB:
                    description: Its size in GiB.
                    format: int32
                    maximum: 65536.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  throughput:
                    description: Provisioned throughput in MiB/s.
                    format: int32
                    minimum: 1.0
                    nullable: true
                    type: integer
                  type:
                    description: Its EBS type, such as `gp3`.
                    nullable: true
                    type: string
                type: object
              runtime:
                description: How the agent runs a pod.
                enum:
                - Container
                - Process
                nullable: true
                type: string
              securityGroups:
                description: >-
                  The instances' security groups. A security group policy that matches a pod
                  replaces them.
                items:
                  maxLength: 64
                  pattern: ^sg-[A-Za-z0-9-]+$
                  type: string
                maxItems: 10
                type: array
              startTogetherTimeout:
                description: |-
                  How long pods that start together may hold instances, or room for them, while they lack some. The default is
                  twice `bootTimeout`.
                minLength: 2
                nullable: true
                pattern: ^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?([0-9]{1,8}ms)?$
                type: string
              tags:
                additionalProperties:
                  type: string
                description: Tags for each instance, its volumes and its network interface.
                type: object
              userData:
                description: >-
                  A script that runs as root on the first boot, before the agent starts. If it
                  fails, the agent does not start.
                maxLength: 16384
                nullable: true
                type: string
              warmPool:
                default:
                  images: []
                  maxAge: 24h
                  nodes:
                  - "*"
                  recentImages: 3
                  running: 0
                  stopped: 0
                description: Instances that are kept ready for pods.
                properties:
                  images:
                    default: []
                    description: Container images that members pull ahead of time.
                    items:
                      type: string
                    type: array
                  instanceType:
                    description: The members' type, one of `instanceTypes`. The default is the cheapest.
                    nullable: true
                    type: string
                  maxAge:
                    default: 24h
                    description: The age at which a member is replaced.
                    minLength: 2
                    pattern: ^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?([0-9]{1,8}ms)?$
                    type: string
                  nodes:
                    default:
                    - "*"
                    description: The virtual nodes that get a pool, with wildcards.
                    items:
                      type: string
                    type: array
                  recentImages:
                    default: 3
                    description: >-
                      Running members also fetch this many of the images that the class's pods have
                      used last.
                    format: uint32
                    maximum: 20.0
                    minimum: 0.0
                    type: integer
                  running:
                    default: 0
                    description: How many are kept running.
                    format: uint32
                    maximum: 10000.0
                    minimum: 0.0
                    type: integer
                  stopped:
                    default: 0
                    description: How many are prepared and then stopped.
                    format: uint32
                    maximum: 10000.0
                    minimum: 0.0
                    type: integer
                type: object
            required:
            - instanceTypes
            type: object
            x-kubernetes-validations:
            - message: dedicatedHosts needs market OnDemand
              rule: self.market == 'OnDemand' || !has(self.dedicatedHosts)
            - message: warmPool.stopped needs market OnDemand and no dedicatedHosts
              rule: >-
                self.warmPool.stopped == 0 || (self.market == 'OnDemand' &&
                !has(self.dedicatedHosts))
          status:
            description: How a class is doing.
            nullable: true
            properties:
              conditions:
                default: []
                description: The condition `Ready`.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              inUse:
                default: 0
                description: Instances that belong to a pod.
                format: uint32
                minimum: 0.0
                type: integer
              pending:
                default: 0
                description: Pods that wait for an instance.
                format: uint32
                minimum: 0.0
                type: integer
              releases:
                additionalProperties:
                  description: One installation's use of a class.
                  properties:
                    inUse:
                      default: 0
                      description: Instances that belong to a pod.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    message:
                      default: ""
                      description: What is wrong, and how to fix it.
                      type: string
                    pending:
                      default: 0
                      description: Pods that wait for an instance.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    reason:
                      default: ""
                      description: Why the class is not ready, in one word; empty if it is.
                      type: string
                    stopped:
                      default: 0
                      description: Stopped instances that are ready for a pod.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    warm:
                      default: 0
                      description: Running instances that are ready for a pod.
                      format: uint32
                      minimum: 0.0
                      type: integer
                  type: object
                default: {}
                description: Each installation's part of the above.
                type: object
              stopped:
                default: 0
                description: Stopped instances that are ready for a pod.
                format: uint32
                minimum: 0.0
                type: integer
              warm:
                default: 0
                description: Running instances that are ready for a pod.
                format: uint32
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: InstanceClass
        type: object
    served: true
    storage: true
    subresources:
      status: {}
