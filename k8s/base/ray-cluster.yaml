apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: each
spec:
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &pod
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: afnplus
          securityContext: &container
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 1Gi}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      # The head runs the driver, and no task.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: *pod
          containers:
            - name: head
              image: afnplus
              securityContext: *container
              # SIGTERM goes to the pod's first process. The job needs it too, and time for a checkpoint.
              lifecycle:
                preStop:
                  exec: {command: [sh, -c, "pkill -f '^python -m jobs[.]'; pidwait -f '^python -m jobs[.]'; true"]}
              env:
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "25"}
              envFrom: &storage
                - secretRef: {name: afnplus-storage}
              resources:
                requests: {cpu: "2", memory: 16Gi}
                limits: {memory: 16Gi}
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: overrides, mountPath: /etc/afnplus, readOnly: true}
          volumes:
            - {name: shared-memory, emptyDir: {medium: Memory}}
            - {name: overrides, configMap: {name: afnplus-overrides}}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            automountServiceAccountToken: false
            securityContext: *pod
            containers:
              - name: worker
                image: afnplus
                securityContext: *container
                envFrom: *storage
                resources:
                  limits: {cpu: "8", memory: 32Gi}
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              # For Ray's object store and NCCL.
              - {name: shared-memory, emptyDir: {medium: Memory}}
