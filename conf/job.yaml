# What every job shares. Hydra itself writes no files and no logs: those belong to run.dir.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs
    subdir: .
  help:
    template: |
      usage: afnplus ${hydra.job.config_name} [SETTING=VALUE ...]

      Groups, chosen as GROUP=OPTION:

      $APP_CONFIG_GROUPS
      Settings and their values (??? must be set; null is optional, or follows the data):

      $CONFIG
