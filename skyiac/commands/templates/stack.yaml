# The tasks that are planned, applied and destroyed together, as the stack `<<STACK>>`.
defaults:
  resources:
    autostop: {idle_minutes: 10, down: true}

policy:
  max_hourly_cost: 10
  require_autostop: true

# schedule: daily  # or cron's five fields, in UTC

tasks:
  train: tasks/train.yaml
