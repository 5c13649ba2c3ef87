# Three ranks that start together in one zone, and find each other by name.
apiVersion: solopod.io/v1alpha1
kind: InstanceClass
metadata:
  name: training
spec:
  images:
    amd64: ami-0a000000000000001 # outside the sandbox: leave `images` out
  instanceTypes: [c6i.*] # for GPUs: g5.* or p5.*, and a limit on nvidia.com/gpu below
  maxInstances: 8
  startTogetherTimeout: 15m
---
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  template:
    metadata:
      annotations:
        solopod.io/class: training
        solopod.io/start-together: "3"
    spec:
      subdomain: train
      nodeSelector:
        type: virtual-kubelet
      tolerations:
        - key: virtual-kubelet.io/provider
          operator: Exists
      restartPolicy: Never
      containers:
        - name: rank
          image: sandbox.test/busybox:1 # outside the sandbox: public.ecr.aws/docker/library/busybox
          # It stands in for: torchrun --nnodes 3 --node-rank $JOB_COMPLETION_INDEX --master-addr train-0.train …
          command:
            - sh
            - -ec
            - |
              if [ "$JOB_COMPLETION_INDEX" = 0 ]; then
                for other in 1 2; do echo welcome | nc -l -p 29500; done
              else
                until echo "rank $JOB_COMPLETION_INDEX is here" | nc train-0.train 29500 2>/dev/null; do sleep 1; done
              fi
              echo "rank $JOB_COMPLETION_INDEX has done its part"
