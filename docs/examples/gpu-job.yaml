# A job with one GPU. The default machine image for these types has NVIDIA's driver and toolkit.
apiVersion: solopod.io/v1alpha1
kind: InstanceClass
metadata:
  name: gpu
spec:
  instanceTypes: [g5.*, g4dn.*]
  rootVolume: {sizeGiB: 100, type: gp3}
  bootTimeout: 10m
  maxInstances: 4
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gpu-check
spec:
  template:
    metadata:
      annotations:
        solopod.io/class: gpu
    spec:
      nodeSelector:
        type: virtual-kubelet
        kubernetes.io/arch: amd64
      tolerations:
        - key: virtual-kubelet.io/provider
          operator: Exists
      restartPolicy: Never
      containers:
        - name: check
          image: nvcr.io/nvidia/cuda:12.4.1-base-ubuntu22.04
          command: [nvidia-smi]
          resources:
            limits: {nvidia.com/gpu: 1}
