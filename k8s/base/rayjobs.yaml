# ray-cluster.yaml gives both their cluster. KubeRay pastes an entrypoint into bash, so settings stay in files.

# The one-off job. It starts when `suspend` is set to false.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: afnplus-fit
spec:
  suspend: true
  entrypoint: python -m jobs.fit @/etc/afnplus/cluster @/etc/afnplus/data @/etc/afnplus/fit
  # The same run.dir makes a retry resume. It has no deadline, after which KubeRay would never retry.
  backoffLimit: 2
---
# The template that the CronJob copies each day, adding the date. It stays suspended.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: afnplus-retrain
spec:
  suspend: true
  entrypoint: python -m jobs.retrain @/etc/afnplus/cluster @/etc/afnplus/data @/etc/afnplus/retrain
  # The CronJob retries, since KubeRay would also retry a rejection.
  backoffLimit: 0
  # For one attempt.
  activeDeadlineSeconds: 21600
