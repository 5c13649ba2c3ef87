# A build on a Mac. It needs a virtual node with `os: darwin` and `architecture: arm64`, and an agent built for macOS.
# Replace the image's id with your own.
apiVersion: solopod.io/v1alpha1
kind: InstanceClass
metadata:
  name: mac
spec:
  images:
    arm64: ami-0a000000000000003
  instanceTypes: [mac2.metal]
  rootVolume: {sizeGiB: 200, type: gp3}
  dedicatedHosts:
    # Hosts of yours with this tag are used first.
    matchTags: {use: ci}
    # AWS bills each host that Solopod allocates for at least 24 hours.
    maxAllocated: 1
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mac-build
spec:
  template:
    metadata:
      annotations:
        solopod.io/class: mac
    spec:
      nodeSelector:
        type: virtual-kubelet
        kubernetes.io/os: darwin
      tolerations:
        - key: virtual-kubelet.io/provider
          operator: Exists
      restartPolicy: Never
      containers:
        - name: build
          image: none # Kubernetes requires an image, but the command runs directly on the Mac.
          command: [/usr/bin/clang, --version] # AWS's image has the Command Line Tools, and no Xcode.
