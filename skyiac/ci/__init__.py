"""Support for pull requests: the comment that shows a plan, and the steps of the GitHub workflow.

This package calls the APIs of GitHub and GitLab, and leaves all work on stacks to `skyiac.commands`.
"""
