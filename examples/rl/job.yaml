# Run it in this directory: lockstep run -f job.yaml
version: 1
roles:
  trainer:
    command: python rl.py
    count: 2
    cpus: 0.5
  rollout:
    command: python rl.py
    count: 2
    cpus: 0.5
placement:
  - together: [trainer, rollout]
stall-timeout: 5m
