# Plans a pull request's stacks in a comment, and applies exactly that when it is merged.
#
# To set up, under the repository's Settings:
# - The secret PULUMI_CONFIG_PASSPHRASE, which opens the state, and PGPASSWORD if that is in PostgreSQL.
# - For AWS, the variables AWS_PLAN_ROLE and AWS_APPLY_ROLE, with roles that trust GitHub's OIDC provider.
# - For GCP, the variables GCP_IDENTITY_PROVIDER, GCP_PLAN_ACCOUNT and GCP_APPLY_ACCOUNT.
# - An environment named skyiac, limited to the main branch. Let only it take the identity that applies, and keep the
#   one that plans to reading.
# - In that environment, the secret TASK_SECRETS, with NAME=VALUE lines for the secrets that tasks declare.
name: skyiac

on:
  pull_request:
    branches: [<<BRANCH>>]
  push:
    branches: [<<BRANCH>>]
  schedule:
    - cron: "7 * * * *"  # runs the stacks whose own `schedule` has come due
    - cron: "37 5 * * *"  # checks for drift
  workflow_dispatch:
    inputs:
      command:
        description: What to do, with no review
        type: choice
        options: [up, destroy]
      stack:
        description: The stack's name
        required: true

permissions: {}

jobs:
  plan:
    if: github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    concurrency:
      group: ${{ github.workflow_ref }}
      cancel-in-progress: true
    permissions: {contents: read, pull-requests: write, id-token: write}
    steps:
      - uses: actions/checkout@v5
        with: {fetch-depth: 2, persist-credentials: false}
      - uses: <<ACTION>>
        with:
          command: plan
          working-directory: <<FOLDER>>
          passphrase: ${{ secrets.PULUMI_CONFIG_PASSPHRASE }}
          database-password: ${{ secrets.PGPASSWORD }}
          aws-role: ${{ vars.AWS_PLAN_ROLE }}
          gcp-identity-provider: ${{ vars.GCP_IDENTITY_PROVIDER }}
          gcp-account: ${{ vars.GCP_PLAN_ACCOUNT }}

  # A fork gets no credentials and no state. Its plan compares with the base, and goes to the run's summary.
  plan-a-fork:
    if: github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name != github.repository
    runs-on: ubuntu-latest
    permissions: {contents: read, pull-requests: read}
    steps:
      - uses: actions/checkout@v5
        with: {fetch-depth: 2, persist-credentials: false}
      - uses: <<ACTION>>
        with:
          command: plan
          working-directory: <<FOLDER>>

  # It has no `concurrency`, which would drop a merge that waits behind another. Each stack has its own lock.
  apply:
    if: github.event_name != 'pull_request' && github.event.schedule != '37 5 * * *'
    runs-on: ubuntu-latest
    environment: skyiac
    permissions: {contents: read, actions: read, pull-requests: write, id-token: write}
    steps:
      - uses: actions/checkout@v5
        with: {fetch-depth: 0, persist-credentials: false}
      - uses: <<ACTION>>
        with:
          command: ${{ inputs.command || (github.event_name == 'push' && 'apply' || 'schedule') }}
          stack: ${{ inputs.stack }}
          working-directory: <<FOLDER>>
          passphrase: ${{ secrets.PULUMI_CONFIG_PASSPHRASE }}
          database-password: ${{ secrets.PGPASSWORD }}
          secrets: ${{ secrets.TASK_SECRETS }}
          aws-role: ${{ vars.AWS_APPLY_ROLE }}
          gcp-identity-provider: ${{ vars.GCP_IDENTITY_PROVIDER }}
          gcp-account: ${{ vars.GCP_APPLY_ACCOUNT }}

  drift:
    if: github.event.schedule == '37 5 * * *'
    runs-on: ubuntu-latest
    permissions: {contents: read, id-token: write}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: <<ACTION>>
        with:
          command: drift
          working-directory: <<FOLDER>>
          passphrase: ${{ secrets.PULUMI_CONFIG_PASSPHRASE }}
          database-password: ${{ secrets.PGPASSWORD }}
          aws-role: ${{ vars.AWS_PLAN_ROLE }}
          gcp-identity-provider: ${{ vars.GCP_IDENTITY_PROVIDER }}
          gcp-account: ${{ vars.GCP_PLAN_ACCOUNT }}
