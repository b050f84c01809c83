"""EC2, through pulumi-aws. botocore only looks up, observes, starts, stops and sweeps."""
