apiVersion: batch/v1
kind: CronJob
metadata:
  name: afnplus-retrain
spec:
  # Each run trains on the day before, in UTC.
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 43200
  successfulJobsHistoryLimit: 3
  failedJobsHistoryLimit: 7
  jobTemplate:
    spec:
      backoffLimit: 3
      # For all attempts together, which must end before the next day's run is due.
      activeDeadlineSeconds: 82800
      podFailurePolicy:
        rules:
          # A rejection is final.
          - action: FailJob
            onExitCodes: {containerName: launcher, operator: In, values: [3]}
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: afnplus-launcher
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: launcher
              image: afnplus
              command: [python, -m, jobs.schedule, --job=$(JOB_NAME), --template=afnplus-retrain]
              env:
                - name: JOB_NAME
                  valueFrom:
                    fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              resources:
                requests: {cpu: 50m, memory: 128Mi}
                limits: {memory: 256Mi}
