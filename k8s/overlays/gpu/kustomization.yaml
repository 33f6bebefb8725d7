# Two pods of 4 GPUs. The towers take all eight in turn.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: afnplus
resources: [../../base]

configMapGenerator:
  - name: afnplus-overrides
    behavior: merge
    literals:
      - |
        cluster=cluster.workers=8
        cluster.gpus=true
    options: {disableNameSuffixHash: true}

patches:
  - target: {kind: RayJob}
    patch: |
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "4"}
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
