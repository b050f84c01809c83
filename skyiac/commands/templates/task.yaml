# A SkyPilot task. Its paths start at the project's root.
resources:
  <<INFRA>>
  cpus: 1+
  # accelerators: L4

# workdir: src

run: |
  echo "Hello from node $SKYPILOT_NODE_RANK of $SKYPILOT_NUM_NODES"
