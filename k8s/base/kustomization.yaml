apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: afnplus

# The image of every pod.
images:
  - name: afnplus
    newName: registry.example.com/afnplus
    newTag: 0.2.0

resources:
  - namespace.yaml
  - rayjobs.yaml
  - cronjob.yaml
  - rbac.yaml

patches:
  - path: ray-cluster.yaml
    target: {kind: RayJob}

configMapGenerator:
  - name: afnplus-overrides
    files: [overrides/data, overrides/fit, overrides/retrain]
    # The RayJobs name it, where Kustomize would not change the name.
    options: {disableNameSuffixHash: true}
