# Two pods of 8 CPUs. Each tower trains on two workers, side by side with the other.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: afnplus
resources: [../../base]

configMapGenerator:
  - name: afnplus-overrides
    behavior: merge
    literals:
      - cluster=cluster.workers=2
    options: {disableNameSuffixHash: true}
