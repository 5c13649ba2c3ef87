# A CI job that keeps its dependencies for the next one, and whose files stay for a while if it fails.
apiVersion: solopod.io/v1alpha1
kind: InstanceClass
metadata:
  name: ci
spec:
  images:
    amd64: ami-0a000000000000001 # outside the sandbox: leave `images` out
  instanceTypes: [c6i.*, m6i.*]
  maxInstances: 50
  cache:
    sizeGiB: 2
    keepFor: 168h
  keepFailedFor: 30m
---
apiVersion: batch/v1
kind: Job
metadata:
  name: build
spec:
  backoffLimit: 0
  template:
    metadata:
      annotations:
        solopod.io/class: ci
        solopod.io/cache-volume: cache
        solopod.io/cache-key: shop/fix-basket
        solopod.io/cache-fallback-keys: shop/main
    spec:
      nodeSelector:
        type: virtual-kubelet
      tolerations:
        - key: virtual-kubelet.io/provider
          operator: Exists
      restartPolicy: Never
      volumes:
        - name: cache
          emptyDir: {}
      containers:
        - name: build
          image: sandbox.test/busybox:1 # outside the sandbox: public.ecr.aws/docker/library/busybox
          command:
            - sh
            - -ec
            - |
              [ -e /cache/dependencies ] || { echo "fetching the dependencies"; date > /cache/dependencies; }
              echo building
          volumeMounts:
            - name: cache
              mountPath: /cache
