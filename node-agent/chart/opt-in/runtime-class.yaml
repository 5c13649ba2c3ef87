# A pod that names it gets the selector and the toleration of virtual nodes.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: solopod}
handler: solopod
scheduling:
  nodeSelector: {type: virtual-kubelet}
  tolerations:
    - {key: virtual-kubelet.io/provider, operator: Exists, effect: NoSchedule}
